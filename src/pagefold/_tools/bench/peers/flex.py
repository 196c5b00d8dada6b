"""torch's FlexAttention, which skips the masked blocks of a prefill with a window or images, on SDPA's copies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench import machine
from pagefold._tools.bench.peers import sdpa
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Placed, Problem
from pagefold._tools.bench.workload import Workload


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if workload.max_query_len == 1 or not (workload.window or workload.spans):
        return "is run only on prefills with a window or images"
    if workload.kv_dtype or workload.latent:
        return "takes no FP8 or latent cache"
    return None


def _group_call(problem: Problem, index: int, placed: Placed) -> Callable[[int], Any]:
    """Gives `[requests, heads, tokens, dim]`."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    workload, group, copies = problem.workload, placed.group, problem.once(sdpa.visible_copies)
    first = workload.first_seen(group)
    lo, hi = ((bound - first).to(problem.device, torch.int32) for bound in workload.bounds(group))

    def seen(request: Tensor, head: Tensor, token: Tensor, key: Tensor) -> Tensor:
        return (lo[token] <= key) & (key < hi[token])

    machine.require_memory(16 * group.query_len * (group.seq_len - first), problem.device)  # the mask is first dense
    blocks = create_block_mask(seen, None, None, group.query_len, group.seq_len - first, problem.device)
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)  # or a failure would be timed, uncompiled
    queries = [q[placed.tokens].unflatten(0, (group.requests, -1)).transpose(1, 2) for q, _ in problem.layers]
    inputs = [(q, own[index][0], own[index][1]) for q, own in zip(queries, copies, strict=True)]
    return lambda layer: attend(*inputs[layer], block_mask=blocks, enable_gqa=True)


def _prepare(path: str, problem: Problem) -> Call:
    torch.compiler.reset()  # each shape is compiled anew, and torch allows one function only a few
    calls = [_group_call(problem, index, placed) for index, placed in enumerate(problem.placed_groups())]
    return Call(
        lambda layer: [call(layer) for call in calls],
        lambda outs: torch.cat([out.transpose(1, 2).flatten(0, 1) for out in outs]),
    )


PEER = Peer("flex", "cuda", False, "torch", ("torch",), ("blocks",), _declines, _prepare)
