"""Hybrid, sparse, biased, encoder-decoder and prefix models through `generate`, against their eager attention."""

import copy
from unittest import mock

import pytest
import torch
from programs import architectures
from support.any_model import eager_model, prompts_for
from support.tiny_models import (
    COUNTED,
    GREEDY,
    assert_close,
    assert_same_forward,
    assert_same_generation,
    assert_same_use,
    cache_of,
    enable,
    left_padded,
    paged_layers,
    tiny,
    transformers,
)

import pagefold as pf
from pagefold._contract.calls import AttentionCall

pytestmark = pytest.mark.usefixtures("transformers_inference")

HYBRIDS = [
    "qwen3_5_text",
    "lfm2",
    "falcon_h1",
    "minimax",
    "qwen3_next",
    "kimi_linear",
    "nemotron_h",
    "granitemoehybrid",
    "jamba",
]
CHOOSING = ["minimax_m3_vl_text", "qwen4_exp_text", "glm5_next", "inkling_text", "glm_moe_dsa"]
ENCODER_DECODERS = ["t5", "whisper", "bart"]


def mostly_slow(names, quick=1):
    return [*names[:quick], *(pytest.param(name, marks=pytest.mark.slow) for name in names[quick:])]


def pair(name, device="cpu", **changes):
    eager = eager_model(name, **changes).to(device)
    return enable(copy.deepcopy(eager)), eager


def unpadded_if_need_be(name, lengths):
    """Before 5.27, eager attention misplaces MiniMax-M3's blocks in a padded row, and gives Qwen's NaN."""
    return [max(lengths)] * len(lengths) if name in CHOOSING[:2] and not COUNTED else lengths


