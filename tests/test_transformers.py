"""transformers models on pagefold, against their eager attention."""

import collections
import copy
import importlib.util

import pytest
import torch
from models import load_smollm2, unavailable

import pagefold as pf
from pagefold._backends import dispatch

transformers = importlib.import_module("transformers") if importlib.util.find_spec("transformers") else None

TOLERANCE = 2e-3
LAYERS = 4
GREEDY = {
    "do_sample": False,
    "pad_token_id": 0,
    "eos_token_id": None,
    "output_logits": True,
    "return_dict_in_generate": True,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 7},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 1},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.2},
}


@pytest.fixture(autouse=True)
def inference():
    if transformers is None:
        unavailable("transformers is not installed")
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Counts what reaches the back ends."""
    counts = collections.Counter()

    def count(name, function):
        monkeypatch.setattr(dispatch, name, lambda *arguments: (counts.update([name]), function(*arguments))[1])

    for name in ("fill", "append", "attend"):
        count(name, getattr(dispatch, name))
    return counts


def enable(model):
    pf.engines.transformers.enable(model)
    return model


def tiny(family="llama", device="cpu", **options):
    """On eager attention, with weights large enough that attention is far from uniform."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": LAYERS, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    options = sizes | heads | tokens | {"initializer_range": 0.2} | FAMILIES.get(family, {}) | options
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()


def pair(*arguments, **options):
    eager = tiny(*arguments, **options)
    return enable(copy.deepcopy(eager)), eager


def left_padded(lengths, device="cpu"):
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(2, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def assert_close(logits, expected):
    assert logits.shape == expected.shape and (logits - expected).abs().max() <= TOLERANCE


def assert_same_generation(model, eager, inputs, steps, **options):
    ours, theirs = (m.generate(**inputs, **GREEDY, max_new_tokens=steps, **options) for m in (model, eager))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    return ours


def assert_same_forward(model, eager, inputs, **options):
    real = inputs["attention_mask"].bool()
    ours, theirs = (m(**inputs, **options).logits for m in (model, eager))
    assert ours.isfinite().all()
    assert_close(ours[real], theirs[real])


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def test_smollm2_matches_eager_on_a_left_padded_batch(device, calls):
    eager, tokenizer = load_smollm2()
    model = enable(copy.deepcopy(eager.to(device)))
    prompts = ["Hello", "The capital of France is", "Count with me: " + ", ".join(map(str, range(1, 14)))]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(device)
    assert_same_forward(model, eager, inputs)
    result = assert_same_generation(model, eager, inputs, 8)
    assert "Paris" in tokenizer.decode(result.sequences[1])
    assert calls == {"fill": 9, "append": 9 * 30, "attend": 9 * 30}


def test_padded_prompts_equal_each_alone(device):
    model, inputs = enable(tiny(device=device)), left_padded([3, 33], device)
    together = torch.stack(model.generate(**inputs, **GREEDY, max_new_tokens=4).logits)
    assert together.isfinite().all()
    for row, length in enumerate([3, 33]):
        alone = model.generate(inputs["input_ids"][row : row + 1, -length:], **GREEDY, max_new_tokens=4)
        assert_close(together[:, row], torch.cat(alone.logits))


@pytest.mark.parametrize("family", FAMILIES)
def test_random_models_match_eager(device, family, calls):
    model, eager = pair(family, device)
    inputs, steps = left_padded([3, 33, 16], device), 20  # past the window, over page ends, and the pool grows
    assert_same_generation(model, eager, inputs, steps)
    kinds = len(set(getattr(model.config, "layer_types", None) or [None]))
    assert calls == {"fill": steps * kinds, "append": steps * LAYERS, "attend": steps * LAYERS}
    assert_same_forward(model, eager, inputs)
    assert_same_forward(model, eager, inputs, use_cache=False)
    assert calls["attend"] == (steps + 2) * LAYERS and calls["append"] == (steps + 1) * LAYERS


def stepwise_logits(model, inputs, prefill):
    """The real tokens' logits, from a prefill and then a column at a time."""
    tokens, mask, cache = inputs["input_ids"], inputs["attention_mask"], transformers.DynamicCache()
    ends = range(prefill, tokens.shape[1] + 1)
    logits = [
        model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat(logits, 1)[mask.bool()].float()


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_as_eager(device, autocast, calls):
    exact, inputs = tiny(device=device), left_padded([20, 50], device)
    expected = stepwise_logits(exact, inputs, 40)
    eager = exact if autocast else exact.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, theirs = (stepwise_logits(m, inputs, 40) - expected for m in (enable(copy.deepcopy(eager)), eager))
    assert ours.norm() <= 1.25 * theirs.norm() and ours.abs().max() <= 2 * theirs.abs().max()
    assert calls["attend"] == 11 * LAYERS


def test_padding_takes_no_pages_and_no_compute(monkeypatch):
    rows, attend = [], dispatch.attend
    monkeypatch.setattr(dispatch, "attend", lambda plan, q, *rest: (rows.append(len(q)), attend(plan, q, *rest)))
    cache = cache_of(enable(tiny())(**left_padded([1, 100, 17])))
    assert rows == [118] * LAYERS
    assert [len(pages) for pages in cache.layers[0].table.pages] == [1, 7, 2]


def test_right_padding_holes_and_empty_rows(device):
    model, eager = pair(device=device)
    inputs = left_padded([40] * 4, device)
    mask = inputs["attention_mask"]
    mask[0, 25:], mask[1, 5:22], mask[2, ::3], mask[3] = 0, 0, 0, 0
    assert_same_forward(model, eager, inputs, use_cache=False)
    assert_close(stepwise_logits(model, inputs, 20), stepwise_logits(eager, inputs, 20))


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 2}, {"prefill_chunk_size": 7}, {"use_cache": False}],
    ids=["beams", "chunked", "no-cache"],
)
def test_ways_to_generate(device, options):
    assert_same_generation(*pair(device=device), left_padded([3, 33], device), 20, **options)


