"""A paged cache's keys and values as tensors, and caches that pagefold did not fill. Eager attention is the truth."""

import copy
import pickle
import random

import pytest
import torch
from support.any_model import eager_model
from support.tiny_models import (
    GREEDY,
    assert_close,
    assert_same_generation,
    assert_same_use,
    cache_of,
    enable,
    left_padded,
    paged_layers,
    pair,
    transformers,
)

pytestmark = pytest.mark.usefixtures("transformers_inference")

TOKENS = torch.randint(2, 97, (2, 24), generator=torch.Generator().manual_seed(0))
slow = pytest.mark.slow


def rebuilt(cache, other):
    return transformers.DynamicCache(cache)


def rebuilt_from_layers(cache, other):
    return transformers.DynamicCache([(layer.keys, layer.values) for layer in cache.layers])


def assigned(cache, other):
    for layer, theirs in zip(cache.layers, other.layers, strict=True):
        layer.keys, layer.values = theirs.keys, theirs.values


def one_side_assigned(cache, other):
    cache.layers[1].values = other.layers[1].values


def changed_in_place(cache, other):
    cache.layers[0].keys[:, :, -3:] = 0
    cache.layers[1].values.data.mul_(2)


def evicted(cache, other):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]


def extended(cache, other):
    for index, layer in enumerate(other.layers):
        cache.update(layer.keys, layer.values, index)


def one_layer_reordered(cache, other):
    cache.layers[1].reorder_cache(torch.tensor([1, 1]))


def layer_replaced(cache, other):
    cache.layers[1] = other.layers[1]


def forked(cache, other):
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    other.layers = cache.layers  # which goes on first
    return fork


def pickled(cache, other):
    return pickle.loads(pickle.dumps(cache))


ANY_WINDOW = [rebuilt, assigned, one_side_assigned, changed_in_place, extended, one_layer_reordered, forked, pickled]
USES = [
    *(("llama", use) for use in (*ANY_WINDOW, rebuilt_from_layers, evicted, layer_replaced)),
    *((family, use) for family in ("mistral", "deepseek_v3") for use in (assigned, changed_in_place)),
    *(pytest.param("gemma2", use, marks=slow) for use in ANY_WINDOW[1:]),
]


