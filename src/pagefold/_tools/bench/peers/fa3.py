"""FlashAttention 3's forward pass as the `fa3-fwd` wheel builds it, on contiguous copies of the visible keys."""

from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Workload

_PATHS = {
    "unsplit": {"num_splits": 1},
    "split": {"num_splits": 0},  # as many as its own heuristic wants
    "unpacked": {"num_splits": 1, "pack_gqa": False},
}


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if dtype != torch.bfloat16 or workload.kv_dtype:
        return "this build takes only a bf16 cache beside bf16 queries"
    if workload.heads.key_dim > 256:
        return "takes heads of up to 256"
    if workload.spans:
        return "has no image spans"
    if workload.window and workload.max_query_len > 1:  # for a decode, the copy is the window
        return "this build has no window"
    return None


def visible_keys(problem: Problem) -> tuple[list[int], list[tuple[Tensor, Tensor]]]:
    """Each request's number of visible keys, and each layer's K and V as `[keys, kv_heads, dim]`."""
    slots = [problem.slots(placed, problem.workload.first_seen(placed.group)) for placed in problem.placed_groups()]
    packed = torch.cat([own.flatten() for own in slots])
    lengths = [own.shape[1] for own in slots for _ in range(len(own))]
    return lengths, [problem.gather(layer, packed) for layer in problem.layers]


def _prepare(path: str, problem: Problem) -> Call:
    import fa3_fwd_interface

    return on_copies(fa3_fwd_interface, _PATHS[path], problem)


def on_copies(library: Any, settings: dict[str, Any], problem: Problem) -> Call:
    """By any `library` with FlashAttention 3's calls."""
    lengths, copies = problem.once(visible_keys)
    inputs = [(layer.q, k, v) for layer, (k, v) in zip(problem.layers, copies, strict=True)]
    options = settings | {"causal": True}
    if len(problem.workload.groups) == 1:  # equal lengths have a faster entry point
        dense = [[tensor.unflatten(0, (len(lengths), -1)) for tensor in tensors] for tensors in inputs]
        return Call(lambda layer: library.flash_attn_func(*dense[layer], **options), _packed)
    ragged = (problem.batch.query_offsets, problem.offsets(lengths), problem.workload.max_query_len, max(lengths))
    return Call(lambda layer: library.flash_attn_varlen_func(*inputs[layer], *ragged, **options))


def _packed(out: Tensor) -> Tensor:
    return out.flatten(0, 1)


PEER = Peer("fa3", "cuda", False, "fa3_fwd_interface", ("fa3-fwd",), tuple(_PATHS), _declines, _prepare)
