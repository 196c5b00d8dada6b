"""FlashAttention's and FlashMLA's calls."""
