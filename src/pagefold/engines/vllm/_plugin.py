"""Makes vLLM choose pagefold for every attention layer, or stop.

Registering a backend is not enough. vLLM's CPU platform chooses among its own backends, asks none what it supports, and
bends the configuration to them, and some models name a backend themselves. So the platform's hooks are replaced.
"""

import os
from collections.abc import Iterable
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from pagefold.engines.vllm._mla_prefill import MLAPrefillBackend
from pagefold.engines.vllm._refusals import REMEDY

_BACKENDS = {
    "PAGEFOLD": f"{__package__}._dense.PagefoldBackend",
    "PAGEFOLD_MLA": f"{__package__}._mla.PagefoldMLABackend",
}

_logger = init_logger("vllm.pagefold")  # only names under "vllm" reach its handlers


def install() -> None:
    platform = type(current_platform)
    if platform.get_attn_backend_cls is _choose_backend:
        return
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise RuntimeError(f"pagefold serves vLLM on cpu and cuda, not on {current_platform.device_name!r}: {REMEDY}")
    stock_configure, stock_after_loading = platform.check_and_update_config, platform.update_block_size_for_backend

    def configure(vllm_config: Any) -> None:
        _refuse_other_prefill_backend(vllm_config.attention_config.mla_prefill_backend)
        if current_platform.is_cpu() and vllm_config.model_config is not None:
            _configure_cpu(vllm_config, stock_configure)
        else:
            stock_configure(vllm_config)

    def after_loading(vllm_config: Any) -> None:
        _refuse_other_backends(platform._find_non_ssm_backends(vllm_config))
        layers = vllm_config.compilation_config.static_forward_context.values()
        if vllm_config.load_config.load_format == "dummy":
            _make_scales_positive(layers)
        if vllm_config.model_config.is_mm_prefix_lm and vllm_config.use_v2_model_runner:
            _keep_long_images(any(getattr(layer, "mm_prefix_clamp_sliding_window", False) for layer in layers))
        stock_after_loading(vllm_config)

    platform.check_and_update_config = staticmethod(configure)
    platform.update_block_size_for_backend = staticmethod(after_loading)
    platform.get_attn_backend_cls = staticmethod(_choose_backend)
    platform.get_mla_prefill_backend_cls = staticmethod(_choose_prefill_backend)
    # vLLM passes its own variables on to Ray's workers, and keys its compiled graphs by them.
    envs.environment_variables["PAGEFOLD_VLLM"] = lambda: os.environ.get("PAGEFOLD_VLLM")
    for name in _BACKENDS:
        _registered(name)


def _registered(name: str) -> AttentionBackendEnum:
    """vLLM's name for a backend. It unpickles through here: a spawned process gets its settings before its plugins."""
    register_backend(AttentionBackendEnum.__members__.get(name, name), _BACKENDS[name])
    member = AttentionBackendEnum[name]
    member.__reduce_ex__ = lambda protocol: (_registered, (name,))
    return member


def _choose_backend(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
    name = "PAGEFOLD_MLA" if attn_selector_config.use_mla else "PAGEFOLD"
    if selected_backend is AttentionBackendEnum.TRITON_ATTN:  # which vLLM sets by itself for some models
        _logger.warning_once("PAGEFOLD_VLLM is set, so %s takes the place of TRITON_ATTN.", name)
    elif selected_backend is not None and selected_backend.name not in _BACKENDS:
        raise ValueError(f"attention_backend={selected_backend.name} contradicts PAGEFOLD_VLLM: leave one of them out")
    backend = AttentionBackendEnum[name].get_class()
    if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
        raise ValueError(
            f"pagefold cannot serve this model ({'; '.join(reasons)}) with {attn_selector_config}: "
            f"change the setting, or {REMEDY}"
        )
    _logger.info_once("Using the %s attention backend.", name)
    return _BACKENDS[name]


def _choose_prefill_backend(mla_selector_config: Any) -> type[MLAPrefillBackend]:
    if reasons := MLAPrefillBackend.validate_configuration(None, mla_selector_config):
        raise ValueError(f"pagefold cannot serve this model's MLA prefill ({'; '.join(reasons)}): {REMEDY}")
    return MLAPrefillBackend


def _refuse_other_prefill_backend(selected: Any) -> None:
    if selected is not None:
        raise ValueError(f"mla_prefill_backend={selected.name} contradicts PAGEFOLD_VLLM: leave one of them out")


def _refuse_other_backends(backends: list[Any]) -> None:
    if others := [backend.__name__ for backend in backends if backend.get_name() not in _BACKENDS]:
        raise ValueError(f"this model insists on {', '.join(others)}, which pagefold cannot replace: {REMEDY}")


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
    chunking = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
    prefix_caching, block_size = cache.enable_prefix_caching, cache.block_size
    stock_configure(config)

    if model.is_mm_prefix_lm and scheduler.is_multimodal_model:
        scheduler.disable_chunked_mm_input = True  # an image's tokens see one another, so they need one step
    if not model.use_mla:
        return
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