@pytest.mark.parametrize("name", [*mostly_slow(HYBRIDS), *mostly_slow(CHOOSING, 0), *mostly_slow(ENCODER_DECODERS)])
def test_beams(device, name):
    model, eager = pair(name, device)
    inputs = prompts_for(model, unpadded_if_need_be(name, [5, 18]), device)
    options = GREEDY | {"num_beams": 3, "max_new_tokens": 5, "bos_token_id": 1}
    ours, theirs = (
        transformers.GenerationMixin.generate(each, **copy.deepcopy(inputs), **options) for each in (model, eager)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert paged_layers(cache_of(ours)) or (COUNTED and name == "glm_moe_dsa")  # which then makes a dense mask
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("name", [*mostly_slow(HYBRIDS), *mostly_slow(CHOOSING, 0)])
def test_a_conversation_continues_on_a_copy_of_its_cache(device, name):
    inputs, reply = (left_padded(unpadded_if_need_be(name, lengths), device) for lengths in ([3, 17], [6, 6]))

    def logits(model):
        first = model.generate(**inputs, **GREEDY, max_new_tokens=2)
        tokens = torch.cat([first.sequences, reply["input_ids"]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
        cache = copy.deepcopy(cache_of(first))
        return model.generate(tokens, attention_mask=mask, **GREEDY, max_new_tokens=2, past_key_values=cache).logits

    assert_same_use(pair(name, device), logits)


@pytest.mark.parametrize(
    "name", mostly_slow(["falcon_h1", "qwen3_5_text", "lfm2", "kimi_linear", "jamba", "inkling_text"])
)
def test_a_crop_reaches_both_kinds_of_state(name):
    tokens = left_padded([24] * 2)["input_ids"]

    def logits(model):
        cache = transformers.DynamicCache(config=model.config)
        model(tokens[:, :17], past_key_values=cache)
        cache.activate_past_recording(**{"recurrent_states_to_keep": 4} if hasattr(cache, "get_conv_state") else {})
        model(tokens[:, 17:21], past_key_values=cache)
        cache.crop(-3)
        assert cache.get_seq_length() == 18
        return [model(tokens[:, 21:], past_key_values=cache).logits]

    assert_same_use(pair(name), logits)


def test_a_hybrid_layers_keys_are_assigned_beside_its_state():
    tokens = left_padded([12])["input_ids"]

    def logits(model):
        cache = cache_of(model(tokens[:, :10]))
        cache.layers[1].values = -cache.layers[1].values
        return [model(tokens[:, at : at + 1], past_key_values=cache).logits for at in (10, 11)]

    assert_same_use(pair("falcon_h1", num_hidden_layers=2), logits)


@pytest.mark.parametrize("name", CHOOSING)
def test_choices_and_biases_reach_the_kernels_as_such(device, name, on_call, monkeypatch):
    """With no term for each query and key. Padded rows get what they get alone."""
    seen, scans, top_blocks = set(), [], pf.indexer.top_blocks
    on_call(
        lambda call: (
            isinstance(call, AttentionCall)
            and seen.add((call.blocks.ids is None, call.bias.values is None or call.bias.by_distance))
        )
    )
    monkeypatch.setattr(
        pf.indexer, "top_blocks", lambda *args, **kwargs: scans.append(1) or top_blocks(*args, **kwargs)
    )
    model, eager = pair(name, device)
    lengths = [21, 21 if COUNTED and name == "minimax_m3_vl_text" else 14]
    inputs = left_padded(lengths, device)
    ours = torch.stack(model.generate(**inputs, **GREEDY, max_new_tokens=4).logits)
    if name != "inkling_text":  # whose scale counts the padding
        inputs, ours = {"input_ids": inputs["input_ids"][1:, -lengths[1] :]}, ours[:, 1:]
    assert_close(ours, torch.stack(eager.generate(**inputs, **GREEDY, max_new_tokens=4).logits))
    assert all(light for _, light in seen) or (COUNTED and name == "glm_moe_dsa")
    assert all(whole for whole, _ in seen) == (name == "inkling_text")
    assert bool(scans) == (name in CHOOSING[:3])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "falcon_h1", "minimax_m3_vl_text", "qwen4_exp_text", "glm5_next", "glm_moe_dsa"]
)
def test_a_static_cache(device, name):
    inputs = left_padded(unpadded_if_need_be(name, [21, 14]), device)
    assert_same_generation(*pair(name, device), inputs, 3, cache_implementation="static", disable_compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=["dynamic", "static"])
@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v32", *CHOOSING])
def test_right_padding(device, name, options):
    if options and name == "inkling_text":
        pytest.skip("its eager attention fails over a static cache")
    inputs = left_padded([21, 21], device)
    inputs["attention_mask"][1, -2:] = 0
    assert_same_generation(*pair(name, device), inputs, 3, disable_compile=True, **options)


def test_an_indexer_continues_from_padding_only_over_a_new_cache(device):
    eager, inputs = tiny("deepseek_v4", device), left_padded([21, 21], device)
    model = enable(copy.deepcopy(eager))
    inputs["attention_mask"][1, -2:] = 0
    assert_same_generation(model, eager, inputs, 2)
    cache = cache_of(model(inputs["input_ids"][:, :9]))
    for options in ({"past_key_values": cache}, {"use_cache": False}):
        with pytest.raises(ValueError, match=r"^attention_mask ends in padding.*pad on the left"):
            model.generate(**inputs, **GREEDY, max_new_tokens=1, **options)
    assert cache.get_seq_length() == 9


@pytest.mark.slow
def test_glms_layers_share_a_choice(device):
    linear, indexed = dict.fromkeys(transformers.Glm5NextTextConfig().layer_types)
    kinds = {"layer_types": [linear, *[indexed] * 3]}
    models = pair("glm5_next", device, indexer_types=["full", "full", "shared", "full"], **kinds)
    assert_same_generation(*models, left_padded([21, 14], device), 3)


def test_whisper_transcribes(device, calls):
    features = torch.randn(2, 8, 20, generator=torch.Generator().manual_seed(0)).to(device)

    def logits(model):
        output = model.generate(features, **GREEDY, max_new_tokens=3)
        return torch.stack(output.logits), output.sequences

    assert_same_use(pair("whisper", device), logits)
    assert calls["attend"] >= 2 + 3 * 4 and calls["fill"] <= calls["attend"] // 2 + 3


@pytest.mark.parametrize("name", mostly_slow(["t5", "bart"]))
def test_a_stand_in_serves_for_the_encoders_states_once_their_keys_are_cached(device, name):
    tokens = left_padded([9], device)["input_ids"]

    def logits(model):
        first = model(tokens, decoder_input_ids=tokens[:, :3], use_cache=True)
        given = {"encoder_outputs": (first.encoder_last_hidden_state[:, :2],), "past_key_values": cache_of(first)}
        return [model(decoder_input_ids=tokens[:, 3:5], **given).logits]

    assert_same_use(pair(name, device), logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_t5_generates_and_switches_back(device, cache, calls):
    model, eager = pair("t5", device)
    inputs = {name: value.flip(1) for name, value in left_padded([5, 12], device).items()}
    assert_same_generation(model, eager, inputs, 3, bos_token_id=1, cache_implementation=cache, disable_compile=True)
    assert calls["attend"] == 3 * 4
    model.set_attn_implementation("eager")
    assert_same_generation(model, eager, inputs, 1, bos_token_id=1)
    assert calls["attend"] == 3 * 4


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static", "disable_compile": True}], ids=["paged", "static"]
)
def test_paligemma_sees_its_prefix_both_ways(device, options):
    text = {"model_type": "gemma", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 98}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PaliGemmaConfig(
        text_config=text,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        image_token_index=97,
        projection_dim=32,
        hidden_size=32,
    )
    torch.manual_seed(0)
    eager = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").to(device).eval()
    inputs, types = left_padded([14, 9], device), torch.zeros(2, 14, dtype=torch.long, device=device)
    inputs["input_ids"][0, :4], inputs["input_ids"][1, 5:9], types[:, -2:] = 97, 97, 1
    inputs |= {"pixel_values": torch.randn(2, 3, 8, 8, device=device), "token_type_ids": types}
    assert (eager(**inputs).logits - eager(**inputs | {"token_type_ids": types * 0 + 1}).logits)[
        0, -1
    ].abs().max() > 0.02
    result = assert_same_generation(enable(copy.deepcopy(eager)), eager, inputs, 3, **options)
    assert len(paged_layers(cache_of(result))) == 2 * (not options)


@pytest.mark.slow
def test_an_encoder_that_shares_the_config_may_attend_by_itself():
    assert architectures.verdict("pegasus_x") == "right"


def test_generate_batch_refuses_other_state():
    with pytest.raises(ValueError, match="caches more than its tokens' keys"):
        enable(eager_model("lfm2")).generate_batch([[5]], transformers.GenerationConfig(max_new_tokens=1))


@pytest.mark.parametrize("options", [{}, {"is_causal": False}], ids=["paged", "in place"])
def test_a_layer_may_have_a_sink_for_each_token(device, options):
    """As Inkling 2's. Here all tokens have gpt-oss's, which eager attention reads from the module."""
    eager, inputs = tiny("gpt_oss", device, num_hidden_layers=2), left_padded([12, 7], device)
    model, attend = enable(copy.deepcopy(eager)), transformers.AttentionInterface()["pagefold"]

    def by_token(module, q, *args, s_aux, **kwargs):
        return attend(module, q, *args, sinks=s_aux[:, None, None].expand(*q.shape[:3], 1), **kwargs)

    with mock.patch.dict(transformers.AttentionInterface._global_mapping, pagefold=by_token):
        assert_same_forward(model, eager, inputs, **options)


def test_a_recurrent_state_is_not_continued_after_a_failed_call():
    model, tokens = enable(eager_model("lfm2")), left_padded([6])["input_ids"]
    cache = cache_of(model(tokens))
    hook = model.model.layers[2].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens, past_key_values=cache)
    hook.remove()
    with pytest.raises(ValueError, match="failed midway"):
        model(tokens, past_key_values=cache)
    cache.reset()
    assert_close(model(tokens, past_key_values=cache).logits, model(tokens).logits)


