"""Kernels for `sliced_attention`: `kernel(q, k, v, causal, scale) -> (out, lse)`.

`q` is `[queries, heads, dim]`, `k` is `[keys, kv_heads, dim]` and `v` is `[keys, kv_heads, v_dim]`, each a view of the
caller's tensor. A causal mask aligns to the end. The results are new tensors: `out [queries, heads, v_dim]` and the
natural-log `lse [queries, heads]`, which is infinite for a row that sees nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from pagefold._core import validate
from pagefold._core.parts import Part, merge_into
from pagefold._core.validate import FLOAT_DTYPES
from pagefold._sliced.tile import Kernel, NativeKernel, check_tile
from pagefold._torch import tracing
from pagefold._torch.private import sdpa_choice

__all__ = ["from_max_and_reciprocal", "native", "sdpa"]

_FUSED_WIDTH_UNIT = 8


@tracing.outside_graphs
def native(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """pagefold's own kernels."""
    check_tile(q, k, v)
    return NativeKernel()(q, k, v, causal, scale)


@tracing.outside_graphs
def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The fused kernel that torch's `scaled_dot_product_attention` would choose, with no mask tensor.

    Where torch has none that gives an LSE, which is on any device but the CPU and CUDA, it forms the tile's scores.
    """
    check_tile(q, k, v)
    validate.flag("causal", causal)
    scale, cached = validate.real("scale", scale), len(k) - len(q)
    if scale <= 0:  # torch's kernels scale after masking, which would turn -inf into NaN or +inf
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    if not len(q) or not len(k):
        return _nothing_seen(q, v)
    if not causal or not cached:
        return _aligned_sdpa(q, k, v, causal, scale)
    # torch's causal mask aligns to the start, so it gets the square alone.
    if cached < 0:
        outs, lses = zip(_nothing_seen(q[:-cached], v), _aligned_sdpa(q[-cached:], k, v, True, scale), strict=True)
        return torch.cat(outs), torch.cat(lses)
    before = _aligned_sdpa(q, k[:cached], v[:cached], False, scale)
    square = _aligned_sdpa(q, k[cached:], v[cached:], True, scale)
    return merge_into(q.new_empty(square[0].shape), [before, square])


def from_max_and_reciprocal(
    kernel: Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor, Tensor]],
) -> Kernel:
    """Adapts a kernel that returns `(out, row_max, reciprocal_sum)`, as Gaudi's does.

    Both are `[queries, heads]`: a row's largest scaled score, and 1 over its sum of `exp(score - row_max)`. A row saw
    nothing if its maximum is -inf, or its reciprocal 0 or infinite.
    """
    if not callable(kernel):
        raise TypeError(f"kernel={kernel!r}: pass a function that returns (out, row_max, reciprocal_sum)")

    def with_lse(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Part:
        out, row_max, reciprocal = kernel(q, k, v, causal, scale)
        for name, value in (("kernel's row_max", row_max), ("kernel's reciprocal_sum", reciprocal)):
            validate.tensor(name, value, (*FLOAT_DTYPES, torch.float64))
            validate.shape(name, value, q.shape[:2], "which is [queries, heads]")
        lse = row_max.float() - reciprocal.float().log()
        return out, lse.masked_fill((row_max == -torch.inf) | (reciprocal == 0), -torch.inf)

    return with_lse


def _nothing_seen(q: Tensor, v: Tensor) -> Part:
    return q.new_zeros((*q.shape[:2], v.shape[2])), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)


def _aligned_sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Part:
    """For a tile with queries and keys, which is square if causal."""
    q, k, v = (side.transpose(0, 1)[None] for side in (q, k, v))  # [1, heads, tokens, dim]
    fused = _fused(q, k, v, causal, scale) if q.device.type in ("cpu", "cuda") else None
    out, lse = fused or _unfused(q, k, v, causal, scale)
    return out[0, ..., : v.shape[3]].transpose(0, 1), lse[0].flatten(1)[:, : q.shape[2]].T  # an LSE may be padded


def _fused(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Part | None:
    """torch's public function drops the LSE, so this calls the operators behind it."""
    width = -(-max(q.shape[3], v.shape[3]) // _FUSED_WIDTH_UNIT) * _FUSED_WIDTH_UNIT
    q, k, v = (
        validate.with_unit_stride(x if x.shape[3] == width else pad(x, (0, width - x.shape[3]))) for x in (q, k, v)
    )
    group, aten = q.shape[1] // k.shape[1], torch.ops.aten
    match SDPBackend(sdpa_choice(q, k, v, is_causal=causal, scale=scale, enable_gqa=group > 1)):
        case SDPBackend.FLASH_ATTENTION if q.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
        case SDPBackend.FLASH_ATTENTION:
            return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
        case SDPBackend.CUDNN_ATTENTION:
            return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]
        case SDPBackend.EFFICIENT_ATTENTION if group == 1:
            return aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]
    if group == 1:
        return None
    return _fused(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), causal, scale)


def _unfused(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Part:
    k, v = (side.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for side in (k, v))
    scores = (q.float() @ k.mT).float().mul_(scale)  # autocast may narrow a product
    if causal:
        scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)
