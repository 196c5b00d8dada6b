"""Models in SGLang's real engine, against transformers in float32. Each test starts an engine."""

import pytest
import torch
from safetensors.torch import save_file
from support.models import load_smollm2
from support.sglang_engine import (
    NEW_TOKENS,
    OPTIONS,
    all_errors,
    errors,
    http_server,
    needs_sglang,
    prompts,
    rounding_its_cache,
    serve,
)
from support.tiny_models import LAYERS, tiny
from support.vllm_media import random_images, save_gemma3_with_images
from support.vllm_models import DEEPSEEK, WINDOWED, YARN, random_model

pytestmark = needs_sglang

TOLERANCE = 1e-4
CHUNKED = {"chunked_prefill_size": 32, "enable_mixed_chunk": True}


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def unsure(gemma):
    """With small embeddings, or it would be sure of repeating its last token, whatever it attends to."""
    text = getattr(gemma.model, "language_model", gemma.model)
    text.embed_tokens.weight.data /= 50
    text.norm.weight.data += 49
    return gemma


def deepseek(**settings):
    published = {"moe_layer_freq": 1, "rope_parameters": YARN | {"rope_theta": 10000.0}}
    return random_model("DeepseekV3ForCausalLM", **DEEPSEEK, **published, **settings)


def assert_right(folder, model, rounds=None, tolerance=TOLERANCE, **options):
    rounds = rounds or prompts()
    served = serve(folder, saved(model, folder / "model"), rounds, **options)
    found = all_errors(model, rounds, served)
    print(f"largest error {found.max():.1e}, cached {served.cached()}, {dict(served.calls)}")
    assert len(found) == sum(map(len, rounds)) * options.get("new_tokens", NEW_TOKENS) and found.max() <= tolerance
    assert max(len(set(answer["output_ids"])) for answer in served.answers[0]) > 3, "the model only repeats itself"
    return served


@pytest.mark.parametrize(("page_size", "cached"), [(None, [50, 33, 40]), (16, [48, 32, 32])], ids=["1", "16"])
def test_llama_with_chunked_and_mixed_prefill_and_the_radix_cache(tmp_path, page_size, cached):
    served = assert_right(tmp_path, tiny("llama"), page_size=page_size, **CHUNKED)
    assert served.cached() == [[0, 0, 0], cached]
    assert all(served.calls[mode] for mode in ("EXTEND", "MIXED", "DECODE"))
    assert served.calls["attention"] == LAYERS * served.calls["plan"]


def test_smollm2(tmp_path):
    model, _ = load_smollm2()
    assert all(assert_right(tmp_path, model, prompts(40000), 5e-4, **CHUNKED).cached()[1])


def test_gemma2s_soft_cap_and_windows_with_their_own_pool(tmp_path):
    served = assert_right(tmp_path, unsure(tiny("gemma2", hidden_act="gelu_pytorch_tanh")), **CHUNKED)
    assert all(served.calls[word] for word in ("window", "window_pool", "softcap", "MIXED")) and all(served.cached()[1])


def test_gemma3s_windows_in_the_common_pool(tmp_path):
    served = assert_right(tmp_path, unsure(tiny("gemma3_text")), disable_hybrid_swa_memory=True, **CHUNKED)
    assert served.calls["window"] and not served.calls["window_pool"] and all(served.cached()[1])


def test_gpt_osss_sinks_on_larger_pages(tmp_path):
    model = tiny("gpt_oss")
    for parameter in model.parameters():  # SGLang keeps the sinks in bfloat16
        parameter.data = parameter.data.bfloat16().float()
    served = assert_right(tmp_path, model, page_size=4, **CHUNKED)
    assert all(served.calls[word] for word in ("window", "window_pool", "sinks", "MIXED")) and any(served.cached()[1])


def test_llama4s_chunks(tmp_path, monkeypatch):
    """Without its compiled kernels SGLang's model has no experts, and drops the rotation. It norms q in bfloat16."""
    monkeypatch.setattr("transformers.models.llama4.modeling_llama4.apply_rotary_emb", lambda q, k, _: (q, k))
    model = tiny("llama4_text", interleave_moe_layer_step=LAYERS + 1, use_qk_norm=False)
    served = assert_right(tmp_path, model, **CHUNKED)
    assert 0 < served.calls["chunk"] < served.calls["plan"]


