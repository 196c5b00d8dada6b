"""Padding, packed sequences and masks of any shape, against eager attention."""

import copy

import pytest
import torch
from support.tiny_models import (
    COUNTED,
    assert_close,
    assert_same_generation,
    assert_same_use,
    cache_of,
    enable,
    left_padded,
    paged_layers,
    pair,
    tiny,
    transformers,
)

from pagefold._contract.calls import AttentionCall

pytestmark = pytest.mark.usefixtures("transformers_inference")

slow = pytest.mark.slow
INDEXED = [] if COUNTED else ["deepseek_v32"]
KINDS = ["llama", "gpt_oss", "llama4_text", "deepseek_v3"]


@pytest.mark.parametrize("family", [*KINDS, *INDEXED])
def test_padding_after_a_token_attends_as_in_eager(device, family):
    """Left padding is left out, and so is what takes a mean over its values in a later call."""
    inputs = left_padded([40] * 4, device)
    tokens, mask = inputs.values()
    mask[0, 25:], mask[1, 5:22], mask[2, ::3], mask[3] = 0, 0, 0, 0
    seeing = mask.cumsum(1) > 0
    if family == "llama4_text":
        seeing[2] = mask[2].bool()

    def logits(model):
        cache, ends = transformers.DynamicCache(config=model.config), [20, 21, 22, 23, 30, 31, 40]
        steps = [
            model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        assert len(paged_layers(cache)) == 2 * (model.config._attn_implementation == "pagefold")
        return torch.cat(steps, 1)[seeing], model(**inputs, use_cache=False).logits[seeing]

    assert_same_use(pair(family, device, num_hidden_layers=2), logits)


@pytest.mark.parametrize("family", ["gemma2", "llama4_text", *(pytest.param(each, marks=slow) for each in KINDS[:2])])
def test_a_padded_prompt_over_a_static_cache_has_no_term_for_each_query_and_key(device, family, on_call):
    sizes = []
    on_call(lambda call: isinstance(call, AttentionCall) and sizes.append(call.bias.values))
    tokens, mask = left_padded([170, 170, 170, 151, 170], device).values()
    mask[0, 60:], mask[1, 5:22], mask[2, ::3], mask[1, 88:99], mask[4] = 0, 0, 0, 0, 0

    def logits(model):
        cache, ends = transformers.StaticCache(model.config, 176), [4, 95, 165, 170]
        for start, end in zip([0, *ends], ends, strict=False):
            yield model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits

    models = pair(family, device, num_hidden_layers=2)
    assert_same_use(models, lambda model: list(logits(model)))
    assert max(each.untyped_storage().nbytes() for each in sizes if each is not None) <= 5 * 5 * 176 * 4


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=["greedy", "beams", "no-cache"])
def test_generate_on_right_padding(device, options):
    tokens = torch.tensor([[5, 6, 7], [8, 9, 0]], device=device)
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    assert_same_generation(*pair(device=device, num_hidden_layers=2), inputs, 4, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["greedy", "beams", "no-cache", "static"],
)
@pytest.mark.parametrize("family", ["gemma3_text", pytest.param("gpt_oss", marks=slow)])
def test_generate_from_padding_that_sees_no_key(device, family, options):
    """It gets the mean of all values, the left padding's too, unless there is a sink."""
    inputs = left_padded([21, 21, 18], device)
    inputs["attention_mask"][1:, 11:] = 0
    assert_same_generation(*pair(family, device), inputs, 2, **options)


@pytest.mark.parametrize("family", ["llama", "mistral", pytest.param("deepseek_v3", marks=slow)])
def test_the_loss_of_a_left_padded_batch_is_sdpas(family):
    """The last padding predicts a row's first token. In eager attention it has then seen the whole row."""
    inputs, sdpa = left_padded([20, 7]), tiny(family, attention="sdpa", num_hidden_layers=2)
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    models = enable(copy.deepcopy(sdpa)), sdpa
    assert_same_use(models, lambda model: model(**inputs, labels=labels)[:2])


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_later_mask_hides_and_shows_cached_tokens(device, family):
    tokens = left_padded([23] * 2, device)["input_ids"]
    masks = torch.ones(4, 2, 23, device=device)
    masks[0, 0, 17:], masks[1, 1, :18], masks[2, :, 19] = 0, 0, 0

    def logits(model):
        cache = transformers.DynamicCache(config=model.config)
        return [
            model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
            for mask, start, end in zip(masks, [0, 20, 21, 22], [20, 21, 22, 23], strict=True)
        ]

    assert_same_use(pair(family, device, num_hidden_layers=2), logits)


