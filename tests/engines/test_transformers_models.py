"""Families of transformers models on pagefold, against their eager attention."""

import copy
import io

import pytest
import torch
from programs import architectures
from support.tiny_models import (
    FAMILIES,
    GREEDY,
    IMAGE,
    LAYERS,
    assert_close,
    assert_same_forward,
    assert_same_generation,
    cache_of,
    enable,
    gemma3,
    left_padded,
    pages_of,
    pair,
    pools_of,
    tiny,
    transformers,
)

import pagefold as pf
from pagefold._contract.calls import AttentionCall

pytestmark = pytest.mark.usefixtures("transformers_inference")


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "deepseek_v4"])
def test_random_models_match_eager(device, family):
    model, eager = pair(family, device)
    inputs = left_padded([3, 33, 16], device)
    assert_same_generation(model, eager, inputs, 20)  # past the window, over page ends, and the pool grows
    assert_same_forward(model, eager, inputs)
    assert_same_forward(model, eager, inputs, use_cache=False)


def test_v4_matches_eager_on_each_prompt_alone(device):
    """Early versions of transformers compress padding into the entries."""
    (model, eager), lengths = pair("deepseek_v4", device), [3, 33, 16]
    inputs = left_padded(lengths, device)
    generated = torch.stack(model.generate(**inputs, **GREEDY, max_new_tokens=20).logits)
    passes = [model(**inputs, use_cache=use_cache).logits for use_cache in (True, False)]
    for row, length in enumerate(lengths):
        prompt = inputs["input_ids"][row : row + 1, -length:]
        assert_close(generated[:, row], torch.cat(eager.generate(prompt, **GREEDY, max_new_tokens=20).logits))
        for logits in passes:
            assert_close(logits[row, -length:], eager(prompt).logits[0])


def test_v4_beams_match_eager_without_a_cache():
    """transformers' own cache may leave the compressors' state unordered."""
    (model, eager), options = pair("deepseek_v4"), GREEDY | left_padded([13]) | {"num_beams": 3, "max_new_tokens": 8}
    ours, theirs = model.generate(**options), eager.generate(**options, use_cache=False)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_a_step_plans_once_for_each_kind_of_layer(family, calls):
    model = enable(tiny(family))
    model.generate(**left_padded([3, 33]), **GREEDY, max_new_tokens=3)
    assert calls == {"fill": 3 if family == "llama" else 6, "append": 3 * LAYERS, "attend": 3 * LAYERS}


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_latents_are_cached_and_never_expanded_in_decode(family):
    model, forms = enable(tiny(family, index_topk=50)), []
    pf.engines.transformers._forward.watch_plans(model, lambda plan: forms.append(plan.explain().partition(":")[0]))
    result = model.generate(**left_padded([40]), **GREEDY, max_new_tokens=3)
    pools = pools_of(cache_of(result))
    assert [(pool.k.shape[2:], pool.v.data_ptr() == pool.k.data_ptr()) for pool in pools] == [((1, 32), True)] * LAYERS
    assert forms == ["expanded", "absorbed", "absorbed"]


def test_v32_attends_densely_until_its_indexer_must_choose(device):
    assert_same_generation(*pair("deepseek_v32", device, index_topk=24), left_padded([20, 9], device), 10)


def test_an_adapted_up_projection_is_honoured():
    models = pair("deepseek_v3")
    for model in models:
        model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda _, __, out: out + out.flip(-1))
    assert_same_generation(*models, left_padded([3, 33]), 3)
    for model in models:
        model.model.layers[0].self_attn.kv_b_proj.bias = torch.nn.Parameter(torch.ones(4 * 28))
    assert_same_generation(*models, left_padded([3, 33]), 3)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "deepseek_v4"])
def test_deepseek_is_saved_and_switched_back(family):
    (model, eager), inputs, file = pair(family), left_padded([20]), io.BytesIO()
    torch.save(model, file)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert pages_of(cache_of(model(**inputs)))
    model.set_attn_implementation("eager")
    assert torch.equal(model(**inputs).logits, eager(**inputs).logits)


