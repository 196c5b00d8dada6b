"""A transformers model over a quantised cache, against SDPA over keys and values that the tests' own writer rounded."""

import copy

import pytest
import torch
from support.codings import E4M3, label, quantised_cache
from support.tiny_models import (
    FAMILIES,
    GREEDY,
    TOLERANCE,
    assert_close,
    assert_same_generation,
    cache_of,
    left_padded,
    pools_of,
    tiny,
    transformers,
)

import pagefold as pf
from pagefold import reference

pytestmark = pytest.mark.usefixtures("transformers_inference")

PAIR = ("int8_per_token", "nvfp4")  # both kinds of scale that lie with the tokens


def enable(model, format):
    pf.engines.transformers.enable(model, cache_format=format)
    return model


def pair(format, family="llama", device="cpu", **options):
    """One layer makes keys. A later one's would differ in their last bits, and so now and then by a whole code."""

    def attend(module, q, k, v, *args, **kwargs):
        cache = quantised_cache(k.flatten(0, 2)[:, None], v.flatten(0, 2)[:, None], format)
        k, v = (side.view(k.shape).to(k) for side in reference.read(cache, torch.arange(len(cache.k))))
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", transformers.AttentionMaskInterface()["sdpa"])
    rounded = tiny(family, device, "rounded", **{"num_hidden_layers": 1} | options)
    return enable(copy.deepcopy(rounded), format), rounded


def pool_of(cache):
    return pools_of(cache)[0]


@pytest.mark.parametrize("format", [E4M3, "fp8_per_token", PAIR, ("nvfp4", torch.float32)], ids=label)
def test_padded_beams_grow_and_copy_their_pages_with_the_scales(device, format):
    assert_same_generation(*pair(format, device=device), left_padded([3, 30], device), 20, num_beams=3)


def test_the_prompt_is_read_from_the_cache_even_if_none_is_kept():
    (model, rounded), tokens = pair(PAIR), left_padded([20])["input_ids"]
    expected = rounded(tokens).logits
    assert_close(model(tokens, use_cache=False).logits, expected)
    assert (enable(model, None)(tokens).logits - expected)[0].abs().amax(-1).min() > 10 * TOLERANCE


def test_assisted_generation_crops_a_window():
    (model, rounded), inputs = pair(PAIR, "mistral"), left_padded([30])
    assistant = enable(tiny("mistral", num_hidden_layers=1), "nvfp4")  # right only at times
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    ours = model.generate(**inputs, **GREEDY, max_new_tokens=20, assistant_model=assistant)
    assert_close(torch.stack(ours.logits), torch.stack(rounded.generate(**inputs, **GREEDY, max_new_tokens=20).logits))


def test_layers_share_quantised_keys():
    options = {"num_kv_shared_layers": 1, "vocab_size_per_layer_input": 97, "activation_sparsity_pattern": [0.0] * 2}
    options |= FAMILIES["gemma3_text"] | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    result = assert_same_generation(*pair(PAIR, "gemma3n_text", **options), left_padded([3, 15]), 3)
    assert len(pools_of(cache_of(result))) == 1


def test_a_copy_of_the_model_continues_a_copy_of_its_cache():
    (model, rounded), tokens = pair(PAIR), left_padded([70])["input_ids"]
    with torch.inference_mode():
        cache = cache_of(model(tokens[:, :20]))
    twin, expected = copy.deepcopy(model), rounded(tokens).logits
    for each, held in (twin, copy.deepcopy(cache)), (model, cache):
        assert_close(each(tokens[:, 20:21], past_key_values=held).logits, expected[:, 20:21])
        assert_close(each(tokens[:, 21:], past_key_values=held).logits, expected[:, 21:])
        assert pool_of(held).nbytes == len(pool_of(held).k) * 16 * 2 * (36 + 18)


def test_a_float_format_need_not_be_the_models(device):
    eager, inputs = tiny(device=device), left_padded([20], device)
    result, expected = enable(copy.deepcopy(eager), torch.bfloat16)(**inputs), eager(**inputs).logits
    assert pool_of(cache_of(result)).k.dtype == torch.bfloat16 and result.logits.dtype == torch.float32
    assert (result.logits - expected).norm() <= (eager.bfloat16()(**inputs).logits - expected).norm()