def test_a_compiled_model_runs_around_its_attention(calls):
    model, eager = pair()
    model.compile(backend="eager")
    assert_same_generation(model, eager, left_padded([3, 33]), 4)
    assert calls["attend"] == 4 * LAYERS


def test_beams_share_pages_and_give_them_back():
    result = enable(tiny()).generate(**left_padded([40]), **GREEDY, max_new_tokens=60, num_beams=4)
    table = cache_of(result).layers[0].table
    assert len({pages[0] for pages in table.pages}) == 1
    assert table.capacity < 4 * 7  # what four rows of 99 tokens would need apart


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_assisted_generation_crops(device, family):
    model, eager = pair(family, device)
    inputs = left_padded([30], device)
    assistant = enable(tiny(family, device, num_hidden_layers=1))
    ours = model.generate(**inputs, **GREEDY, max_new_tokens=20, assistant_model=assistant)
    theirs = eager.generate(**inputs, **GREEDY, max_new_tokens=20)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


def test_a_returned_cache_continues_and_copies(device):
    model, eager = pair(device=device)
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


def test_enable_changes_one_model_once_and_can_be_undone(calls):
    model, inputs = tiny(), left_padded([3, 9])
    sibling, expected = type(model)(model.config).eval(), model(**inputs).logits
    enable(enable(model))
    sibling(**inputs)
    assert not calls
    model(**inputs)
    assert calls == {"fill": 1, "append": LAYERS, "attend": LAYERS}
    model.set_attn_implementation("eager")
    assert torch.equal(model(**inputs).logits, expected)


def test_the_decoder_alone_takes_positional_arguments_and_embeddings():
    model, eager = pair()
    tokens, mask = left_padded([3, 9]).values()
    expected = eager.model(tokens, mask).last_hidden_state[mask.bool()]
    assert_close(model.model(tokens, mask).last_hidden_state[mask.bool()], expected)
    embedded = model.model(inputs_embeds=model.model.embed_tokens(tokens), attention_mask=mask)
    assert_close(embedded.last_hidden_state[mask.bool()], expected)


