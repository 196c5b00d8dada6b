"""Makes vLLM choose pagefold for every attention layer, or stop.

The backends are registered with vLLM and named in its configuration, which two of the platform's hooks are wrapped to
reach and to check. The CPU platform ignores that choice and bends the configuration to its own, so there more is done.
"""

import os
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm import ModelRegistry, envs
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import KVCacheSpecKind

from _pagefold_vllm import releases
from pagefold._backends import dispatch
from pagefold.engines.vllm._kinds import report_handover
from pagefold.engines.vllm._refusals import REMEDY, refuse_specialised_decode
from pagefold.engines.vllm._rehearsal import rehearse

_BACKENDS = {
    "PAGEFOLD": f"{__package__}._dense.PagefoldBackend",
    "PAGEFOLD_MLA": f"{__package__}._mla.PagefoldMLABackend",
    "PAGEFOLD_SPARSE_MLA": f"{__package__}._sparse.PagefoldSparseBackend",
    "PAGEFOLD_INDEXER": f"{__package__}._indexer.PagefoldIndexerBackend",
}
# Of caches where nothing attends, and which vLLM's own kernels write.
_KEPT_BACKENDS = (
    "CompressorBackend",
    "INKLING_SCONV_SWA",
    "QWEN4_EXP_QSA_INDEXER",
    "STEP5_CSA_SUMMARY",
    "STEP5_CSA_TAIL_RING",
)
# vLLM imports such a module just before it builds the model. Other sparse models have indexers of their own.
_V32 = dict.fromkeys(["DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"], "_deepseek_v32")
_V4 = {"DeepseekV4ForCausalLM": "_deepseek_v4", "DeepseekV41ForCausalLM": "_deepseek_v41"}
_GLM5_NEXT = dict.fromkeys(["Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"], "_glm5_next")
_RECENT_MODELS = {  # see `releases.RECENT_FILES`
    **dict.fromkeys(["InklingForCausalLM", "InklingForConditionalGeneration"], "_inkling"),
    **dict.fromkeys(["MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"], "_minimax_m3"),
    **dict.fromkeys(["Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"], "_qwen4_exp"),
    "Qwen4MoeForConditionalGeneration": "_qwen4_exp",
    **dict.fromkeys(["Step5ForCausalLM", "Step5ForConditionalGeneration"], "_step5"),
    **_GLM5_NEXT,
}
_MODELS, _CUDA_MODELS = _V32 | _V4 | _RECENT_MODELS, _V4 | _RECENT_MODELS
_SPARSE_MLA = *_V32, *_V4, *_GLM5_NEXT, "DeepseekV32MTPModel", "Glm5NextMTPModel"

_logger = init_logger("vllm.pagefold")  # only names under "vllm" reach its handlers


def install() -> None:
    platform = type(current_platform)
    if platform.check_and_update_config.__module__ == __name__:
        return
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise RuntimeError(f"pagefold serves vLLM on cpu and cuda, not on {current_platform.device_name!r}: {REMEDY}")
    stock_configure, stock_after_loading = platform.check_and_update_config, platform.update_block_size_for_backend

    def configure(vllm_config: Any) -> None:
        _refuse_release(vllm_config.model_config)
        refuse_specialised_decode(vllm_config)
        _select_backends(vllm_config.attention_config, _is_sparse(vllm_config.model_config))
        if current_platform.is_cpu() and vllm_config.model_config is not None:
            _configure_cpu(vllm_config, stock_configure)
        else:
            stock_configure(vllm_config)

    def after_loading(vllm_config: Any) -> None:
        _refuse_early_config(vllm_config.attention_config.backend_per_kind)
        _review_backends(platform._find_non_ssm_backends(vllm_config))
        layers = vllm_config.compilation_config.static_forward_context.values()
        _adjust_layers(vllm_config, layers)
        stock_after_loading(vllm_config)  # which settles the size of pages
        _review_pages(vllm_config, {getattr(layer, "kv_cache_dtype", "auto") for layer in layers})
        step_bytes = rehearse(vllm_config, [layer for layer in layers if hasattr(layer, "get_attn_backend")])
        if current_platform.is_cuda() and releases.has(releases.SIZES_AFTER_WARM_UP):
            _leave_room(step_bytes)

    platform.check_and_update_config = staticmethod(configure)
    platform.update_block_size_for_backend = staticmethod(after_loading)
    if current_platform.is_cpu():
        platform.get_attn_backend_cls = staticmethod(_accept_backend)
    dispatch.on_handover = report_handover
    # vLLM passes its own variables on to Ray's workers, and keys its compiled graphs by them.
    envs.environment_variables["PAGEFOLD_VLLM"] = lambda: os.environ.get("PAGEFOLD_VLLM")
    for name in _BACKENDS:
        _registered(name)
    for member in (AttentionBackendEnum.FLASH_ATTN_DIFFKV, AttentionBackendEnum.TRITON_ATTN_DIFFKV):
        register_backend(member, _BACKENDS["PAGEFOLD"])  # models pick these by name, past the selector
    for member in MLAPrefillBackendEnum:  # whichever the platform prefers
        register_mla_prefill_backend(member, f"{__package__}.MLAPrefillBackend")
    for name, module in _MODELS.items():
        if name not in _RECENT_MODELS or not _declines_recent_models():
            ModelRegistry.register_model(name, f"{__package__}.{module}:{name}")


