"""FlashAttention's forward calls, on any device. See docs/guides/flash-attn.md.

These have version 2's positional arguments. Those of the other builds are in `v3`, `cute`, `vllm` and `sglang`.
"""

from pagefold.compat.flash_attn import cute, sglang, v3, vllm
from pagefold.compat.flash_attn._v2 import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from pagefold.compat.flash_attn.v3 import flash_attn_combine, get_scheduler_metadata

__all__ = [
    "cute",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "sglang",
    "v3",
    "vllm",
]
