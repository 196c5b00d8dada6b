"""FlashAttention's forward calls, on any device. See docs/guides/flash-attn.md."""

from pagefold.compat.flash_attn._calls import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