def _registered(name: str) -> AttentionBackendEnum:
    """vLLM's name for a backend. It unpickles through here: a spawned process gets its settings before its plugins."""
    register_backend(AttentionBackendEnum.__members__.get(name, name), _BACKENDS[name])
    member = AttentionBackendEnum[name]
    member.__reduce_ex__ = lambda protocol: (_registered, (name,))
    return member


def _has_only_ordinary_layers(model: Any) -> bool:
    """A model of an architecture that may have an indexer, and has none, needs only the ordinary backends."""
    config = model.hf_text_config
    lacks = {
        "_glm5_next": lambda: getattr(config, "index_topk", None) is None,
        "_qwen4_exp": lambda: getattr(config, "indexer_n_heads", None) is None,
        "_minimax_m3": lambda: set(getattr(config, "layer_types", None) or ()) == {"full_attention"},
    }
    module = "_glm5_next" if model.architecture == "Glm5NextMTPModel" else _RECENT_MODELS.get(model.architecture)
    return module in lacks and lacks[module]()


def _is_among(model: Any, architectures: Container[str]) -> bool:
    return model is not None and model.architecture in architectures and not _has_only_ordinary_layers(model)


def _declines_recent_models() -> str | None:
    return releases.declines_recent_models(vllm.__version__, Path(vllm.__file__).parent)


def _refuse_release(model: Any) -> None:
    if _is_among(model, _RECENT_MODELS) and (reason := _declines_recent_models()):
        raise ValueError(
            f"pagefold cannot serve {model.architecture} in vLLM {vllm.__version__}, as {reason}: {REMEDY}"
        )


def _is_sparse(model: Any) -> bool:
    return _is_among(model, _SPARSE_MLA)


def _select_backends(attention: Any, sparse: bool) -> None:
    """By kind of layer, which comes before `backend`, and which a draft model inherits though it may lack MLA."""
    chosen = {"attention_backend": attention.backend, "mla_prefill_backend": attention.mla_prefill_backend}
    chosen |= {f"backend_per_kind[{kind!r}]": backend for kind, backend in attention.backend_per_kind.items()}
    for setting, backend in chosen.items():
        if backend is AttentionBackendEnum.TRITON_ATTN:  # which vLLM sets by itself for some models
            _logger.warning_once("PAGEFOLD_VLLM is set, so pagefold takes the place of TRITON_ATTN.")
        elif backend is not None and backend.name not in _BACKENDS:
            raise ValueError(
                f"{setting}={backend.name} contradicts PAGEFOLD_VLLM: leave one of them out. "
                "If the model chose it, try attention_backend=TRITON_ATTN, which pagefold replaces"
            )
    if sparse:
        attention.indexer_sparse_logits = False  # so that V4.1 uses one operator, and pagefold's scores only candidates
    mla = "PAGEFOLD_SPARSE_MLA" if sparse else "PAGEFOLD_MLA"
    attention.backend_per_kind = {
        kind.value: AttentionBackendEnum[mla if "MLA" in kind.name else "PAGEFOLD"] for kind in KVCacheSpecKind
    }


