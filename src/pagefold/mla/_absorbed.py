"""The absorbed form: queries move into the latent space, and results move out of it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold._contract.geometry import Pool
from pagefold._contract.marks import Written
from pagefold._core.attention import attention as attend_pages
from pagefold._core.cache import Cache
from pagefold._core.plan import Plan as KernelPlan
from pagefold._torch import operator
from pagefold.mla._layer import Layer, Weights
from pagefold.mla._operands import check_out, in_whole_tiles, writing


class _Absorption(NamedTuple):
    q: Tensor
    weights: Weights
    absorbed: Written[Tensor]  # [heads, tokens, rank]


class _Projection(NamedTuple):
    latent_out: Tensor
    q: Tensor  # `out` must overlap neither this nor the pool
    pool: Pool
    weights: Weights
    out: Written[Tensor]


def query_like(layer: Layer, tokens: int) -> Tensor:
    """What the kernel's plan is made for."""
    return torch.empty((tokens, layer.heads, layer.latent_dim), dtype=layer.q_dtype, device="meta")


def attend(q: Tensor, cache: Cache, weights: Weights, plan: KernelPlan, scale: float, out: Tensor) -> Tensor:
    """Writes `out`, and returns the LSE."""
    (heads, nope_dim, rank), compiling = weights[0].shape, is_dynamo_compiling()
    absorbed = q.new_empty((heads, q.shape[0], rank))
    (_absorb_operator if compiling else _absorb)(_Absorption(q, weights, absorbed))
    parts = absorbed.transpose(0, 1), q[..., nope_dim:]
    latent_out, lse = attend_pages(parts, cache, plan, scale=scale, return_lse=True)
    if compiling:
        _project_operator(_Projection(latent_out, q, cache._pool_for(True), weights, out))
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


def _absorb(call: _Absorption) -> None:
    q, weights, absorbed = call
    torch.bmm(*in_whole_tiles(q[..., : weights[0].shape[1]].transpose(0, 1), weights[0]), out=absorbed)


def _project_apart(call: _Projection) -> None:
    check_out(call.out, call.q, call.pool, call.weights)
    with writing(call.out):
        _project(call.latent_out, call.weights[1].mT, call.out)


# A graph touches the caller's tensors through these alone: its own operators have no gate, and take no strided `out=`.
_absorb_operator = operator.define("mla_absorb", _absorb)
_project_operator = operator.define("mla_project", _project_apart)
