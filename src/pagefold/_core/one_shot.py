"""`plan` without its checks or its values, for an adapter that has made the checks itself and plans at every call."""

from typing import Any

from torch import Tensor

from pagefold._backends import choice, dispatch
from pagefold._contract.calls import PlanCall, quick
from pagefold._contract.geometry import Pool
from pagefold._contract.schedule import Capacity, Hints, Rule, Schedule, Step


def step_of(
    offsets: Tensor,
    seq_lens: Tensor,
    table: Tensor | None,
    rule: Rule,
    first_key: Tensor | None = None,
    causal: Tensor | None = None,
    key_offsets: Tensor | None = None,
    token_ranges: Tensor | None = None,
) -> Step:
    fields = (
        offsets,
        seq_lens,
        table,
        None,
        first_key,
        None,
        None,
        causal,
        None,
        rule,
        (0, 1),
        key_offsets,
        token_ranges,
    )
    return quick(Step, fields)


class Planner:
    """For a `q` and a pool of these layouts, and steps of this one's sizes. It keeps no tensor."""

    def __init__(self, q: Tensor, pool: Pool, step: Step) -> None:
        width = 0 if step.page_table is None else step.page_table.shape[1]
        self._work = pool.geometry(q), Capacity(q.shape[0], step.seq_lens.shape[0], width)
        self._device = q.device
        self._chosen: tuple[Hints | None, Any] = None, None  # the last hints, and their kernels

    def __call__(self, step: Step, hints: Hints) -> Schedule:
        (geometry, capacity), (known, kernels) = self._work, self._chosen
        if hints != known:
            kernels = choice.choose_kernels(geometry, capacity, hints, self._device)
            self._chosen = hints, kernels
        schedule = dispatch.allocate(kernels, geometry, capacity, hints, self._device)
        dispatch.fill(quick(PlanCall, (schedule, geometry, step)))
        return schedule