def _accept_backend(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
    """For the CPU, what vLLM's CUDA platform does by itself."""
    _refuse_early_config(selected_backend)
    backend = selected_backend.get_class()
    if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
        raise ValueError(f"pagefold cannot serve this model ({'; '.join(reasons)}) with {attn_selector_config}")
    return selected_backend.get_path()


def _refuse_early_config(selection: Any) -> None:
    if not selection:
        raise ValueError("this VllmConfig was made before pagefold was loaded: call load_general_plugins() first")


def _review_backends(backends: list[Any]) -> None:
    known = *_BACKENDS, *_KEPT_BACKENDS
    if others := [backend.__name__ for backend in backends if backend.get_name() not in known]:
        raise ValueError(f"this model insists on {', '.join(others)}, which pagefold cannot replace: {REMEDY}")
    for backend in backends:
        _logger.info_once("Using the %s attention backend.", backend.get_name())


def _review_pages(config: Any, dtypes: set[str]) -> None:
    from pagefold.engines.vllm._dense import PagefoldBackend

    # Side by side, two heads' rows with scales share lines of memory, which Hopper then reads twice. A connector may
    # hold pages that stock wrote, so it keeps vLLM's order.
    has_rows = any(dtype.endswith("per_token_head") for dtype in dtypes)
    PagefoldBackend.prefers_head_major = has_rows and not config.kv_transfer_config
    if "nvfp4" not in dtypes:
        return
    if envs.VLLM_KV_CACHE_LAYOUT in ("LHBNC", "BHLNC"):
        raise ValueError(
            f"VLLM_KV_CACHE_LAYOUT={envs.VLLM_KV_CACHE_LAYOUT} parts a page's heads, "
            "which kv_cache_dtype=nvfp4 needs together: unset it, or make it LBNHC or LBHNC"
        )
    # There vLLM's own backend swizzles V's scales, or cuts a page into smaller ones.
    size, on_sm100 = config.cache_config.block_size, current_platform.is_device_capability_family(100)
    if config.kv_transfer_config and (on_sm100 or size not in (16, 32, 64)):
        raise ValueError(
            f"kv_cache_dtype=nvfp4 with a KV connector, {'on sm_100' if on_sm100 else f'with block_size={size}'}, "
            f"where vLLM's own kernels order a page's bytes differently: choose another dtype, or {REMEDY}"
        )


def _adjust_layers(config: Any, layers: Iterable[Any]) -> None:
    if config.load_config.load_format == "dummy":
        _make_scales_positive(layers)
    if config.model_config.is_mm_prefix_lm:
        if not releases.has(releases.KEEPS_LONG_IMAGES) and config.use_v2_model_runner:
            _keep_long_images(any(getattr(layer, "mm_prefix_clamp_sliding_window", False) for layer in layers))
    elif not releases.has(releases.LAYERS_CHOOSE_SPANS):
        for layer in layers:  # a model that passes spans without declaring them means them for all layers
            if hasattr(layer, "use_mm_prefix"):
                layer.use_mm_prefix = True


def _leave_room(step_bytes: int) -> None:
    """vLLM sizes the cache by what is free after its warm-up, whose steps have only short contexts."""
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_blocks

    def measure(kv_cache: Any, vllm_config: Any, device: torch.device, **budget: int) -> int:
        _stand_in = torch.empty(step_bytes, dtype=torch.uint8, device=device)
        return measure_kv_cache_blocks(kv_cache, vllm_config, device, **budget)

    gpu_worker.measure_kv_cache_blocks = measure


def _make_scales_positive(layers: Iterable[Any]) -> None:
    """Dummy weights have either sign, and under compressed-tensors so have the scales of an FP8 cache."""
    for layer in layers:
        for name in ("_k_scale", "_v_scale"):
            if hasattr(layer, name):
                getattr(layer, name).data.abs_()


def _keep_long_images(keep: bool) -> None:
    """Model Runner V2 makes an image causal if it is longer than the window, even where the layers limit it to that."""
    from vllm.v1.worker.gpu.attn_utils import compute_mm_prefix_ranges
    from vllm.v1.worker.gpu.model_states import default

    def ranges(req_ids: list[str], mm_features: Any, sliding_window: int | None) -> Any:
        return compute_mm_prefix_ranges(req_ids, mm_features, None if keep else sliding_window)

    default.compute_mm_prefix_ranges = ranges


def _configure_cpu(config: Any, stock_configure: Any) -> None:
    model, scheduler, cache = config.model_config, config.scheduler_config, config.cache_config
    if _is_among(model, _CUDA_MODELS):
        raise ValueError(f"pagefold serves {model.architecture} only on CUDA: {REMEDY}")
    chunking = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
    prefix_caching, block_size = cache.enable_prefix_caching, cache.block_size
    stock_configure(config)

    if model.is_mm_prefix_lm and scheduler.is_multimodal_model:
        scheduler.disable_chunked_mm_input = True  # an image's tokens see one another, so they need one step
    if not model.use_mla:
        return
    if _is_sparse(model):
        config.compilation_config.mode = CompilationMode.NONE  # as vLLM runs these on CUDA
    # Without AMX, vLLM has just bent these to its own MLA kernel.
    scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunking
    cache.enable_prefix_caching = prefix_caching
    if cache.user_specified_block_size:
        cache.block_size = block_size
    _logger.info_once("pagefold keeps chunked prefill, prefix caching and the block size as they were set for MLA.")
    # vLLM's rotary operator for the CPU takes heads to be adjacent, and so rotates the wrong parts of MLA's queries.
    operators = config.compilation_config.custom_ops
    if "+rotary_embedding" in operators:
        raise ValueError("custom_ops has +rotary_embedding, which is wrong for MLA on the CPU: leave it out")
    if "-rotary_embedding" not in operators:
        operators.append("-rotary_embedding")