@pytest.mark.parametrize("name", mostly_slow(CHOOSING[:3]))
def test_packed_sequences_keep_the_models_own_choice_of_keys(name):
    tokens, positions = left_padded([40], "cpu")["input_ids"], torch.cat([torch.arange(13), torch.arange(27)])[None]
    models, options = pair(name), {"position_ids": positions, "use_cache": False}
    if name == "minimax_m3_vl_text" and not COUNTED:  # its own indexer takes positions for columns
        with pytest.raises(ValueError, match=r"^position_ids packs several sequences"):
            models[0](tokens, **options)
    else:
        assert_same_use(models, lambda model: [model(tokens, **options).logits])


@pytest.mark.parametrize("name", mostly_slow(["blt", "blip-2", "idefics", "dia"]))
def test_models_of_several_stacks(name):
    assert architectures.verdict(name).startswith("right")


def test_encoders_within_the_decoder_keep_their_attention():
    """Phi-4's say that they are causal, which they are not."""
    eager = eager_model("phi4_multimodal")
    named = type(eager)._from_config(copy.deepcopy(eager.config), attn_implementation="pagefold")
    for config in named.config, enable(eager).config:
        names = [each._attn_implementation for each in (config, config.vision_config, config.audio_config)]
        assert [name == "pagefold" for name in names] == [True, False, False]


def test_a_decoder_that_is_given_an_encoders_states_makes_its_own_cache():
    sizes = {"hidden_size": 32, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_codebooks": 1}
    config = transformers.MusicgenDecoderConfig(**sizes, initializer_factor=0.2, attn_implementation="eager")
    eager, tokens, states = transformers.MusicgenForCausalLM(config).eval(), torch.tensor([[5]]), torch.randn(1, 3, 32)

    def logits(model):
        first = model(tokens, encoder_hidden_states=states, use_cache=True)
        return first.logits, model(tokens + 1, encoder_hidden_states=states, past_key_values=cache_of(first)).logits

    assert_same_use((enable(copy.deepcopy(eager)), eager), logits)
