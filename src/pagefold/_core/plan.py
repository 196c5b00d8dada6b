"""The work of one step, prepared once for all layers of a kind."""

import copy
import functools
import operator
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NoReturn, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pagefold._backends import dispatch
from pagefold._contract.calls import PlanCall, quick
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH
from pagefold._contract.schedule import Capacity, Hints, Rule, Schedule, Step
from pagefold._core import compiled_plan, validate
from pagefold._core.batch import Batch, review, signature_of, word_offsets
from pagefold._core.cache import Cache
from pagefold._core.mask import CAUSAL, Mask
from pagefold._core.memo import UNREADABLE, checked_calls, token
from pagefold._torch import tracing


class Snapshot:
    """What every kind of plan is: a copy shares nothing that changes, and none can leave its process."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan is laid out for this device and release, so it cannot be pickled: pickle its Batch")


@dataclass(eq=False, repr=False)
class Plan(Snapshot):
    """What `plan` returns and `attention` takes: a snapshot of the step, for any number of threads and streams."""

    _geometry: Geometry
    _capacity: Capacity
    _device: torch.device
    _schedule: Schedule
    _declined: dict[str, str]
    _sharded: bool  # may hold a shard, whose keys the kernels know by their place in the table and not by position
    _cached_drafts: bool  # may hold earlier levels of trees, whose keys have no rows to give their positions
    _fp8_arithmetic: bool
    _shard: tuple[int, int] = (0, 1)  # of the last fill
    _requests: int = 0  # likewise

    @functools.cached_property
    def _signature(self) -> Hashable:
        """Stands for all that an eager `attention` checks or binds, and no refill changes."""
        kernel = self._schedule.backend, self._schedule.variant, self._schedule.invariant
        return token(self._geometry, self._capacity, self._device, self._sharded, self._cached_drafts, *kernel)

    def explain(self) -> str:
        """Which kernel runs, on the first line; how it reads shared prefixes; and why each other back end declined."""
        used = dispatch.describe(self._schedule, self._geometry)
        unused = [(name, reason) for name, reason in self._declined.items() if not used[0].startswith(name)]
        return "\n".join([*used, *(f"{name} declined: {reason}" for name, reason in unused)])

    def __copy__(self) -> Self:
        """With tensors of its own, since a refill of either must leave the other as it is."""
        return replace(self, _schedule=dispatch.copy_of(self._schedule))

    def __repr__(self) -> str:
        return f"Plan(backend={self._schedule.backend!r}, device={self._device}, {self._geometry}, {self._capacity})"


def plan(
    q: Tensor,
    cache: Cache,
    batch: Batch,
    mask: Mask = CAUSAL,
    *,
    max_query_len: int | None = None,
    max_seq_len: int | None = None,
    invariant: bool = False,
    fp8_arithmetic: bool = False,
    reuse: Plan | None = None,
) -> Plan:
    """Prepares a step on the batch's device, without synchronising, for every layer of this geometry and mask.

    Args:
        q: `[tokens, heads, dim]`. Only its shape and dtype are read, so a meta tensor will do.
        cache: Likewise.
        batch: The requests. The plan copies all that it needs, page numbers too, so its tensors may then change.
        mask: The layers' visibility rule.
        max_query_len: An upper bound on a request's new tokens. Hints choose the kernel and its grid: a missing or
            wrong one may cost time, never the right result.
        max_seq_len: An upper bound on `seq_lens`.
        invariant: Makes a token's bits independent of the other requests, of where pages lie, of the thread count,
            and of how its prompt was cut into steps.
        fp8_arithmetic: Lets a kernel round `q` to FP8 where it meets an FP8 cache. That makes prefill on Hopper
            quicker, and its error about ten times as large.
        reuse: A plan to refill in place and return. On a GPU it keeps its kernel, grid and addresses, so a captured
            graph stays valid. The first call fixed how many tokens, requests and table columns it holds.
    """
    if compiling := is_compiling():
        geometry, needed, device = _check(q, cache, batch, mask)
    else:
        signature = _signature(q, cache, batch, mask)
        if (known := checked_calls.get(signature)) is None:
            checked_calls.remember(signature, known := _check(q, cache, batch, mask))
        tracing.refuse_tracers("plan", {} if signature else vars(batch))
        geometry, needed, device = known
    if type(invariant) is not bool:
        validate.flag("invariant", invariant)
    if type(fp8_arithmetic) is not bool:
        validate.flag("fp8_arithmetic", fp8_arithmetic)
    hints = _hint("max_query_len", max_query_len), _hint("max_seq_len", max_seq_len), invariant, fp8_arithmetic

    sharded, cached_drafts = batch.shard is not None and batch.shard[1] > 1, batch.tree_offsets is not None
    if reuse is None:
        if compiling:
            schedule, declined = compiled_plan.prepare(geometry, needed, Hints(*hints), device)
        else:
            schedule, declined = dispatch.prepare(geometry, needed, quick(Hints, (*hints, False)), device)
        result = Plan(geometry, needed, device, schedule, declined, sharded, cached_drafts, fp8_arithmetic)
    else:
        _check_reuse(reuse, geometry, needed, device)
        if sharded and not reuse._sharded:
            raise ValueError(f"shard={batch.shard} but reuse was made for whole requests: plan without reuse")
        if cached_drafts and not reuse._cached_drafts:
            raise ValueError("tree_offsets is given but reuse was made without: give the first plan's Batch one too")
        if invariant != reuse._schedule.invariant:
            raise ValueError(f"invariant={invariant} but reuse was made with {not invariant}: pass the same value")
        if reuse._fp8_arithmetic and not fp8_arithmetic:
            raise ValueError("fp8_arithmetic=False but reuse was made with True: pass True, or plan without reuse")
        result, schedule = reuse, reuse._schedule
        if schedule.rows.is_cpu:  # where no graph holds its addresses, but another thread's kernel may be reading it
            schedule = schedule.mapped(torch.empty_like)
    if compiling:
        compiled_plan.fill(PlanCall(schedule, geometry, step_of(batch, mask, compiling=True)))
    else:
        dispatch.fill(quick(PlanCall, (schedule, geometry, step_of(batch, mask))))
    result._schedule, result._shard, result._requests = schedule, batch.shard or (0, 1), needed.requests
    return result


def _signature(q: Tensor, cache: Cache, batch: Batch, mask: Mask) -> Hashable:
    """All that `_check` reads. It admits the batch's tensors."""
    if type(q) is not Tensor or type(cache) is not Cache or type(batch) is not Batch or type(mask) is not Mask:
        return None
    layouts, pool = signature_of(batch), cache._pool
    try:
        return layouts and (
            "plan",
            layouts,
            q.shape,
            q.dtype,
            q.layout,
            pool.k.shape,
            pool.v.shape,
            pool.latent,
            pool.format,
        )
    except UNREADABLE:
        return None