def test_deepseek_expands_new_prompts_and_absorbs_the_rest(tmp_path):
    served = assert_right(tmp_path, deepseek(), **CHUNKED)
    assert all(served.calls[word] for word in ("ragged", "paged", "MIXED")) and all(served.cached()[1])


def test_mla_scales_its_queries_past_the_original_context(tmp_path):
    """As Mistral Large 3 does. SGLang drops that factor where it expands, which is right only while it is 1."""
    scaling = {"original_max_position_embeddings": 48, "beta": 0.5}
    model = deepseek(llama_4_scaling=scaling)

    def scaled(_, __, q):
        return q * (1 + 0.5 * (torch.arange(q.shape[1]) // 48).log1p())[:, None]

    for layer in model.model.layers:
        layer.self_attn.q_b_proj.register_forward_hook(scaled)
    (short, long, other), again = prompts()
    assert assert_right(tmp_path, model, [[short, other], [long], again]).calls["ragged"] == 1


def test_deterministic_mode_keeps_the_radix_cache(tmp_path):
    served = assert_right(tmp_path, tiny("llama"), enable_deterministic_inference=True)
    assert served.calls["invariant"] == served.calls["plan"] and all(served.cached()[1])


@pytest.mark.parametrize(("branches", "page_size"), [(1, 4), (3, 1)])
def test_a_draft_model(tmp_path, branches, page_size):
    """The drafter is the model, less each prompt's first token, which its windows do not reach.

    So if it attends rightly a whole chain is accepted, and at least the first level of a tree.
    """
    model = unsure(tiny("gemma3_text", num_hidden_layers=2, layer_types=["sliding_attention"] * 2))
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path / "model")}
    drafts |= {"speculative_num_steps": 3, "speculative_eagle_topk": branches}
    drafts |= {"speculative_num_draft_tokens": 4 if branches == 1 else 12, "disable_hybrid_swa_memory": True}
    rounds = [each[1:] for each in prompts()]
    served = assert_right(tmp_path, model, rounds, new_tokens=13, page_size=page_size, **drafts)
    assert all(served.calls[mode] for mode in ("DECODE", "TARGET_VERIFY", "DRAFT_EXTEND_V2"))
    assert bool(served.calls["tree"]) == (branches > 1)
    steps = [answer["meta_info"]["spec_verify_ct"] for answers in served.answers for answer in answers]
    assert max(steps) <= (3 if branches == 1 else 6), steps


