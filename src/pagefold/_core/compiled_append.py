"""`append` in a compiled graph: its operators, and how they write sides that share a storage."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from pagefold._contract.calls import AppendCall, RotaryCall
from pagefold._contract.formats import FORMATS
from pagefold._contract.geometry import Pool
from pagefold._contract.marks import Written
from pagefold._core.append_run import BoundAppend, BoundRotary, check_writable
from pagefold._core.memo import bound_once
from pagefold._torch import operator
from pagefold._torch.placement import byte_range, moved_into

_PARTS = ("k", "v", "k_scales", "v_scales")  # of a `PlacedPool`


def _run(call: AppendCall, layouts: Hashable) -> None:
    check_writable(call.pool)
    bound_once(layouts, BoundAppend, call).run(call)


class TracedRotary(NamedTuple):
    """A `RotaryCall` with the arguments' names of a plain one. Values that go apart have no table."""

    pool: Written[Pool]
    k: Tensor
    v: Tensor | None
    slots: Tensor
    cos_sin: Tensor | None
    positions: Tensor
    interleaved: bool
    last: bool
    rotated_q: Written[Tensor | None]


def _run_rotary(traced_call: TracedRotary, layouts: Hashable) -> None:
    pool, k, v, slots, cos_sin, positions, interleaved, last, q = traced_call
    if cos_sin is None:
        _run(AppendCall(pool, k, v, slots), layouts)
        return
    check_writable(pool)
    call = RotaryCall(AppendCall(pool, k, v, slots), cos_sin, positions, interleaved, last, q)
    bound_once(layouts, BoundRotary, call).run(call)


def _rotary_sides_apart(whole: operator.Arguments) -> list[operator.Arguments]:
    keys, *values = _sides_apart(whole)
    return [keys, *(each | {"cos_sin": None, "rotated_q": None, "rotated_q_view": ()} for each in values)]


def _sides_apart(whole: operator.Arguments) -> list[operator.Arguments]:
    """An operator that wrote two inputs of one storage would get a copy of the second. Each then goes as a latent."""
    format = FORMATS[whole["pool_format"]]
    if not format.is_uniform:
        whole = _in_fewest_memories(whole)
    sides = [[whole[f"pool_{side}_memory"], whole[f"pool_{side}_scales_memory"]] for side in "kv"]
    for side, (codes, scales) in zip("kv", sides, strict=True):
        _require_apart(side, codes, scales)
    if not any(operator.are_distinct_aliases(a, b) for a in sides[0] for b in sides[1]):
        return [whole]

    def alone(side: str, coding: str) -> operator.Arguments:
        parts = ("memory", "view", "scales_memory", "scales_view", "scale")
        own = {f"pool_k_{part}": whole[f"pool_{side}_{part}"] for part in parts}
        absent = {f"pool_v_{part}": value for part, value in zip(parts, (None, (1,), None, ()), strict=False)}
        return (
            whole
            | own
            | absent
            | {"pool_v_scale": own["pool_k_scale"], "pool_format": coding, "k": whole[side], "v": None}
        )

    return [alone("k", format.k.name), alone("v", format.v.name)]


def _in_fewest_memories(whole: operator.Arguments) -> operator.Arguments:
    whole = {**whole}
    for host, part in itertools.permutations(_PARTS, 2):
        outer, memory, view = whole[f"pool_{host}_memory"], f"pool_{part}_memory", f"pool_{part}_view"
        if operator.are_distinct_aliases(outer, whole[memory]):
            whole[memory], whole[view] = moved_into(outer, whole[memory], whole[view]) or (whole[memory], whole[view])
    return whole


def _require_apart(side: str, codes: Any, scales: Any) -> None:
    """One kernel writes both. torch would write each back whole, the later over the earlier."""
    if operator.are_distinct_aliases(codes, scales):
        (begin, end), (scales_begin, scales_end) = byte_range(codes), byte_range(scales)
        if begin < scales_end and scales_begin < end:
            raise ValueError(
                f"cache.{side} and its scales were cut from one pool in a way that torch.compile loses track of: make "
                f"the Cache outside the compiled function, or view the whole pool as {codes.dtype} before slicing it"
            )


append_operator = operator.define("append", _run, apart=_sides_apart)
rotary_operator = operator.define("append_rotated", _run_rotary, apart=_rotary_sides_apart)