def _check(q: Tensor, cache: Cache, batch: Batch, mask: Mask) -> tuple[Geometry, Capacity, torch.device]:
    geometry, tokens = geometry_of(q, cache), q.shape[0]
    check_batch(batch, cache, mask)
    if tokens > MAX_LENGTH:
        raise ValueError(f"q has {tokens} rows: plan at most {MAX_LENGTH} at a time")
    seq_lens, table = batch.seq_lens, batch.page_table
    return geometry, Capacity(tokens, seq_lens.shape[0], 0 if table is None else table.shape[1]), seq_lens.device


def step_of(batch: Batch, mask: Mask, compiling: bool = False) -> Step:
    causal, sink_tokens = batch.causal, batch.sink_tokens
    fields = (
        batch.query_offsets,
        batch.seq_lens,
        batch.page_table,
        batch.spans,
        batch.first_key,
        batch.tree,
        word_offsets(batch),
        causal,
        sink_tokens,
        (_rule if compiling else known_rule)(mask, causal is not None, sink_tokens is not None),
        batch.shard or (0, 1),
        None,
        None,
    )
    return Step(*fields) if compiling else quick(Step, fields)


def geometry_of(q: Tensor, cache: Cache, columns_apart: int = 0) -> Geometry:
    """Checks that `q` suits `cache`, with as many more columns."""
    validate.instance("cache", cache, Cache)
    validate.layout("q", q, validate.dtypes_beside(cache._pool.format), ("tokens", "heads", "dim"))
    geometry = cache._pool.geometry(q)
    (_, heads, dim), kv_heads, key_dim = q.shape, geometry.kv_heads, geometry.key_dim
    if dim + columns_apart != key_dim:
        raise ValueError(f"q has head size {dim} but the cache's keys have {key_dim}: make them equal")
    if heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads: pass a positive multiple of the cache's {kv_heads} KV heads")
    return geometry


def check_batch(batch: Batch, cache: Cache, mask: Mask) -> None:
    review(batch)
    validate.instance("mask", mask, Mask)
    if batch.page_table is None and cache._k.ndim == 4:
        raise ValueError(f"page_table is None but the cache is paged, {list(cache._k.shape)}: give the Batch a table")
    if batch.page_table is not None and cache._k.ndim == 3:
        raise ValueError(
            f"page_table is given but the cache is ragged, {list(cache._k.shape)}: "
            "leave the table out, or view the cache as [pages, page_size, kv_heads, dim]"
        )


def check_geometry(name: str, planned: Plan, geometry: Geometry) -> None:
    validate.instance(name, planned, Plan)
    if geometry != planned._geometry:
        fields = zip(Geometry._fields, planned._geometry, geometry, strict=True)
        changes = "; ".join(f"{part}={old}, not {new}" for part, old, new in fields if old != new)
        raise ValueError(f"{name} was made for a q and cache of another geometry ({changes}): make a plan for these")


def _check_reuse(reuse: Plan, geometry: Geometry, needed: Capacity, device: torch.device) -> None:
    check_geometry("reuse", reuse, geometry)
    if device != reuse._device:
        raise ValueError(f"reuse is on {reuse._device} but the batch is on {device}: keep a plan for each device")
    if all(map(operator.le, needed, reuse._capacity)):
        return
    for name, held, wanted in zip(Capacity._fields, reuse._capacity, needed, strict=True):
        if wanted > held:
            raise ValueError(
                f"reuse has a capacity of {name}={held}, but this step needs {wanted}: "
                "make the first plan with the largest shapes, or plan without reuse"
            )


def _hint(name: str, value: int | None) -> int | None:
    return value if value is None or (type(value) is int and value >= 0) else validate.integer(name, value, 0)


def _rule(mask: Mask, causal_by_request: bool, sinks_by_request: bool) -> Rule:
    def bounded(limit: int | None) -> int:
        return MAX_LENGTH if limit is None else min(limit, MAX_LENGTH)

    return Rule(
        back=bounded(None if mask.window is None else mask.window - 1),
        ahead=0 if mask.causal and not causal_by_request else bounded(mask.lookahead),
        chunk=0 if mask.chunk is None else bounded(mask.chunk),
        sink_tokens=bounded(None if sinks_by_request else mask.sink_tokens),
        span_back=bounded(mask.span_reach[0]),
        span_ahead=bounded(mask.span_reach[1]),
    )


known_rule = functools.lru_cache(256)(_rule)