@pytest.mark.parametrize("family", [*KINDS, pytest.param("deepseek_v32", marks=slow)])
def test_packed_sequences(device, family, on_call):
    biases = []
    on_call(lambda call: isinstance(call, AttentionCall) and biases.append(call.bias.values))
    tokens = left_padded([30] * 2, device)["input_ids"]
    positions = torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in ([3, 20, 1, 6], [17, 13])])
    options = {"position_ids": positions.to(device), "use_cache": False}
    assert_same_use(pair(family, device, num_hidden_layers=2), lambda model: [model(tokens, **options).logits])
    assert family not in ("llama", "gpt_oss") or biases == [None] * 2


def test_a_collators_keywords_are_taken():
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
        [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
    )
    model, eager = pair(num_hidden_layers=2)
    assert_close(model(**batch, use_cache=False).logits[:, 3:], eager(torch.tensor([[8, 9]])).logits)


@pytest.mark.parametrize(
    "family",
    ["llama", "gemma2", "deepseek_v3", *(pytest.param(each, marks=slow) for each in ("gpt_oss", *INDEXED))],
)
@pytest.mark.parametrize("shape", [(2, 1), (1, 4)], ids=["by row", "by head"])
def test_a_4d_mask_between_plain_calls(device, family, shape):
    if family == "deepseek_v32" and shape[1] > 1:
        pytest.skip("its indexer takes one mask for all heads")
    tokens, seeded = left_padded([7] * 2, device)["input_ids"], torch.Generator().manual_seed(0)
    mask = torch.randn(*shape, 5, 6, generator=seeded)
    mask[..., 1:][torch.rand(*shape, 5, 5, generator=seeded) < 0.4] = torch.finfo(torch.float32).min

    def logits(model):
        cache = transformers.DynamicCache() if family != "deepseek_v32" else None
        if cache is None:
            return [model(tokens[:, :5], attention_mask=mask[..., :5].to(device)).logits]
        calls = zip(tokens.split([1, 5, 1], 1), [None, mask.to(device), None], strict=True)
        return [model(part, attention_mask=each, past_key_values=cache).logits for part, each in calls]

    assert_same_use(pair(family, device, num_hidden_layers=2), logits)


def test_a_boolean_4d_mask_shows_where_it_is_true(device):
    (model, eager), tokens = pair(device=device, num_hidden_layers=2), left_padded([9], device)["input_ids"]
    causal = torch.ones(1, 1, 9, 9, dtype=torch.bool, device=device).tril()
    assert_close(model(tokens, attention_mask=causal).logits, eager(tokens).logits)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_decoder_may_see_both_ways(device, family):
    inputs = left_padded([20, 9, 20], device)
    inputs["attention_mask"][2, 15:] = 0
    real, models = inputs["attention_mask"].bool(), pair(family, device, num_hidden_layers=2)
    assert_same_use(models, lambda model: [model(**inputs, is_causal=False).logits[real]])


def test_an_overlay_of_the_callers():
    def logits(model):
        embeddings = model.model.embed_tokens(left_padded([6])["input_ids"])
        overlay = {"or_mask_function": lambda row, head, query, key: key == 4}
        mask = transformers.masking_utils.create_causal_mask(model.config, embeddings, None, None, **overlay)
        output = model(inputs_embeds=embeddings, attention_mask=mask)
        return output.logits, model(inputs_embeds=embeddings, past_key_values=cache_of(output)).logits

    assert_same_use(pair(num_hidden_layers=2), logits)
