"""The paged cache of a transformers model: its memory, and all that can be done to it."""

import copy
import random
from unittest import mock

import pytest
import torch
from support.tiny_models import (
    GREEDY,
    LAYERS,
    assert_close,
    assert_same_generation,
    assert_same_use,
    bytes_of,
    cache_of,
    enable,
    left_padded,
    pages_of,
    pair,
    tiny,
    transformers,
)

import pagefold as pf
from pagefold._contract.calls import AttentionCall

pytestmark = pytest.mark.usefixtures("transformers_inference")


def test_padding_takes_no_pages_and_no_compute(on_call):
    rows = []
    on_call(lambda call: isinstance(call, AttentionCall) and rows.append(len(call.q)))
    cache = cache_of(enable(tiny())(**left_padded([1, 100, 17])))
    assert rows == [118] * LAYERS
    assert (pages_of(cache)[None, 1].table >= 0).sum(1).tolist() == [1, 7, 2]


@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
def test_windows_keep_memory_flat(family):
    model, sizes = enable(tiny(family, num_hidden_layers=1)), []
    tokens = left_padded([400, 400])["input_ids"]
    cache = cache_of(model(tokens[:, :300]))
    after_prompt = bytes_of(cache)
    for column in range(300, 400):
        model(tokens[:, column : column + 1], past_key_values=cache)
        sizes.append(bytes_of(cache))
    page = 2 * 16 * 2 * 32 * 4
    assert after_prompt >= 2 * 19 * page and max(sizes) <= 8 * page and len(set(sizes[20:])) == 1


def test_later_layers_repeat_the_first_of_their_kind_unless_they_differ(device):
    models = pair("gemma2", device, num_hidden_layers=8)
    for model in models:
        model.model.layers[2].self_attn.scaling *= 2
        project = model.model.layers[5].self_attn.v_proj
        project.register_forward_hook(lambda _, __, out: out.repeat_interleave(2, -1)[..., ::2])
    with mock.patch.object(pf, "append", wraps=pf.append) as append:
        assert_same_generation(*models, left_padded([3, 9], device), 3)
    assert append.call_count == 8 + 2 * 4  # the prompt's, and then those of two kinds and two odd layers


def test_v4_keeps_only_its_entries():
    result = enable(tiny("deepseek_v4")).generate(**left_padded([250]), **GREEDY, max_new_tokens=8)
    held = {kind: int((pages.table >= 0).sum()) for kind, pages in pages_of(cache_of(result)).items()}
    assert held == {(6, 1): 2, (8, 1): 2, (None, 4): 4, (None, 8): 2}


def test_beams_share_pages_and_give_them_back():
    result = enable(tiny()).generate(**left_padded([40]), **GREEDY, max_new_tokens=60, num_beams=4)
    pages = pages_of(cache_of(result))[None, 1]
    assert len(set(pages.table[:, 0])) == 1
    assert pages.capacity < 4 * 7  # what four rows of 99 tokens would need apart


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 50}], ids=["whole", "chunked"])
def test_sampled_sequences_share_their_prompt(device, options):
    options = GREEDY | options | {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 6}
    results = []
    for model in pair(device=device):
        torch.manual_seed(0)
        results.append(model.generate(**left_padded([165, 70], device), **options))
    ours, theirs = results
    assert len(ours.sequences.unique(dim=0)) == 8
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    pages = pages_of(cache_of(ours))[None, 1]
    assert len(set(pages.table.flat) - {-1}) == 10 + 4 + 8 and pages.capacity < 4 * (11 + 5)


@pytest.mark.parametrize("cause", ["hook", "dropout"])
def test_sequences_that_noise_tells_apart_do_not_share_their_prompt(cause):
    def logits(model):
        if cause == "hook":
            model.model.decoder.layers[0].fc2.register_forward_hook(lambda _, __, out: out + torch.randn_like(out))
        model.train(cause == "dropout")
        torch.manual_seed(0)
        options = GREEDY | {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 1}
        return model.generate(**left_padded([6]), **options).logits

    assert_same_use(pair("opt", num_hidden_layers=2, dropout=0.2), logits)


def test_equal_prompts_of_a_batch_stay_apart():
    """A hook may tell them apart, as an adapter for each row does."""
    model, eager = pair()
    for each in (model, eager):
        each.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * torch.tensor([1, -1])[:, None, None])
    assert_same_generation(model, eager, {"input_ids": left_padded([20])["input_ids"].repeat(2, 1)}, 3)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "deepseek_v3"])
def test_assisted_generation_crops(device, family):
    model, eager = pair(family, device)
    inputs, assistant = left_padded([30], device), copy.deepcopy(model)
    head = assistant.lm_head
    head.weight = torch.nn.Parameter(head.weight + 0.3 * head.weight.roll(1, 1))  # so that it is right only at times
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    ours = model.generate(**inputs, **GREEDY, max_new_tokens=24, assistant_model=assistant)
    theirs = eager.generate(**inputs, **GREEDY, max_new_tokens=24)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert all(pages.table[0, 0] == -1 for (window, _), pages in pages_of(cache_of(ours)).items() if window)