@pytest.mark.gpu
def test_syncs_do_not_grow_with_the_layers():
    def syncs(layers):
        model, inputs = enable(tiny(device="cuda", num_hidden_layers=layers)), left_padded([3, 33], "cuda")
        model(**inputs)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                model(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert 0 < syncs(1) == syncs(4)


REFUSED_CALLS = {
    "4-D": {"attention_mask": torch.ones(1, 1, 6, 6, dtype=torch.bool)},
    "attention_mask is a dict": {"attention_mask": {"full_attention": None}},
    "attention_mask has shape": {"attention_mask": torch.ones(1, 5)},
    "output_attentions": {"output_attentions": True},
    "packed_sequence": {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False},
    "bidirectional": {"is_causal": False},
    "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor([0, 3, 6])},
    "position_bias": {"position_bias": torch.zeros(1, 4, 6, 6)},
}


@pytest.mark.parametrize("named", REFUSED_CALLS)
def test_calls_are_refused_by_name(named, calls):
    with pytest.raises(ValueError, match=named):
        enable(tiny())(left_padded([6])["input_ids"], **REFUSED_CALLS[named])
    assert not calls


def test_training_is_refused():
    model, inputs = enable(tiny(attention_dropout=0.1)), left_padded([6])
    with torch.enable_grad(), pytest.raises(ValueError, match="no gradients"):
        model(**inputs)
    with pytest.raises(ValueError, match=r"dropout=0\.1"):
        model.train()(**inputs)


def test_holes_under_a_window_are_refused():
    inputs = left_padded([20])
    inputs["attention_mask"][0, 15] = 0
    with pytest.raises(ValueError, match=r"holes.*sliding_window=8"):
        enable(tiny("mistral"))(**inputs)


def test_overlays_are_refused():
    model = enable(tiny())
    with pytest.raises(ValueError, match="blockwise_overlay"):
        transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(1, 4, 64), None, None, block_sequence_ids=torch.tensor([[-1, 0, 0, -1]])
        )


def test_foreign_caches_are_refused():
    model, eager = pair()
    inputs = left_padded([6])
    with pytest.raises(ValueError, match="StaticCache"):
        model.generate(**inputs, max_new_tokens=2, past_key_values=transformers.StaticCache(model.config, 20))
    with pytest.raises(ValueError, match="StaticCache"):
        model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ValueError, match="another attention"):
        model(inputs["input_ids"], past_key_values=cache_of(eager(**inputs)))
    with pytest.raises(ValueError, match="does not run on pagefold"):
        eager(inputs["input_ids"][:, :1], past_key_values=cache_of(model(**inputs)))


def test_a_cache_outlives_calls_that_do_not_fit_it():
    model, eager = pair()
    tokens, mask = left_padded([4, 9]).values()
    cache = cache_of(model(tokens[:, :8], attention_mask=mask[:, :8]))
    with pytest.raises(ValueError, match="other cached tokens as padding"):
        model(tokens[:, 8:], past_key_values=cache)
    with pytest.raises(ValueError, match="1 rows but the cache has 2"):
        model(tokens[:1, 8:], attention_mask=mask[:1], past_key_values=cache)
    with pytest.raises(ValueError, match="bidirectional"):
        model(tokens[:, 8:], attention_mask=mask, past_key_values=cache, is_causal=False)
    logits = model(tokens[:, 8:], attention_mask=mask, past_key_values=cache).logits
    assert_close(logits, eager(tokens, attention_mask=mask).logits[:, 8:])


def test_models_are_refused_by_name():
    bart = transformers.BartConfig(vocab_size=97, d_model=32, encoder_layers=1, decoder_layers=1)
    with pytest.raises(ValueError, match=r"BartModel.*encoder-decoder"):
        enable(transformers.BartModel(bart))
    with pytest.raises(ValueError, match="AttentionInterface"):
        enable(transformers.BloomModel(transformers.BloomConfig(vocab_size=97, n_layer=1)))
    with pytest.raises(ValueError, match="more than keys and values"):
        enable(tiny("lfm2", layer_types=["conv", "full_attention"] * 2))
    with pytest.raises(TypeError, match="PreTrainedModel"):
        enable(torch.nn.Linear(1, 1))
    latent = enable(tiny("deepseek_v3", num_key_value_heads=4, head_dim=64, first_k_dense_replace=LAYERS))
    with pytest.raises(ValueError, match="other keys or values than it caches"):
        latent(**left_padded([6]))