def with_images(device="cpu"):
    inputs = left_padded([45, 25, 9])
    tokens = inputs["input_ids"].clamp_(max=IMAGE - 1)
    tokens[0, 2:18], tokens[0, 27:43], tokens[1, 23:39] = IMAGE, IMAGE, IMAGE
    inputs |= {"token_type_ids": (tokens == IMAGE).long(), "pixel_values": torch.randn(3, 3, 16, 16)}
    return {name: value.to(device) for name, value in inputs.items()}


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_gemma3_sees_images_both_ways(device, options):
    eager, inputs = gemma3(device), with_images(device)
    model = enable(copy.deepcopy(eager))
    assert model.config.vision_config._attn_implementation == "eager"
    if options:  # transformers repeats the images as it does the rows
        inputs = {name: value[1:2] for name, value in inputs.items()}
    else:
        causal = eager(**inputs | {"token_type_ids": None}).logits
        assert (causal - eager(**inputs).logits)[0, -1].abs().max() > 0.1
    assert_same_forward(model, eager, inputs)
    assert_same_generation(model, eager, inputs, 10, **options)


def test_images_over_a_static_cache_are_spans(device, on_call):
    biases, eager = [], gemma3(device)
    on_call(lambda call: isinstance(call, AttentionCall) and biases.append(call.bias.values))
    options = {"cache_implementation": "static", "disable_compile": True}
    assert_same_generation(enable(copy.deepcopy(eager)), eager, with_images(device), 2, **options)
    assert biases[:LAYERS] == [None] * LAYERS


def test_gemma3_is_built_by_name_and_its_vision_tower_keeps_its_attention(calls):
    model, eager, inputs = gemma3(attention="pagefold"), gemma3(), with_images()
    assert_same_forward(model, eager, inputs)
    assert calls["attend"] == LAYERS
    inputs["attention_mask"][0, 22] = 0
    assert_same_forward(model, eager, inputs)


@pytest.mark.parametrize("earlier", [12, 30])
def test_a_later_turn_may_bring_an_image(earlier):
    """Held to one pass over both turns: on a cache, transformers' own attention may misplace the image."""
    eager, inputs = gemma3(), with_images()
    model = enable(copy.deepcopy(eager))
    first = model.generate(left_padded([earlier])["input_ids"].clamp(max=IMAGE - 1), **GREEDY, max_new_tokens=2)
    tokens = torch.cat([first.sequences.clamp(max=IMAGE - 1), inputs["input_ids"][1:2, 20:]], 1)
    inputs = {
        "input_ids": tokens,
        "token_type_ids": (tokens == IMAGE).long(),
        "pixel_values": torch.randn(1, 3, 16, 16),
    }
    second = model.generate(**inputs, **GREEDY, max_new_tokens=3, past_key_values=cache_of(first))
    assert_close(torch.stack(second.logits), torch.stack(eager.generate(**inputs, **GREEDY, max_new_tokens=3).logits))


def test_an_image_may_be_split_between_calls():
    eager, inputs = gemma3(), with_images()
    tokens, types = inputs["input_ids"][:1].clamp(max=IMAGE - 1), inputs["token_type_ids"][:1]

    def logits(model):
        cache = cache_of(model(tokens[:, :10], token_type_ids=types[:, :10], use_cache=True))
        return model(tokens[:, 10:], token_type_ids=types, past_key_values=cache).logits

    assert_close(logits(enable(copy.deepcopy(eager))), logits(eager))


def test_models_are_refused_by_name():
    with pytest.raises(ValueError, match=r"BloomModel.*AttentionInterface"):
        enable(transformers.BloomModel(transformers.BloomConfig(vocab_size=97, n_layer=1)))
    with pytest.raises(TypeError, match="PreTrainedModel"):
        enable(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    "name", ["gpt2", "gemma3n_text", "gemma4_text", "deepseek_v2", "minicpm3", "qwen2_vl", "doge", "diffllama"]
)
def test_other_architectures_are_right(name):
    assert architectures.verdict(name) == ("right in place" if name in ("doge", "diffllama") else "right")
