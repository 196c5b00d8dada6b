"""A context beyond one device: each rank of a process group attends to its own pages, and the results are merged.

Every rank of the group must make the same calls, with tensors of the same shapes and dtypes.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pagefold._core import validate
from pagefold._core.attention import attention as attend_pages
from pagefold._core.cache import Cache
from pagefold._core.parts import Part, merge_into
from pagefold._core.plan import Plan
from pagefold._core.validate import FLOAT_DTYPES
from pagefold._torch import tracing
from pagefold._torch.overlap import require_separate

__all__ = ["attention", "merge"]

_ALIGNMENT = 16  # of each part of a message, for the widest loads


@tracing.outside_graphs
def attention(
    q: Tensor,
    cache: Cache,
    plan: Plan,
    *,
    group: "dist.ProcessGroup | None" = None,
    split_heads: bool = False,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`pagefold.attention` over the pages of all ranks. The arguments that are not named here mean the same.

    Args:
        q: `[tokens, heads, dim]`, the same on every rank.
        cache: This rank's pages.
        plan: Of a `Batch` whose `shard` is this rank and the group's size.
        group: The default is torch's default group.
        split_heads: Each rank holds its own consecutive share of the query heads, as under tensor parallelism: `q`,
            `sink_logits` and the result are for those heads alone. The plan is for all of them.
    """
    rank, world = _place_in(group)
    validate.instance("cache", cache, Cache)
    validate.instance("plan", plan, Plan)
    if plan._shard != (rank, world):
        raise ValueError(
            f"plan holds shard={plan._shard} but this is rank {rank} of {world}: "
            f"plan a Batch with shard=({rank}, {world})"
        )
    validate.tensor("q", q, FLOAT_DTYPES, ("tokens", "heads", "dim"))
    validate.flag("return_lse", return_lse)
    sinks = _check_result(q, (*q.shape[:2], plan._geometry.value_dim), split_heads, sink_logits, out)
    if out is not None:
        require_separate("out", out, {"cache.k": cache.k, "cache.v": cache.v, **cache._pool.scales()})
    if split_heads:
        if q.shape[1] * world != plan._geometry.heads:
            raise ValueError(
                f"q has {q.shape[1]} heads on each of {world} ranks but the plan has {plan._geometry.heads}: "
                "with split_heads, plan for the heads of all ranks"
            )
        gathered = q.new_empty((world, *q.shape))
        _all_gather(gathered, q.contiguous(), group)
        q = gathered.transpose(0, 1).flatten(1, 2)
    part = attend_pages(q, cache, plan, scale=scale, softcap=softcap, return_lse=True)
    result = _merge_ranks(part, group, split_heads, sinks, out)
    return result if return_lse else result[0]


@tracing.outside_graphs
def merge(
    part: Tensor,
    lse: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    split_heads: bool = False,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`pagefold.merge` of one partial result from each rank, in rank order, so that all ranks get the same bits.

    Args:
        part: `[tokens, heads, v_dim]`, over this rank's keys and without sink logits.
        lse: float32 `[tokens, heads]`, and -inf or +inf where this rank saw no key.
        group: The default is torch's default group.
        split_heads: Each rank gets only its own consecutive share of the heads.
        sink_logits: For the heads of the result. They count once.
        out: Where to write the result. It may be `part`.
    """
    _, world = _place_in(group)
    validate.tensor("part", part, FLOAT_DTYPES, ("tokens", "heads", "v_dim"))
    validate.tensor("lse", lse, (torch.float32,))
    validate.shape("lse", lse, part.shape[:2], "to match part")
    validate.on_device("lse", lse, part.device, "part")
    validate.no_gradient(part=part, lse=lse)
    tokens, heads, v_dim = part.shape
    shape = tokens, heads // world if split_heads else heads, v_dim
    sinks = _check_result(part, shape, split_heads, sink_logits, out)
    if split_heads and heads % world:
        raise ValueError(f"part has {heads} heads: with split_heads, pass a multiple of the group's {world} ranks")
    return _merge_ranks((part, lse), group, split_heads, sinks, out)


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    if not dist.is_available() or not dist.is_initialized():
        raise ValueError(f"group={group} but torch.distributed is not initialised: call init_process_group first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group={group!r}: pass a ProcessGroup that holds this process, or None")
    return dist.get_rank(group), dist.get_world_size(group)


def _check_result(
    like: Tensor, shape: tuple[int, ...], split_heads: bool, sink_logits: Tensor | None, out: Tensor | None
) -> Tensor | None:
    """Before anything is sent. Returns the sink logits."""
    tracing.refuse_tracers("pagefold.distributed", {"the input": like})
    validate.flag("split_heads", split_heads)
    sinks = validate.per_head("sink_logits", sink_logits, shape[1], like.device)
    if out is not None:
        validate.output(out, shape, like, "the input")
        require_separate("out", out, {"sink_logits": sinks})
    validate.no_gradient(input=like, sink_logits=sink_logits, out=out)
    return sinks


def _merge_ranks(
    part: Part, group: "dist.ProcessGroup | None", split_heads: bool, sinks: Tensor | None, out: Tensor | None
) -> Part:
    """One collective carries both halves of a part."""
    world = dist.get_world_size(group)
    shares = world if split_heads else 1
    shape = len(part[0]), part[0].shape[1] // shares, part[0].shape[2]
    (sent, *sent_halves), (received, outs, lses) = (_messages(count, shape, part[0]) for count in (shares, world))
    for target, half in zip(sent_halves, part, strict=True):
        target.copy_(half.unflatten(1, (shares, shape[1])).transpose(0, 1))
    if split_heads:
        dist.all_to_all_single(received, sent, group=group)
    else:
        _all_gather(received, sent, group)
    return merge_into(outs.new_empty(shape) if out is None else out, list(zip(outs, lses, strict=True)), sinks)


def _messages(count: int, shape: tuple[int, int, int], like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes `[count, size]`, and views of them: outs `[count, tokens, heads, v_dim]` and their LSEs."""
    out_bytes, lse_bytes = math.prod(shape) * like.itemsize, math.prod(shape[:2]) * 4
    start, size = (max(-(-used // _ALIGNMENT), 1) * _ALIGNMENT for used in (out_bytes, lse_bytes))
    raw = like.new_empty((count, start + size), dtype=torch.uint8)
    outs = raw[:, :out_bytes].view(like.dtype).unflatten(1, shape)
    return raw, outs, raw[:, start : start + lse_bytes].view(torch.float32).unflatten(1, shape[:2])


def _all_gather(gathered: Tensor, own: Tensor, group: "dist.ProcessGroup | None") -> None:
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # the older name warns in torch 2.13
    gather(gathered.flatten(), own.flatten(), group=group)