@pytest.mark.parametrize(("format", "side", "limit"), [(E4M3, "keys", 448), (PAIR, "values", 2688)], ids=str)
def test_what_a_heads_scale_would_clip_is_refused(device, format, side, limit):
    (model, rounded), tokens = pair(format, device=device), left_padded([9], device)["input_ids"]
    cache, peak = cache_of(model(tokens[:, :8])), torch.tensor(-float(limit), device=device)
    projection = getattr(model.model.layers[0].self_attn, f"{side[0]}_proj")
    hook = projection.register_forward_hook(lambda _, __, out: out.index_fill(-1, tokens.new_tensor(0), peak))
    model(tokens[:, :1])  # at position 0, where keys are not rotated
    peak -= 2
    for options in {"use_cache": False}, {"past_key_values": cache, "position_ids": tokens[:, :1] * 0}:
        with pytest.raises(ValueError, match=f"^cache_format=.* {side} from {limit + 2} to {limit}: pass"):
            model(tokens[:, :1], **options)
    hook.remove()
    assert_close(model(tokens[:, 8:], past_key_values=cache).logits, rounded(tokens).logits[:, 8:])


@pytest.mark.parametrize(
    ("format", "family", "options", "reason"),
    [
        ("int4", "llama", {}, "pass one of"),
        ((torch.float16, torch.bfloat16), "llama", {}, "only one such"),
        (PAIR, "llama", {"head_dim": 24}, "multiple of 16 elements and the model's have 24"),
        (E4M3, "deepseek_v3", {}, "caches latents"),
        (E4M3, "deepseek_v4", {}, "caches latents"),
    ],
)
def test_enable_refuses_a_format_and_leaves_the_model_alone(format, family, options, reason):
    model = tiny(family, **options)
    with pytest.raises(ValueError, match=f"^cache_format=.*{reason}"):
        enable(model, format)
    assert model.config._attn_implementation == "eager" and not model.model._forward_pre_hooks


def test_a_width_that_no_layer_declares_is_refused_at_the_call(calls):
    model = enable(tiny("gpt_neox", hidden_size=96, head_dim=24, num_hidden_layers=1), "nvfp4")
    with pytest.raises(ValueError, match=r"^cache_format='nvfp4'.* have 24"):
        model(**left_padded([3]))
    assert not calls


def test_other_caches_are_refused():
    (model, rounded), tokens = pair("nvfp4"), left_padded([9])["input_ids"]
    cache = cache_of(model(tokens[:, :8]))
    with pytest.raises(ValueError, match=r"^cache_format.*StaticCache"):
        model(tokens, past_key_values=transformers.StaticCache(model.config, 20))
    with pytest.raises(ValueError, match=r"^cache_format='nvfp4', but generate_batch"):
        model.generate_batch([[5]], transformers.GenerationConfig(max_new_tokens=1))
    with pytest.raises(ValueError, match=r"^cache_format='nvfp4' needs pages, but attention_mask"):
        model(tokens[:, 8:], attention_mask=torch.zeros(1, 1, 1, 9), past_key_values=cache)
    logits = enable(model, ["nvfp4", "nvfp4"])(tokens[:, 8:], past_key_values=cache).logits
    assert_close(logits, rounded(tokens).logits[:, 8:])


def test_a_cache_is_read_and_takes_the_models_format():
    (model, rounded), tokens = pair("nvfp4"), left_padded([9])["input_ids"]
    expected, plain = rounded(tokens).logits[:, 8:], cache_of(rounded(tokens[:, :8]))
    cache = cache_of(model(tokens[:, :8]))
    assert 0 < (cache.layers[0].keys - plain.layers[0].keys).norm() < 0.2 * plain.layers[0].keys.norm()
    for each in cache, plain, cache_of(enable(copy.deepcopy(model), None)(tokens[:, :8])):
        assert_close(model(tokens[:, 8:], past_key_values=each).logits, expected)
        assert pool_of(each).k.dtype == torch.uint8
