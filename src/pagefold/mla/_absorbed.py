"""The absorbed form: queries move into the latent space, and results move out of it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold import _ops
from pagefold._attention import attention as attend_pages
from pagefold._cache import Cache
from pagefold._placement import cut
from pagefold._plan import Plan as KernelPlan
from pagefold.mla._layer import Layer, Weights
from pagefold.mla._operands import check_out, in_whole_tiles, writing


def query_like(layer: Layer, tokens: int) -> Tensor:
    """What the kernel's plan is made for."""
    return torch.empty((tokens, layer.heads, layer.latent_dim), dtype=layer.q_dtype, device="meta")


def attend(q: Tensor, cache: Cache, weights: Weights, plan: KernelPlan, scale: float, out: Tensor) -> Tensor:
    """Writes `out`, and returns the LSE."""
    absorbed, compiling = q.new_empty((*q.shape[:2], cache._k.shape[-1])), is_dynamo_compiling()
    (torch.ops.pagefold.mla_absorb if compiling else _absorb)(q, weights, absorbed)
    latent_out, lse = attend_pages(absorbed, cache, plan, scale=scale, return_lse=True)
    if compiling:
        torch.ops.pagefold.mla_project(latent_out, q, weights, *_ops.cache_arguments(cache), out, (), None)
    else:
        with writing(out):
            _project(latent_out, weights[1].mT, out)
    return lse


def _project(rows: Tensor, matrices: Tensor, out: Tensor) -> None:
    """`[tokens, heads, a]` by `[heads, a, b]`."""
    rows, out = rows.transpose(0, 1), out.transpose(0, 1)
    if rows.is_cpu:  # where a strided result would be computed head by head, each in a parallel region of its own
        out.copy_(torch.bmm(*in_whole_tiles(rows, matrices), out=out.new_empty(out.shape)))
    else:
        torch.bmm(rows, matrices, out=out)


# A graph touches the caller's tensors through these alone: its own operators have no gate, and take no strided `out=`.
@_ops.operator("mla_absorb", "Tensor q, Tensor[] weights, Tensor(a!) absorbed")
def _absorb(q: Tensor, weights: Weights, absorbed: Tensor) -> None:
    _, nope_dim, rank = weights[0].shape
    _project(q[..., :nope_dim], weights[0], absorbed[..., :rank])
    absorbed[..., rank:] = q[..., nope_dim:]


@_ops.operator("mla_project", f"Tensor latent_out, Tensor q, Tensor[] weights, {_ops.CACHE}, {_ops.RESULTS}")
def _(latent_out: Tensor, q: Tensor, weights: Weights, *rest: Any) -> None:
    *cache_arguments, out_memory, out_view, _ = rest
    out = cut(out_memory, out_view)
    check_out(out, q, _ops.pool_of(*cache_arguments), weights)
    with writing(out):
        _project(latent_out, weights[1].mT, out)
