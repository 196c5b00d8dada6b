"""Switching a transformers model to pagefold, the calls that it then takes, and those that it refuses."""

import copy

import pytest
import torch
from support.models import load_smollm2
from support.tiny_models import (
    GREEDY,
    LAYERS,
    assert_close,
    assert_same_forward,
    assert_same_generation,
    cache_of,
    enable,
    left_padded,
    pages_of,
    pair,
    stepwise_logits,
    tiny,
    transformers,
)

import pagefold as pf

pytestmark = pytest.mark.usefixtures("transformers_inference")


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


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_as_eager(device, family, autocast):
    exact = tiny(family, device, index_topk=45)  # rounding would change which few entries are picked
    inputs = left_padded([50 if family == "deepseek_v4" else 20, 50], device)
    expected = stepwise_logits(exact, inputs, 40)
    eager = exact if autocast else exact.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, theirs = (stepwise_logits(m, inputs, 40) - expected for m in (enable(copy.deepcopy(eager)), eager))
    assert ours.norm() <= 1.25 * theirs.norm() and ours.abs().max() <= 2 * theirs.abs().max()


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 2}, {"prefill_chunk_size": 7}, {"use_cache": False}],
    ids=["beams", "chunked", "no-cache"],
)
def test_ways_to_generate(device, options):
    assert_same_generation(*pair(device=device), left_padded([3, 33], device), 20, **options)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "deepseek_v32", "deepseek_v4"])
def test_a_call_may_hold_only_padding(family):
    model, inputs = enable(tiny(family)), left_padded([12, 3])
    padded = {name: torch.nn.functional.pad(value, (9, 0)) for name, value in inputs.items()}
    expected = model.generate(**inputs, **GREEDY, max_new_tokens=2).logits
    logits = model.generate(**padded, **GREEDY, max_new_tokens=2, prefill_chunk_size=7).logits
    assert_close(torch.stack(logits), torch.stack(expected))


@pytest.mark.slow
def test_a_compiled_model_runs_around_its_attention(calls):
    model, eager = pair("gemma2", num_hidden_layers=2)
    model.compile(backend="eager")
    assert_same_generation(model, eager, left_padded([3, 33]), 4)
    assert calls["attend"] == calls["append"] == 4 * 2
    for each in (model, eager):
        pf.engines.transformers.enable(each, cache_format="nvfp4")
    assert_same_generation(model, eager, left_padded([3, 33]), 4)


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


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3", "deepseek_v4"])
def test_the_name_serves_as_enable_does(family, tmp_path):
    eager, switched, inputs = tiny(family), tiny(family), left_padded([20])
    eager.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="pagefold", use_kernels=False
    )
    switched.set_attn_implementation("pagefold")
    for model in (tiny(family, attention="pagefold"), loaded, switched):
        assert pages_of(cache_of(assert_same_generation(model, eager, inputs, 3)))


def test_the_name_refuses_as_enable_does():
    config = transformers.MambaConfig(vocab_size=97, hidden_size=16, num_hidden_layers=1)
    with pytest.raises(ValueError, match="AttentionInterface"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="pagefold")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with pytest.raises(ValueError, match="AttentionInterface"):
        model.set_attn_implementation("pagefold")
    assert model.config._attn_implementation == "eager"
    headless = transformers.AutoModel.from_config(model.config, attn_implementation="pagefold")
    with pytest.raises(ValueError, match="AttentionInterface"):
        headless(**left_padded([6]))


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
    "output_attentions": {"output_attentions": True},
    "temperature": {"temperature": torch.ones(1)},
    "position_bias": {"position_bias": torch.zeros(1, 4, 6, 6)},
}


@pytest.mark.parametrize("named", REFUSED_CALLS)
def test_calls_are_refused_by_name(named, calls):
    with pytest.raises(ValueError, match=named):
        enable(tiny())(left_padded([6])["input_ids"], **REFUSED_CALLS[named])
    assert not calls["attend"]


def test_training_is_refused():
    model, inputs = enable(tiny(attention_dropout=0.1)), left_padded([6])
    with torch.enable_grad(), pytest.raises(ValueError, match="no gradients"):
        model(**inputs)
    with pytest.raises(ValueError, match=r"dropout=0\.1"):
        model.train()(**inputs)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize("named", ["temperature", "output_attentions", "position_bias", "dropout"])
def test_deepseek_refuses_too(family, named):
    model = enable(tiny(family, attention_dropout=0.1)).train(named == "dropout")
    with pytest.raises(ValueError, match=named):
        model(left_padded([6])["input_ids"], **REFUSED_CALLS.get(named, {}))