@pytest.mark.parametrize(("family", "use"), USES)
def test_a_use_of_the_tensors_is_honoured(device, family, use):
    tokens = TOKENS.to(device)

    def logits(model):
        with torch.inference_mode():
            cache, other = (cache_of(model(prompt)) for prompt in (tokens[:, :20], tokens[:, 4:]))
            cache = use(cache, other) or cache
            if use is forked:
                model(tokens[:, :3], past_key_values=other)
            return [model(tokens[:, at : at + 2], past_key_values=cache).logits for at in (20, 22)]

    assert_same_use(pair(family, device, num_hidden_layers=2), logits)


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_keys_are_eagers_and_return_to_pages(device, family):
    (model, eager), inputs = pair(family, device, num_hidden_layers=2), left_padded([20, 15], device)
    inputs["attention_mask"][0, 17:] = 0
    ours, theirs = (cache_of(each(**inputs)) for each in (model, eager))
    assert len(paged_layers(ours)) == 2
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        for side in "keys", "values":
            assert_close(getattr(layer, side)[0], getattr(expected, side)[0])
            assert_close(getattr(layer, side)[1, :, -15:], getattr(expected, side)[1, :, -15:])
    more = {"attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)}
    expected = eager(TOKENS[:, :3].to(device), past_key_values=copy.deepcopy(theirs), **more).logits
    for cache in ours, theirs:
        assert_close(model(TOKENS[:, :3].to(device), past_key_values=cache, **more).logits, expected)
        assert len(paged_layers(cache)) == 2


def test_eager_and_pagefold_take_turns_on_a_cache():
    (model, eager), cache = pair("gemma2", num_hidden_layers=2), transformers.DynamicCache()
    turns = zip([model, eager, model, eager], TOKENS.chunk(4, 1), strict=True)
    assert_close(torch.cat([each(part, past_key_values=cache).logits for each, part in turns], 1), eager(TOKENS).logits)


def test_a_window_that_was_paged_again_is_not_cropped_into_what_it_had_dropped():
    model, eager = pair("mistral", num_hidden_layers=1)
    cache = cache_of(eager(TOKENS[:, :12]))
    model(TOKENS[:, 12:14], past_key_values=cache)
    with pytest.raises(ValueError, match="cropped to 11 tokens"):
        cache.crop(-3)


def test_a_hook_compresses_each_layer_as_it_is_filled():
    def logits(model):
        def compress(module, args, kwargs, output):
            layer = cache.layers[module.layer_idx]
            if layer.get_seq_length() == 20:
                kept = layer.keys.norm(dim=3).topk(8).indices[..., None].expand(-1, -1, -1, 32)
                layer.keys, layer.values = layer.keys.gather(2, kept), layer.values.gather(2, kept)

        cache = transformers.DynamicCache()
        for layer in model.model.layers:
            layer.self_attn.register_forward_hook(compress, with_kwargs=True)
        return [model(part, past_key_values=cache).logits for part in TOKENS.split(20, 1)]

    assert_same_use(pair(num_hidden_layers=2), logits)


def test_a_cache_with_an_update_of_its_own(calls):
    class Halving(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            keys, values = super().update(*args, **kwargs)
            return keys, values * 0.5

    def logits(model):
        return model.generate(**left_padded([3, 20]), **GREEDY, max_new_tokens=3, past_key_values=Halving()).logits

    assert_same_use(pair(num_hidden_layers=2), logits)
    assert calls == {"fill": 3, "attend": 6}


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        *(pytest.param(each, marks=slow) for each in ("gpt_oss", "deepseek_v3", "deepseek_v32")),
    ],
)
@pytest.mark.parametrize("length", [32, 35])
def test_a_static_cache_is_read_where_it_lies(device, family, length, calls):
    def logits(model):
        inputs, cache = left_padded([6, 20, 20], device), transformers.StaticCache(model.config, length)
        inputs["attention_mask"][1, 16 : 19 if family == "deepseek_v32" else 20] = 0
        return model.generate(**inputs, **GREEDY, max_new_tokens=3, past_key_values=cache, disable_compile=True).logits

    assert_same_use(pair(family, device, num_hidden_layers=2), logits)
    assert calls["attend"] == 6 and not calls["append"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["offloaded", "offloaded_static"])
def test_an_offloaded_cache(kind):
    options = {"cache_implementation": kind, "disable_compile": True}
    assert_same_generation(*pair(device="cuda"), left_padded([3, 20], "cuda"), 3, **options)


@pytest.mark.parametrize("first", [True, False], ids=["into float32", "into bfloat16"])
def test_a_cache_outlives_autocast(device, first):
    def logits(model):
        cache = transformers.DynamicCache()
        for part, enabled in zip(TOKENS[:1, :4].to(device).split(3, 1), (first, not first), strict=True):
            with torch.autocast(device, torch.bfloat16, enabled=enabled):
                logits = model(part, past_key_values=cache).logits
        return [logits.float()]

    assert_same_use(pair(device=device, num_hidden_layers=2, initializer_range=0.01), logits)


def test_an_indexers_layers_are_read_but_not_changed():
    model, eager = pair("deepseek_v32", num_hidden_layers=1)
    cache, expected = (cache_of(each(TOKENS[:, :20])) for each in (model, eager))
    assert cache.layers[0].keys.shape == (2, 1, 20, 24)
    with pytest.raises(ValueError, match="can only be read"):
        cache.layers[0].values = expected.layers[0].values
    for each in cache, expected:
        assert_close(model(TOKENS[:, 20:], past_key_values=each).logits, eager(TOKENS).logits[:, 20:])
    cache.layers[0].keys.zero_()
    with pytest.raises(ValueError, match="can only be read"):
        model(TOKENS[:, :1], past_key_values=cache)


