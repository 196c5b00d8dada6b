"""`plan` without its checks or its values, for an adapter that has made the checks itself and plans at every call."""

from collections.abc import Callable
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
    """For a `q` and a pool of these layouts, and steps of this one's layouts and rule. It keeps no tensor."""

    def __init__(self, q: Tensor, pool: Pool, step: Step, hints: Hints) -> None:
        """Each step has bounds of its own, in place of the first two `hints`."""
        width = 0 if step.page_table is None else step.page_table.shape[1]
        self._work = pool.geometry(q), Capacity(q.shape[0], step.seq_lens.shape[0], width)
        self._device, self._options = q.device, hints[2:]
        self._chosen: tuple[Hints | None, Any] = None, None  # the last hints, and their kernels
        self._refills: Any = None
        self._asked = False  # for those

    def plan(self, step: Step, max_query_len: int | None, max_seq_len: int | None) -> Schedule:
        schedule = self._allocate(max_query_len, max_seq_len)
        dispatch.fill(quick(PlanCall, (schedule, self._work[0], step)))
        return schedule

    def lend(
        self, step: Step, max_query_len: int | None, max_seq_len: int | None, read: Callable[[Schedule], object]
    ) -> None:
        """Quicker than `plan`, for a schedule that is read at once and on this stream."""
        if not self._asked:
            like = self._allocate(max_query_len, max_seq_len)
            self._refills, self._asked = dispatch.refills_for(like, self._work[0], step), True
        if self._refills is None or dispatch.checks_values(self._device) or not self._refills.lend(step, read):
            read(self.plan(step, max_query_len, max_seq_len))

    def _allocate(self, *longest: int | None) -> Schedule:
        hints, (known, kernels) = quick(Hints, (*longest, *self._options)), self._chosen
        if hints != known:
            kernels = choice.choose_kernels(*self._work, hints, self._device)
            self._chosen = hints, kernels
        return dispatch.allocate(kernels, *self._work, hints, self._device)
