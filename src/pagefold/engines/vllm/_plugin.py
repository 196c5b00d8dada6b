"""Makes vLLM choose pagefold for every attention layer, or stop.

Registering a backend is not enough. vLLM's CPU platform chooses among its own backends, asks none what it supports, and
bends the configuration to them, and some models name a backend themselves. So the platform's hooks are replaced.
"""

import os
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from pagefold.engines.vllm._mla_prefill import MLAPrefillBackend

_REMEDY = "unset PAGEFOLD_VLLM to run vLLM's own kernels"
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
        raise RuntimeError(f"pagefold serves vLLM on cpu and cuda, not on {current_platform.device_name!r}: {_REMEDY}")
    stock_configure, stock_after_loading = platform.check_and_update_config, platform.update_block_size_for_backend

    def configure(vllm_config: Any) -> None:
        _refuse_other_prefill_backend(vllm_config.attention_config.mla_prefill_backend)
        if current_platform.is_cpu() and vllm_config.model_config is not None:
            _configure_cpu(vllm_config, stock_configure)
        else:
            stock_configure(vllm_config)

    def after_loading(vllm_config: Any) -> None:
        _refuse_other_backends(platform._find_non_ssm_backends(vllm_config))
        stock_after_loading(vllm_config)

    platform.check_and_update_config = staticmethod(configure)
    platform.update_block_size_for_backend = staticmethod(after_loading)
    platform.get_attn_backend_cls = staticmethod(_choose_backend)
    platform.get_mla_prefill_backend_cls = staticmethod(_choose_prefill_backend)
    # vLLM passes its own variables on to Ray's workers, and keys its compiled graphs by them.
    envs.environment_variables["PAGEFOLD_VLLM"] = lambda: os.environ.get("PAGEFOLD_VLLM")
    for name, path in _BACKENDS.items():
        register_backend(AttentionBackendEnum.__members__.get(name, name), path)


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
            f"change the setting, or {_REMEDY}"
        )
    _logger.info_once("Using the %s attention backend.", name)
    return _BACKENDS[name]


def _choose_prefill_backend(mla_selector_config: Any) -> type[MLAPrefillBackend]:
    if reasons := MLAPrefillBackend.validate_configuration(None, mla_selector_config):
        raise ValueError(f"pagefold cannot serve this model's MLA prefill ({'; '.join(reasons)}): {_REMEDY}")
    return MLAPrefillBackend


def _refuse_other_prefill_backend(selected: Any) -> None:
    if selected is not None:
        raise ValueError(f"mla_prefill_backend={selected.name} contradicts PAGEFOLD_VLLM: leave one of them out")


def _refuse_other_backends(backends: list[Any]) -> None:
    if others := [backend.__name__ for backend in backends if backend.get_name() not in _BACKENDS]:
        raise ValueError(f"this model insists on {', '.join(others)}, which pagefold cannot replace: {_REMEDY}")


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