@pytest.mark.parametrize(
    "name",
    [
        "minimax_m3_vl_text",
        *(pytest.param(each, marks=slow) for each in ("glm5_next", "qwen4_exp_text", "deepseek_v4")),
    ],
)
def test_a_sparse_model_goes_on_after_its_keys_were_read(name):
    def use(model):
        cache = cache_of(model(TOKENS[:, :20], use_cache=True))
        keys = [layer.keys for layer in cache.layers if getattr(layer, "keys", None) is not None]
        if name == "glm5_next" and transformers.__version__ < "5.18":  # which caches expanded keys
            keys = []
        return *keys, *(model(TOKENS[:, at : at + 2], past_key_values=cache).logits for at in (20, 22))

    eager = eager_model(name)
    assert_same_use((model := enable(copy.deepcopy(eager)), eager), use)
    cache = cache_of(eager(TOKENS[:, :20], use_cache=True))  # and on a cache that eager attention filled
    assert_close(model(TOKENS[:, 20:], past_key_values=cache).logits, eager(TOKENS).logits[:, 20:])


def test_a_cache_that_was_cropped_to_nothing():
    def use(model):
        cache = cache_of(model(TOKENS[:, :3]))
        cache.crop(-3)
        assert cache.layers[0].keys.shape == (2, 2, 0, 32)
        return [model(part, past_key_values=cache).logits for part in TOKENS.chunk(2, 1)]

    assert_same_use(pair(num_hidden_layers=2), use)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 12))])
@pytest.mark.parametrize("family", ["gemma2", *(pytest.param(each, marks=slow) for each in ("llama", "deepseek_v3"))])
def test_random_use_beside_eager(family, seed):
    """Padding in short runs, changes of mask, reads, crops, selections, and turns of eager attention."""
    (model, eager), rng = pair(family, num_hidden_layers=2), random.Random(seed)
    caches, mask = [transformers.DynamicCache(config=model.config) for _ in range(2)], torch.ones(2, 0)
    for cache in caches * (seed % 2):
        cache.activate_past_recording()
    for _ in range(12):
        tokens, cached = torch.randint(2, 97, (len(mask), rng.choice([1, 2, 9, 17]))), mask.shape[1]
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
        for column in rng.choices(range(0 if rng.random() < 0.2 else cached, mask.shape[1]), k=rng.randrange(4)):
            mask[rng.randrange(len(mask)), column] = column % 4 == 0 or rng.random() < 0.3
        turns = zip((model if rng.random() < 0.9 else eager, eager), caches, strict=True)
        assert_close(*(each(tokens, attention_mask=mask, past_key_values=cache).logits for each, cache in turns))
        if rng.random() < 0.3:
            index = rng.randrange(2)
            assert_close(*(cache.layers[index].values[:, :, -7:] for cache in caches))
        dropped, rows = rng.randrange(tokens.shape[1]) * (seed % 2), rng.choices(range(len(mask)), k=rng.randint(1, 3))
        for cache in caches:
            if seed % 2:
                cache.crop(-dropped)
            cache.batch_select_indices(torch.tensor(rows))
        mask = mask[rows, : mask.shape[1] - dropped]


def test_a_layer_is_copied_during_a_call():
    def logits(model):
        cache, copies = transformers.DynamicCache(config=model.config), []
        model.model.norm.register_forward_hook(lambda *_: copies.append(copy.deepcopy(cache.layers)))
        model(TOKENS[:, :20], past_key_values=cache)
        cache.layers = copies[0]
        return [model(TOKENS[:, 20:], past_key_values=cache).logits]

    assert_same_use(pair(num_hidden_layers=2), logits)
