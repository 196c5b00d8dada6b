"""Which releases of vLLM are served, and what differs between them."""

import functools
import re
from pathlib import Path

from _pagefold_vllm import interface

OLDEST, NEWEST = (0, 32), (0, 36)

# Before this, Model Runner V2 drops the span of an image that is longer than the window.
KEEPS_LONG_IMAGES = "v1/attention/backends/utils.py gained compute_mm_prefix_ranges"
# Before this, a layer's `use_mm_prefix` only repeats the model's configuration.
LAYERS_CHOOSE_SPANS = "Attention.__init__ gained use_mm_prefix"
# From this on, DeepSeek-V3.2 writes its indexer's scales on SM100 as four exponent bytes, where pagefold reads a float.
PACKS_INDEXER_SCALES = "models/deepseek_v32/common/kernels.py gained mqa_logits_use_mx_scales"
# From this on, each token of DeepSeek-V4.1's caches of 528 and 288 bytes has its scales beside its codes.
INTERLEAVES_SCALES = "DeepseekV4SWACache.__init__ gained packed_block_stride_alignment"
# From this on, the cache is by default sized anew after the warm-up.
SIZES_AFTER_WARM_UP = "v1/worker/gpu_worker.py gained measure_kv_cache_blocks"
# From this on, connectors ask a layer's spec where its KV heads lie, and all dense layers have one class of spec.
SLICES_PAGES = "v1/kv_cache_interface.py gained AttentionSpec.slice_for_tp_transfer"

# Each change to what interface.toml lists, and the first release to have it. Only the named ones need a branch.
SINCE = {
    KEEPS_LONG_IMAGES: (0, 33),
    PACKS_INDEXER_SCALES: (0, 33),
    INTERLEAVES_SCALES: (0, 33),
    "models/deepseek_v41/common/ops/indexer_k_store.py gained mqa_logits_use_mx_scales": (0, 33),
    "MLAAttentionImpl.do_kv_cache_update gained skip_scale": (0, 33),
    "_fp8_quant_and_cache_write gained MX_SCALE": (0, 33),
    SIZES_AFTER_WARM_UP: (0, 34),
    "v1/worker/extensible_kv_cache.py gained measure_kv_cache_blocks": (0, 34),
    "sparse_attn_indexer gained logits_dtype": (0, 34),
    "sparse_attn_indexer gained dcp_direct_topk_max_rows": (0, 34),
    "SparseAttnIndexer.__init__ gained skip_topk_buffer_clear": (0, 34),
    "v1/attention/backend.py gained AttentionBackend.supports_head_size_v": (0, 34),
    "Attention.__init__ gained query_pre_quantized": (0, 34),
    "CommonAttentionMetadata lost replayssm_decode_base_cpu": (0, 34),
    "dcp_a2a_lse_reduce gained out": (0, 34),
    "AttentionBackend.validate_configuration gained use_hisparse": (0, 35),
    "SparseAttnIndexer.__init__ gained cache_layout": (0, 35),
    "CommonAttentionMetadata gained mamba_prefill_checkpoints": (0, 36),
    LAYERS_CHOOSE_SPANS: (0, 36),
    SLICES_PAGES: (0, 36),
}

# The plugin enters these files only for the models that choose or weigh their keys. Earlier releases differ in them
# or lack them, so `SINCE` leaves them out. A change to them in a later release stops only those models.
RECENT_MODELS_SINCE = (0, 36)
RECENT_FILES = (
    *(f"models/{name}/" for name in ("glm5next", "inkling", "minimax_m3", "qwen4_exp", "step5")),
    "config/kernel.py",
    "model_executor/warmup/kernel_warmup.py",
    "v1/attention/backends/mla/indexer.py",
)


def has(change: str) -> bool:
    """Whether the installed vLLM does."""
    from vllm import __version__

    return _numbers(__version__) >= SINCE[change]


def refuse_unserved(version: str, package: Path) -> None:
    """A release later than any known, be it a patch or a nightly build, is judged by its source in `package`."""
    changes = _changes(version, package, of_recent_models=False)
    if _numbers(version) < OLDEST or changes:
        served = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise RuntimeError(
            f"PAGEFOLD_VLLM is set but vLLM is {version}, and this pagefold serves {served}"
            f"{changes and f', since when its interface has changed ({changes})'}: "
            "install one of those, or unset the variable to run vLLM's own kernels"
        )


@functools.cache
def declines_recent_models(version: str, package: Path) -> str | None:
    """Why not under that release."""
    if _numbers(version) < RECENT_MODELS_SINCE:
        return f"it needs {'.'.join(map(str, RECENT_MODELS_SINCE))} or later, and CUDA"
    changes = _changes(version, package, of_recent_models=True)
    return f"the code of such models has changed ({changes})" if changes else None


def _changes(version: str, package: Path, of_recent_models: bool) -> str:
    if _numbers(version) <= (*NEWEST, 0):
        return ""
    files = interface.recorded().items()
    known = {file: names for file, names in files if file.startswith(RECENT_FILES) == of_recent_models}
    return "; ".join(interface.changes(known, interface.read(package, known)))


def _numbers(version: str) -> tuple[int, ...]:
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
