"""torch's `scaled_dot_product_attention` on contiguous copies of the visible keys: one call for each group of requests.

The path `rows` presents the query heads of a KV head as further query rows, so that keys are read once and not once a
head. The path `gqa` leaves that to `enable_gqa`, which suits cuDNN and is several times slower on a CPU.
"""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from pagefold._tools.bench import machine
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Layer, Placed, Problem
from pagefold._tools.bench.workload import Workload

_WIDEST_CUDNN_HEAD = 256  # wider ones, such as latents, go to the memory-efficient kernel
_WINDOWED_BLOCK = 512  # a windowed prefill is cut into calls of this many tokens, each over just the keys they see


class _Piece(NamedTuple):
    """One call."""

    group: int
    tokens: slice  # of each request's new tokens
    keys: slice  # of the group's copy
    causal: bool
    heads: int  # the KV heads, if a group's query heads have become rows
    bias: Tensor | None


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    return "takes no FP8 cache" if workload.kv_dtype else None


def _gpu_declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if workload.heads.key_dim > _WIDEST_CUDNN_HEAD:
        return "has no GQA for heads this wide" if path == "gqa" else _declines(path, workload, dtype)
    return "cuDNN takes no fp32" if dtype == torch.float32 else _declines(path, workload, dtype)


def _backend(problem: Problem) -> SDPBackend:
    if problem.device.type == "cpu":
        return SDPBackend.FLASH_ATTENTION
    wide = problem.workload.heads.key_dim > _WIDEST_CUDNN_HEAD
    return SDPBackend.EFFICIENT_ATTENTION if wide else SDPBackend.CUDNN_ATTENTION


def _widened(problem: Problem, tensor: Tensor) -> Tensor:
    """Contiguous. On a CPU also padded, since its fused kernel needs keys and values of one width."""
    heads = problem.workload.heads
    if problem.device.type == "cpu" and heads.key_dim != heads.value_dim:
        tensor = pad(tensor, (0, max(heads.key_dim, heads.value_dim) - tensor.shape[-1]))
    return tensor.contiguous()


def visible_copies(problem: Problem) -> list[list[list[Tensor]]]:
    """For each layer and group, K and V as `[requests, kv_heads, visible keys, dim]`."""
    slots = [problem.slots(placed, problem.workload.first_seen(placed.group)) for placed in problem.placed_groups()]

    def copy(layer: Layer, own: Tensor) -> list[Tensor]:
        k, v = (_widened(problem, side.transpose(1, 2)) for side in problem.gather(layer, own))
        return [k, k[..., : v.shape[-1]] if problem.workload.latent else v]  # a latent's memory serves as both

    return [[copy(layer, own) for own in slots] for layer in problem.layers]


def _pieces(problem: Problem, index: int, placed: Placed, as_rows: bool) -> list[_Piece]:
    workload, group = problem.workload, placed.group
    all_lo, all_hi = (bound - workload.first_seen(group) for bound in workload.bounds(group))
    block = _WINDOWED_BLOCK if workload.window else group.query_len
    pieces = []
    for start in range(0, group.query_len, block):
        tokens = slice(start, start + block)
        keys = slice(int(all_lo[tokens].min()), int(all_hi[tokens].max()))
        lo, hi = all_lo[tokens] - keys.start, all_hi[tokens] - keys.start
        causal = len(lo) > 1 and not lo.any() and torch.equal(hi, torch.arange(len(hi)) + 1)
        heads = workload.heads.kv if as_rows and not causal else workload.heads.query
        bias = None
        if len(lo) > 1 and not causal:
            lo, hi = (bound.repeat(workload.heads.query // heads).to(problem.device)[:, None] for bound in (lo, hi))
            key = torch.arange(keys.stop - keys.start, device=problem.device)
            machine.require_memory(8 * len(lo) * len(key), problem.device)
            bias = torch.zeros((1, 1, len(lo), len(key)), dtype=problem.dtype, device=problem.device)
            bias.masked_fill_((key < lo) | (key >= hi), -math.inf)
        pieces.append(_Piece(index, tokens, keys, causal, heads, bias))
    return pieces


def _prepare(path: str, problem: Problem) -> Call:
    heads, groups, copies = problem.workload.heads, list(problem.placed_groups()), problem.once(visible_copies)
    pieces = [piece for index, placed in enumerate(groups) for piece in _pieces(problem, index, placed, path == "rows")]
    backend = _backend(problem)

    def part(packed: Tensor, piece: _Piece) -> Tensor:
        """A piece's rows of q or out, as a view `[requests, heads, tokens, dim]`."""
        group, _, tokens = groups[piece.group]
        return packed[tokens].unflatten(0, (group.requests, group.query_len))[:, piece.tokens].transpose(1, 2)

    def arguments(layer: int, piece: _Piece) -> tuple[Tensor, Tensor, Tensor]:
        q, (k, v) = _widened(problem, part(problem.layers[layer].q, piece)), copies[layer][piece.group]
        return q.view(len(q), piece.heads, -1, q.shape[-1]), k[:, :, piece.keys], v[:, :, piece.keys]

    inputs = [[arguments(layer, piece) for piece in pieces] for layer in range(len(problem.layers))]

    def run(layer: int) -> list[Tensor]:
        # Choosing a back end takes as long as a tiny call. A CPU's default is the one that would be chosen.
        with contextlib.nullcontext() if problem.workload.warm else sdpa_kernel(backend):
            return [
                scaled_dot_product_attention(
                    q,
                    k,
                    v,
                    piece.bias,
                    is_causal=piece.causal,
                    scale=heads.scale,
                    enable_gqa=piece.heads > heads.kv,
                )
                for piece, (q, k, v) in zip(pieces, inputs[layer], strict=True)
            ]

    def answer(results: list[Tensor]) -> Tensor:
        out = problem.new_out()
        for piece, result in zip(pieces, results, strict=True):
            place = part(out, piece)
            place.copy_(result[..., : heads.value_dim].reshape(place.shape))
        return out

    return Call(run, answer)


CPU_PEER = Peer("sdpa", "cpu", False, "torch", ("torch",), ("rows",), _declines, _prepare)
GPU_PEER = Peer("sdpa", "cuda", False, "torch", ("torch",), ("gqa", "rows"), _gpu_declines, _prepare)