def test_a_crop_into_freed_pages_is_refused():
    model, eager = pair("mistral")
    tokens = left_padded([60])["input_ids"]
    expected, caches = eager(tokens).logits, [transformers.DynamicCache(config=model.config) for _ in range(2)]
    caches[1].activate_past_recording()
    for cache in (*caches, unlimited := transformers.DynamicCache()):
        model(tokens[:, :50], past_key_values=cache)
        model(tokens[:, 50:55], past_key_values=cache)
    with pytest.raises(ValueError, match=r"cropped to 20 tokens.*activate_past_recording"):
        caches[0].crop(-35)
    assert_close(model(tokens[:, 55:], past_key_values=caches[0]).logits, expected[:, 55:])
    for cache in (caches[1], unlimited):
        cache.crop(-35)
        assert_close(model(tokens[:, 20:], past_key_values=cache).logits, expected[:, 20:])


def test_windows_free_pages_again_once_recording_stops():
    model, tokens = enable(tiny("mistral")), left_padded([52])["input_ids"]
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    held = []
    for start, end in [(0, 50), (50, 51), (51, 52)]:
        model(tokens[:, start:end], past_key_values=cache)
        held.append(int((pages_of(cache)[8, 1].table >= 0).sum()))
        for layer in cache.layers if start else ():  # as `generate` does before it returns a cache, on a GPU
            layer.record_past = False
    assert held == [4, 4, 2]


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize("seed", range(2))
def test_random_use_of_a_cache(family, seed):
    """After any appends, crops, selections and copies, the next logits are those of one pass over each row."""
    (model, eager), rng = pair(family), random.Random(seed)
    cache, history = transformers.DynamicCache(config=model.config), torch.zeros((2, 0), dtype=torch.long)
    cache.activate_past_recording()
    for _ in range(10):
        new = torch.randint(2, 97, (len(history), rng.choice([1, 2, 15, 16, 33])))
        history = torch.cat([history, new], 1)
        logits = model(new, past_key_values=cache).logits
        assert_close(logits, eager(history, use_cache=False).logits[:, -new.shape[1] :])
        dropped, rows = rng.randint(0, new.shape[1] - 1), rng.choices(range(len(history)), k=rng.randint(1, 3))
        cache.crop(-dropped)
        cache.batch_select_indices(torch.tensor(rows))
        history, cache = history[rows, : history.shape[1] - dropped], rng.choice([copy.copy, copy.deepcopy])(cache)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "llama4_text", "deepseek_v3"])
def test_a_returned_cache_continues_and_copies(device, family):
    model, eager = pair(family, device)
    inputs, reply = left_padded([3, 20], device), left_padded([6, 2], device)
    with torch.inference_mode():
        first = model.generate(**inputs, **GREEDY, max_new_tokens=3)
    answered = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    inputs = {
        "input_ids": torch.cat([first.sequences, reply["input_ids"]], 1),
        "attention_mask": torch.cat([answered, reply["attention_mask"]], 1),
    }
    expected = torch.stack(eager.generate(**inputs, **GREEDY, max_new_tokens=3).logits)
    for cache in (copy.deepcopy(cache_of(first)), cache_of(first)):
        second = model.generate(**inputs, **GREEDY, max_new_tokens=3, past_key_values=cache)
        assert_close(torch.stack(second.logits), expected)


def test_a_cache_is_repeated_cropped_selected_and_reset():
    tokens = left_padded([50] * 4)["input_ids"]

    def logits(model):
        cache = transformers.DynamicCache()
        model(tokens[:2, :40], past_key_values=cache)
        cache.batch_repeat_interleave(2)
        cache.crop(-20)  # into a page that two rows share
        repeated = model(tokens[:, 40:45], past_key_values=cache).logits
        cache.batch_select_indices(torch.tensor([3, 0]))
        return torch.cat([repeated, model(tokens[:2, 45:], past_key_values=cache).logits]), cache

    model, eager = pair()
    ours, cache = logits(model)
    assert_close(ours, logits(eager)[0])
    cache.reset()
    assert_close(model(tokens, past_key_values=cache).logits, eager(tokens).logits)


def test_a_cache_outlives_calls_that_do_not_fit_it():
    model, eager = pair()
    tokens, mask = left_padded([4, 9]).values()
    cache = cache_of(model(tokens[:, :8], attention_mask=mask[:, :8]))
    with pytest.raises(ValueError, match="cached tokens that were left padding"):
        model(tokens[:, 8:], past_key_values=cache)
    with pytest.raises(ValueError, match="1 rows but the cache has 2"):
        model(tokens[:1, 8:], attention_mask=mask[:1], past_key_values=cache)
    hook = model.model.layers[2].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens[:, :3], attention_mask=torch.cat([mask[:, :8], mask[:, -3:]], 1), past_key_values=cache)
    hook.remove()
    logits = model(tokens[:, 8:], attention_mask=mask, past_key_values=cache).logits
    assert_close(logits, eager(tokens, attention_mask=mask).logits[:, 8:])