def assert_right_with_trees(folder, model, **drafts):
    """The drafter's weights are random, so this shows only that it runs, and that the model's answers stay."""
    drafts |= {"speculative_num_steps": 3, "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 6}
    served = assert_right(folder, model, speculative_draft_load_format="dummy", **drafts)
    assert all(served.calls[word] for word in ("DECODE", "TARGET_VERIFY", "DRAFT_EXTEND_V2", "tree"))


@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3"])
def test_eagle_trees(tmp_path, algorithm):
    config = tiny("llama", num_hidden_layers=1).config
    config.architectures, config.draft_vocab_size = [f"LlamaForCausalLM{algorithm.title()}"], config.vocab_size
    config.save_pretrained(drafter := tmp_path / "drafter")
    drafts = {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(drafter)}
    assert_right_with_trees(tmp_path, tiny("llama", num_hidden_layers=8), **drafts)


def test_deepseeks_own_drafter(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}
    routing = {"topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    model = deepseek(num_nextn_predict_layers=1, **experts, **routing)
    assert_right_with_trees(tmp_path, model, speculative_algorithm="NEXTN")


def test_trees_over_windows_whose_slots_are_freed(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_SWA_EVICTION_INTERVAL", "2")
    model, drafts = unsure(tiny("gemma3_text", vocab_size=12)), {"speculative_num_draft_tokens": 12}
    served = assert_right(tmp_path, model, prompts(12), new_tokens=40, speculative_algorithm="NGRAM", **drafts)
    assert served.calls["window_pool"] and served.calls["tree"]


def test_ngram_trees(tmp_path):
    model, _ = load_smollm2()
    drafts = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6}
    assert assert_right(tmp_path, model, prompts(40000), 5e-4, **drafts).calls["tree"]


def test_gemma4_whose_last_layers_share_caches(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    inputs = {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16, "initializer_range": 0.05}
    model = random_model("Gemma4ForCausalLM", **WINDOWED | layers | inputs, global_head_dim=64, num_kv_shared_layers=2)
    assert assert_right(tmp_path, unsure(model), **CHUNKED).calls["window_pool"]


def test_an_fp8_cache(tmp_path):
    """Against a transformers whose keys and values are rounded alike."""
    model, rounds = tiny("llama"), prompts()
    served = serve(tmp_path, saved(model, tmp_path / "model"), rounds, kv_cache_dtype="fp8_e5m2", **CHUNKED)
    unrounded = all_errors(model, rounds, served).mean()
    rounded = all_errors(rounding_its_cache(model, torch.float8_e5m2), rounds, served).mean()
    print(f"mean error {rounded:.1e}, and {unrounded:.1e} without rounding")
    assert served.calls["torch.float8_e5m2"] == served.calls["plan"] and rounded < unrounded / 100


def test_gemma3_sees_each_image_both_ways(tmp_path):
    """An image is twice the window. The second round finds the first image in the radix cache."""
    text_config = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    rounded, processor = save_gemma3_with_images(tmp_path / "model", text_config)  # its rotary frequencies too
    rounded.config.vision_config.hidden_act = "quick_gelu"  # as SGLang's tower has, whatever this says
    model = type(rounded)._from_config(rounded.config, attn_implementation="eager", dtype=torch.float32).eval()
    model.load_state_dict(rounded.state_dict())
    weights = unsure(model).model.state_dict()
    tower = {name.replace("tower.", "tower.vision_model."): each for name, each in weights.items()}
    published = {name.replace("language_model.", "language_model.model."): each.clone() for name, each in tower.items()}
    save_file(published, tmp_path / "model/model.safetensors")
    images, files = random_images(2), [str(tmp_path / f"{number}.png") for number in range(2)]
    for image, file in zip(images, files, strict=True):
        image.save(file)
    texts = [f"w20 <start_of_image> w21 {word} <start_of_image> w23" for word in ("w30", "w31")]
    rounds = [{"prompt": [text], "image_data": [files]} for text in texts]
    options = {"enable_multimodal": True, "skip_tokenizer_init": False, "mm_attention_backend": "sdpa"}
    served = serve(
        tmp_path, tmp_path / "model", rounds, mem_fraction_static=0.5, disable_hybrid_swa_memory=True, **options
    )
    for text, (answer,) in zip(texts, served.answers, strict=True):
        inputs = processor(text=text, images=images, return_tensors="pt")

        def seeing(both_ways, pixels=inputs["pixel_values"]):
            return lambda tokens: model(tokens, pixel_values=pixels, token_type_ids=(tokens == 5).long() * both_ways)

        right, causal = (errors(seeing(ways), inputs["input_ids"][0].tolist(), answer).max() for ways in (1, 0))
        print(f"largest error {right:.1e}, and {causal:.1e} from causal images")
        assert right <= TOLERANCE and causal > 10 * TOLERANCE
    assert served.calls["spans"] and served.cached()[1][0] > 16


def test_a_chat_with_smollm2_through_the_server(tmp_path):
    """With SGLang's overlap scheduler."""
    model, tokenizer = load_smollm2()
    tokenizer.save_pretrained(folder := saved(model, tmp_path / "model"))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with http_server(tmp_path, OPTIONS | {"model_path": folder}) as post:
        chat = post("/v1/chat/completions", model="default", messages=question, temperature=0, max_tokens=7)
        sampling, prompt = {"temperature": 0, "max_new_tokens": NEW_TOKENS}, prompts(40000)[0][1]
        answer = post("/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True)
    assert chat["choices"][0]["message"]["content"] == "The capital of France is Paris."
    assert errors(model, prompt, answer).max() <= 5e-4
    for work in ("prefill", "decode"):
        assert (
            f"pagefold runs {work} of 9/3 heads of 64/64 (float32 pages) on cpu"
            in (tmp_path / "server.log").read_text()
        )
