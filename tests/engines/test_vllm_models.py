"""Whole models in the real vLLM, with PAGEFOLD_VLLM=1, against transformers in float32."""

import functools
import sys
from unittest.mock import Mock

import pytest
import torch
from support import vllm_models
from support.cases import decoded
from support.codings import quantised_cache
from support.models import SMOLLM2, load_smollm2
from support.vllm_engine import assert_logprobs, distance, needs_vllm
from support.vllm_media import random_images, save_gemma3_with_images, save_tokenizer, stand_in_for_gemma3s_resizer
from support.vllm_models import (
    CHUNK,
    DEEPSEEK,
    STEPS,
    TINY,
    WINDOWED,
    YARN,
    check_decoding,
    check_drafts,
    check_serving,
    engine,
    generate,
    inspect_here,
    mimo_v2,
    random_prompts,
    with_cache_format,
)
from support.vllm_runner import SCALED

import pagefold as pf
from pagefold._backends import dispatch

pytestmark = needs_vllm
calls, save = vllm_models.calls, vllm_models.save  # fixtures


def assert_planned_once(calls, layers, kinds=1):
    """Once for each step and kind of layer."""
    steps, rest = divmod(calls["attention"], layers)
    assert steps > 2 * STEPS and not rest and calls["append"] == calls["attention"] and calls["plan"] == steps * kinds


def test_smollm2(calls):
    model, _ = load_smollm2()
    inspect_here("LlamaForCausalLM")
    with engine(SMOLLM2) as llm:
        check_serving(llm, model, tolerance=5e-4)  # its logits reach 30
    assert_planned_once(calls, layers=30)


def test_without_the_variable_vllm_runs_its_own_kernel(save, tmp_path, calls):
    model = save("LlamaForCausalLM", **TINY)
    (prompt,) = random_prompts(40)
    with engine(tmp_path, variable="", block_size=32) as llm:
        ((tokens, logprobs, _),) = generate(llm, [prompt])
    assert_logprobs(model, prompt, tokens, logprobs)
    assert not calls


def test_a_window_beside_the_whole_prompt(save, tmp_path):
    """R-SWA, in the decoder of Unlimited-OCR, whose dense layers are Llama's. vLLM frees the pages in between."""
    from vllm import SamplingParams

    window, steps = 8, 40
    extras = {"architectures": ["DeepseekForCausalLM"], "n_routed_experts": 4, "rswa_window": window}
    extras |= {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "first_k_dense_replace": 2}
    model = save("LlamaForCausalLM", extras, **TINY)
    inspect_here("DeepseekForCausalLM")
    prompts = random_prompts(5, 170, 33)
    sampling = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, logprobs=0)
    with engine(tmp_path, enable_prefix_caching=False) as llm:
        results = llm.generate(prompts, sampling, use_tqdm=False)
    for prompt, (output,) in zip(prompts, (result.outputs for result in results), strict=True):
        key = torch.arange(len(prompt) + steps)
        seen = (key <= key[:, None]) & ((key < len(prompt)) | (key[:, None] - key < window))
        masked = functools.partial(model, attention_mask=torch.where(seen, 0.0, -torch.inf)[None, None])
        assert_logprobs(masked, prompt, output.token_ids, [step.popitem()[1].logprob for step in output.logprobs])


@pytest.mark.parametrize("one_group", [False, True], ids=["pages freed", "one group"])
def test_windows_and_a_soft_cap(save, tmp_path, calls, one_group):
    model = save("Gemma2ForCausalLM", **WINDOWED, attn_logit_softcapping=2.0, query_pre_attn_scalar=20)
    with engine(tmp_path, disable_hybrid_kv_cache_manager=one_group) as llm:
        check_serving(llm, model)
    assert_planned_once(calls, layers=2, kinds=2)


def test_alibi(save, tmp_path, calls):
    model = save("BloomForCausalLM", vocab_size=128, hidden_size=96, n_layer=2, n_head=6, initializer_range=0.2)
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()  # as in vLLM, where transformers approximates it
    with engine(tmp_path) as llm:
        check_serving(llm, model)
    assert_planned_once(calls, layers=2)


