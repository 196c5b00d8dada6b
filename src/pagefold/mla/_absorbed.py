"""The absorbed form: queries move into the latent space, and results move out of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold import _ops
from pagefold._attention import attention as attend_pages
from pagefold._cache import Cache
from pagefold._overlap import require_separate
from pagefold._placement import cut
from pagefold._plan import Plan as KernelPlan
from pagefold.mla._layer import Layer, Weights
from pagefold.mla._operands import in_whole_tiles


def query_like(layer: Layer, tokens: int) -> Tensor:
    """What the kernel's plan is made for."""
    return torch.empty((tokens, layer.heads, layer.latent_dim), dtype=layer.q_dtype, device="meta")


def attend(q: Tensor, cache: Cache, weights: Weights, plan: KernelPlan, scale: float, out: Tensor) -> Tensor:
    """Writes `out`, and returns the LSE."""
    key_up, value_up = weights
    (_, nope_dim, rank), latent_dim = key_up.shape, cache._k.shape[-1]
    absorbed = q.new_empty((*q.shape[:2], latent_dim))
    project = _trace_project if is_dynamo_compiling() else _project
    project(q[..., :nope_dim], key_up, absorbed[..., :rank])
    absorbed[..., rank:] = q[..., nope_dim:]
    latent_out, lse = attend_pages(absorbed, cache, plan, scale=scale, return_lse=True)
    project(latent_out, value_up.mT, out)
    return lse


def _project(rows: Tensor, matrices: Tensor, out: Tensor) -> None:
    """`[tokens, heads, a]` by `[heads, a, b]`."""
    rows, out = rows.transpose(0, 1), out.transpose(0, 1)
    if rows.is_cpu:  # where a strided result would be computed head by head, each in a parallel region of its own
        out.copy_(torch.bmm(*in_whole_tiles(rows, matrices), out=out.new_empty(out.shape)))
    else:
        torch.bmm(rows, matrices, out=out)


def _trace_project(rows: Tensor, matrices: Tensor, out: Tensor) -> None:
    """torch.compile takes no strided `out=`, and would not notice one that overlaps another input."""
    torch.ops.pagefold.mla_project(rows, matrices, out, (), None)


@_ops.operator("mla_project", f"Tensor rows, Tensor matrices, {_ops.RESULTS}")
def _(rows: Tensor, matrices: Tensor, out_memory: Tensor, out_view: Sequence[int], lse: None) -> None:
    out = cut(out_memory, out_view)
    require_separate("out", out, {"weights": matrices})
    _project(rows, matrices, out)