def test_sinks(save, tmp_path, calls):
    model = save("GptOssForCausalLM", **WINDOWED, num_local_experts=2, num_experts_per_tok=2)
    with engine(tmp_path) as llm:
        check_serving(llm, model)
    assert_planned_once(calls, layers=2, kinds=2)


def test_llama4s_chunked_attention(save, tmp_path, calls):
    layers = {"no_rope_layers": [1, 0], "moe_layers": [], "interleave_moe_layer_step": 0, "intermediate_size_mlp": 64}
    model = save("Llama4ForCausalLM", **TINY, **layers, head_dim=32, attention_chunk_size=48)
    with engine(tmp_path) as llm:
        check_serving(llm, model)
    assert_planned_once(calls, layers=2, kinds=2)


@pytest.mark.parametrize("fast_prefill", [False, True], ids=["plain", "fast prefill"])
def test_layers_that_share_a_cache(save, tmp_path, calls, fast_prefill):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    inputs = {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16, "initializer_range": 0.05}
    model = save("Gemma4ForCausalLM", **WINDOWED | layers | inputs, global_head_dim=64, num_kv_shared_layers=2)
    with engine(tmp_path, kv_sharing_fast_prefill=fast_prefill) as llm:
        check_decoding(llm, model) if fast_prefill else check_serving(llm, model)
    assert calls["attention"] == 2 * calls["append"] > 0


def test_attention_beside_recurrent_layers(save, tmp_path, calls):
    """Against vLLM's own kernel, since its convolutions do not match transformers'."""
    save("Lfm2ForCausalLM", {"conv_dim": 128, "block_dim": 128}, **TINY, layer_types=["conv", "full_attention"])
    logprobs = []
    for variable in ("", "1"):
        with engine(tmp_path, variable, enable_prefix_caching=False, block_size=32) as llm:
            logprobs.append([each for _, each, _ in generate(llm, random_prompts(5, 310, 33))])
    torch.testing.assert_close(*logprobs, rtol=0, atol=1e-4)
    assert calls["attention"] == calls["append"] == calls["plan"] > STEPS


def test_recurrent_layers_share_their_pool_with_nvfp4(save, tmp_path, monkeypatch):
    """Against a plain cache that is given the values which NVFP4 keeps."""
    save("Lfm2ForCausalLM", {"conv_dim": 128, "block_dim": 128}, **TINY, layer_types=["conv", "full_attention"])
    logprobs, append = [], pf.append

    def append_rounded(cache, k, v, slots):
        append(cache, *(side.float() for side in decoded(quantised_cache(k, v, "nvfp4"))), slots)

    for kv_cache_dtype, writer in (("nvfp4", append), ("auto", append_rounded)):
        monkeypatch.setattr(pf, "append", writer)
        with engine(tmp_path, kv_cache_dtype=kv_cache_dtype, enable_prefix_caching=False) as llm:
            logprobs.append([each for _, each, _ in generate(llm, random_prompts(5, 310, 33))])
    torch.testing.assert_close(*logprobs, rtol=0, atol=1e-4)


def test_a_model_that_picks_a_backend_for_narrower_values(save, tmp_path, calls):
    settings, published = mimo_v2(WINDOWED | {"head_dim": 48, "v_head_dim": 32})
    model = save("MiMoV2FlashForCausalLM", published, **settings)
    with engine(tmp_path) as llm:
        check_serving(llm, model)
    assert_planned_once(calls, layers=2, kinds=2)


def test_qwen3_5s_linear_layers_run_beside_attention(save, tmp_path, calls, monkeypatch):
    """vLLM's linear layers take only bfloat16 on the CPU, so the measure is how near its own kernel comes."""
    for name in (
        "qwen2_vl.image_processing_qwen2_vl",
        "qwen2_vl.video_processing_qwen2_vl",
        "qwen3_vl.video_processing_qwen3_vl",
    ):
        monkeypatch.setitem(
            sys.modules, f"transformers.models.{name}", Mock()
        )  # vLLM imports them; they need torchvision
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "initializer_range": 0.05}
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 64}
    model = save("Qwen3_5ForCausalLM", **TINY | linear | layers)
    prompts, errors = random_prompts(5, 310, 33), []
    for variable in ("", "1"):
        with engine(tmp_path, variable, dtype="bfloat16", enable_prefix_caching=False, block_size=32) as llm:
            results = zip(prompts, generate(llm, prompts, prompt_logprobs=0), strict=True)
            distances = [distance(model, prompt, tokens, logprobs) for prompt, (tokens, logprobs, _) in results]
        errors.append(torch.cat(distances).mean())
    assert errors[1] <= 1.25 * errors[0] <= 0.02
    assert calls["attention"] == calls["append"] >= calls["plan"] > STEPS


def test_start_up_logs_the_kernels_and_holds_memory_for_the_profile(save, tmp_path, monkeypatch):
    from vllm.v1.worker.cpu_worker import CPUWorker

    from pagefold.engines.vllm import _kinds, _rehearsal

    save("Gemma2ForCausalLM", **WINDOWED | {"num_hidden_layers": 3})  # two windowed layers, and a full one
    held, measure = [], CPUWorker.determine_available_memory
    monkeypatch.setattr(CPUWorker, measure.__name__, lambda worker: held.extend(_rehearsal._held) or measure(worker))
    monkeypatch.setattr(_kinds, "_reported", set())
    monkeypatch.setattr(_kinds, "_logger", logger := Mock())
    with engine(tmp_path) as llm:
        (groups,) = llm.collective_rpc(lambda worker: len(worker.model_runner.kv_cache_config.kv_cache_groups))
        assert not _rehearsal._held and dispatch.on_handover is _kinds.report_handover
    assert [plan._capacity for plan in held] == [(CHUNK, 8, 512 // 16)] * 2 * groups
    assert {(call.args[0] % call.args[1:]).partition(":")[0] for call in logger.info.call_args_list} == {
        f"pagefold runs {work} of 4/2 heads of 32/32 (float32 pages{window}) on cpu"
        for work in ("decode", "prefill")
        for window in ("", ", window 24")
    }


def test_an_ordinary_model_is_planned_within_graphs_and_still_sees_spans(save, tmp_path, monkeypatch):
    """With the release's own layers, in which `use_mm_prefix` has had different meanings."""
    from pagefold.engines.vllm import _dense, _planner

    model, (prompt,) = save("LlamaForCausalLM", **TINY), random_prompts(40)
    builders, build = set(), _dense.PagefoldBuilder.build

    def with_a_span(builder, common_prefix_len, common_attn_metadata, **options):
        builders.add(builder)
        common_attn_metadata.mm_req_doc_ranges = {0: [(5, 29)]}
        return build(builder, common_prefix_len, common_attn_metadata, **options)

    monkeypatch.setattr(_planner, "graph_tokens", lambda _: 64)  # as on a GPU
    with engine(tmp_path) as llm:
        monkeypatch.setattr(_dense.PagefoldBuilder, "build", with_a_span)
        ((tokens, logprobs, _),) = generate(llm, [prompt], prompt_logprobs=0)
    (builder,) = builders
    assert builder.supports_draft_decode_metadata_update
    assert [planner.ahead for planner in builder._planners.values()] == [False]
    seen = torch.ones(40 + STEPS, 40 + STEPS, dtype=torch.bool).tril()
    seen[5:30, 5:30] = True
    masked = functools.partial(model, attention_mask=torch.where(seen, 0.0, -torch.inf)[None, None])
    assert_logprobs(masked, prompt, tokens, logprobs)


def test_drafts_are_verified(save, tmp_path, calls):
    check_drafts(tmp_path, save("LlamaForCausalLM", **TINY))
    assert calls["attention"] == 2 * calls["plan"] > 0


def test_a_draft_model_with_two_kinds_of_layer_runs_to_the_models_length(save, tmp_path):
    model, (prompt,) = save("Gemma2ForCausalLM", **WINDOWED, attn_logit_softcapping=None), random_prompts(64 - STEPS)
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    options = {"disable_hybrid_kv_cache_manager": True, "disable_log_stats": False, "max_model_len": 64}
    with engine(tmp_path, speculative_config=drafts, **options) as llm:
        ((tokens, logprobs, _),) = generate(llm, [prompt])
        counts = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    assert_logprobs(model, prompt, tokens, logprobs)
    assert counts["vllm:spec_decode_num_accepted_tokens"] == counts["vllm:spec_decode_num_draft_tokens"] > 0


def test_a_dummy_run_with_more_tokens_than_the_model_takes(save, tmp_path, calls):
    """Such as precedes the capture of a CUDA graph."""
    save("LlamaForCausalLM", **TINY)
    with engine(tmp_path, max_model_len=64) as llm:
        llm.collective_rpc(lambda worker: worker.model_runner._dummy_run(CHUNK, force_attention=True))
    assert calls["attention"] == 2


ENCODERS = {
    "ModernBertModel": TINY | {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2},
    # Its layers are vLLM's plain Attention, whose steps say that they are causal.
    "EmbeddingGemma2Model": {
        "text_config": WINDOWED
        | {"layer_types": ["sliding_attention", "full_attention"], "initializer_range": 0.05}
        | {"hidden_size_per_layer_input": 16, "embedding_dim": 32}
        | {"global_head_dim": 32, "num_global_key_value_heads": 2}  # Model Runner V1 takes one shape of encoder layer
    },
}


@pytest.mark.usefixtures("gemma4_processor")  # for its tokenizer, and since EmbeddingGemma 2 imports it
@pytest.mark.parametrize("architecture", ENCODERS)
def test_an_encoder_with_windows(save, tmp_path, calls, architecture):
    from vllm import PoolingParams
    from vllm.config import PoolerConfig

    model = save(architecture, **ENCODERS[architecture])
    prompts = random_prompts(5, 70, 33)
    pooling = {"runner": "pooling", "pooler_config": PoolerConfig(task="token_embed"), "language_model_only": True}
    with engine(tmp_path, **pooling, max_model_len=CHUNK, skip_tokenizer_init=False) as llm:
        results = llm.encode(prompts, PoolingParams(use_activation=False), pooling_task="token_embed", use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0]
        torch.testing.assert_close(result.outputs.data, expected, rtol=0, atol=1e-4)
    assert calls["attention"] > 0 == calls["append"]


def test_an_images_tokens_see_one_another(tmp_path, calls, monkeypatch):
    stand_in_for_gemma3s_resizer(monkeypatch)
    text_config = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
    model, processor = save_gemma3_with_images(tmp_path, text_config)
    inspect_here("Gemma3ForConditionalGeneration")
    images = random_images(2)
    text = "w20 <start_of_image> " + "w21 w22 " * 64 + "<start_of_image> w23"
    inputs = processor(text=text, images=images, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    assert prompt[CHUNK - 1] == prompt[CHUNK] == 5  # a chunk would end inside the second image

    def with_images(ids):
        return model(ids, pixel_values=inputs["pixel_values"], token_type_ids=(ids == 5).long())

    with engine(tmp_path, skip_tokenizer_init=False, limit_mm_per_prompt={"image": 2}) as llm:
        ((tokens, logprobs, _),) = generate(llm, [{"prompt": text, "multi_modal_data": {"image": images}}])
    assert_logprobs(with_images, prompt, tokens, logprobs)
    assert calls["attention"] == calls["plan"] > STEPS


@pytest.fixture
def gemma4_processor(tmp_path, monkeypatch):
    """Of images alone, since the parts that it would load need torchvision."""
    import transformers
    from transformers.models.gemma4 import image_processing_pil_gemma4 as pil

    monkeypatch.setitem(sys.modules, "transformers.models.gemma4.image_processing_gemma4", pil)
    resizer = pil.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    kind, audio = transformers.Gemma4Processor, transformers.Gemma4AudioFeatureExtractor()
    monkeypatch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
    processor = kind(audio, resizer, save_tokenizer(tmp_path), video_processor=None, image_seq_length=70)
    monkeypatch.setattr(kind, "from_pretrained", lambda *_, **__: processor)
    return processor


@pytest.mark.parametrize(
    ("full_head_dim", "options"),
    [(64, {}), (64, {"enforce_eager": False}), (32, {"disable_hybrid_kv_cache_manager": True})],
    ids=["eager", "compiled", "one group"],
)
def test_gemma4s_full_layers_stay_causal_in_an_image(
    save, tmp_path, calls, monkeypatch, gemma4_processor, full_head_dim, options
):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text = {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision", "initializer_range": 0.05}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "position_embedding_size": 64}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    model = save(
        "Gemma4ForConditionalGeneration",
        text_config=WINDOWED | layers | text | {"global_head_dim": full_head_dim},
        vision_config=sizes | heads | {"patch_size": 4, "default_output_length": 70},
        boi_token_id=3,
        eoi_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )
    images = random_images(2)  # of 64 tokens each, which is more than the window
    text = "w20 <image_soft_token> " + "w21 w22 " * 32 + "<image_soft_token> w23"
    inputs = gemma4_processor(text=text, images=images, return_tensors="pt")
    pixels = {name: inputs[name] for name in ("pixel_values", "image_position_ids")}
    request = {"prompt": text, "multi_modal_data": {"image": images}}
    options = options | {"mm_device_do_normalize": False}  # the stand-in processor has rescaled the pixels
    with engine(tmp_path, skip_tokenizer_init=False, limit_mm_per_prompt={"image": 2, "video": 0}, **options) as llm:
        ((tokens, logprobs, _),) = generate(llm, [request], prompt_logprobs=0)
    prompt = inputs["input_ids"][0].tolist()
    assert_logprobs(lambda ids: model(ids, **pixels, mm_token_type_ids=(ids == 5).long()), prompt, tokens, logprobs)
    assert calls["attention"] == 4 * (1 + STEPS) and calls["plan"] <= 2 * (1 + STEPS) + 2


def test_cross_attention(calls):
    import transformers

    name, prompt = "openai/whisper-tiny", [50258, 50259, 50359, 50363]  # to transcribe English without timestamps
    sound = torch.linspace(0, 60, 16000).square().sin().numpy()
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)(
        sound, sampling_rate=16000, return_tensors="pt"
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
    request = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
        "decoder_prompt": {"prompt_token_ids": prompt},
    }
    inspect_here("WhisperForConditionalGeneration")
    with engine(name, skip_tokenizer_init=False, max_model_len=448, max_num_batched_tokens=1500) as llm:
        ((tokens, logprobs, _),) = generate(llm, [request])
    assert_logprobs(lambda ids: model(**features, decoder_input_ids=ids), prompt, tokens, logprobs, tolerance=5e-4)
    assert calls["attention"] == 8 * STEPS and calls["plan"] == 2 * STEPS


def round_as_fp8(cache_dtype):
    """transformers' cache then holds what an FP8 one would."""
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, keys, values, *others, **options):
            return super().update(*(side.to(cache_dtype).float() for side in (keys, values)), *others, **options)

    return Rounding()


def test_an_fp8_cache(save, tmp_path, calls):
    model = save("LlamaForCausalLM", **TINY)
    with engine(tmp_path, kv_cache_dtype="fp8_e5m2") as llm:
        check_decoding(llm, lambda ids: model(ids, past_key_values=round_as_fp8(torch.float8_e5m2)))
    assert calls["attention"] == 2 * calls["plan"] > 0


def check_quantised(llm, model, kv_cache_dtype, layers=None):
    """In chunks, and then after a cached prefix.

    Two float32 keys that differ in their last bit may get neighbouring codes. So the measure is the mean distance,
    beside that from the model whose cache is not quantised.
    """
    *prompts, turn = random_prompts(5, 310, 33, 9)
    answers = [*generate(llm, prompts, prompt_logprobs=0), *generate(llm, [prompts[1] + turn])]
    pairs = list(zip([*prompts, prompts[1] + turn], answers, strict=True))
    near, far = (
        torch.cat([distance(scorer, prompt, *answer[:2]) for prompt, answer in pairs]).mean()
        for scorer in (with_cache_format(model, SCALED[kv_cache_dtype], layers), model)
    )
    assert near < far / 100 and answers[-1][2] >= 256


@pytest.mark.parametrize(
    ("kv_cache_dtype", "layout"),
    [("int8_per_token_head", None), ("fp8_per_token_head", "LHBNC"), ("nvfp4", None), ("nvfp4", "BLHNC")],
)
def test_a_cache_with_scales_beside_its_tokens(save, tmp_path, calls, monkeypatch, kv_cache_dtype, layout):
    if layout:
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model = save("LlamaForCausalLM", **TINY)
    with engine(tmp_path, kv_cache_dtype=kv_cache_dtype) as llm:
        check_quantised(llm, model, kv_cache_dtype)
    assert_planned_once(calls, layers=2)


@pytest.mark.parametrize("layers", [None, [1]], ids=["all layers", "windows skipped"])
def test_nvfp4_with_windows_and_sinks(save, tmp_path, layers):
    model = save("GptOssForCausalLM", **WINDOWED, num_local_experts=2, num_experts_per_tok=2)
    skipped = ["sliding_window"] if layers else []
    with engine(tmp_path, kv_cache_dtype="nvfp4", kv_cache_dtype_skip_layers=skipped) as llm:
        check_quantised(llm, model, "nvfp4", layers)


def test_scales_beside_narrower_values(save, tmp_path):
    settings, published = mimo_v2(WINDOWED | {"head_dim": 48, "v_head_dim": 32})
    model = save("MiMoV2FlashForCausalLM", published, **settings)
    with engine(tmp_path, kv_cache_dtype="int8_per_token_head") as llm:
        check_quantised(llm, model, "int8_per_token_head")


def test_a_compiled_model_with_nvfp4(save, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    model = save("LlamaForCausalLM", **TINY)
    with engine(tmp_path, kv_cache_dtype="nvfp4", enforce_eager=False) as llm:
        check_quantised(llm, model, "nvfp4")


EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize("version", [2, 3])
def test_deepseek(save, tmp_path, calls, monkeypatch, version):
    if version == 2:
        model = save("DeepseekV2ForCausalLM", **DEEPSEEK)
    else:
        routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        settings = DEEPSEEK | EXPERTS | {"n_group": 1, "topk_group": 1, "rope_parameters": YARN}
        model = save("DeepseekV3ForCausalLM", routing, **settings)
    context_chunks, prefill = [], pf.engines.vllm.MLAPrefillBackend
    run = prefill.run_prefill_context_chunk
    monkeypatch.setattr(prefill, run.__name__, lambda *args, **named: context_chunks.append(1) or run(*args, **named))
    with engine(tmp_path) as llm:
        check_serving(llm, model)
    assert context_chunks and calls["attention"] == 2 * calls["plan"] > calls["append"] > 4 * STEPS


def test_deepseek_with_an_fp8_cache_and_larger_pages(save, tmp_path, calls):
    model = save("DeepseekV2ForCausalLM", **DEEPSEEK | {"num_hidden_layers": 1})
    with engine(tmp_path, kv_cache_dtype="fp8_e5m2", block_size=64) as llm:
        assert llm.llm_engine.vllm_config.cache_config.block_size == 64
        check_decoding(llm, lambda ids: model(ids, past_key_values=round_as_fp8(torch.float8_e5m2)))
    assert calls["attention"] == calls["append"] == calls["plan"] > STEPS


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "DeepseekV2ForCausalLM"])
def test_a_compiled_model(save, tmp_path, calls, monkeypatch, architecture):
    """Which is vLLM's default."""
    from torch._dynamo.utils import counters

    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    model, graphs = save(architecture, **DEEPSEEK), counters["stats"]["unique_graphs"]
    with engine(tmp_path, enforce_eager=False) as llm:
        check_serving(llm, model)
    assert counters["stats"]["unique_graphs"] > graphs
    assert calls["attention"] == 2 * calls["plan"] >= calls["append"] > 4 * STEPS


def test_two_spawned_workers_share_the_heads(save, tmp_path, monkeypatch):
    model = save("LlamaForCausalLM", **TINY)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    workers = {"tensor_parallel_size": 2, "worker_extension_cls": "support.vllm_worker.Counter"}
    with engine(tmp_path, **workers, attention_backend="PAGEFOLD") as llm:
        check_serving(llm, model)
        first, second = llm.collective_rpc("pagefold_calls")
    assert first == second
    assert_planned_once(first, layers=2)
