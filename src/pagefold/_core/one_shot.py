"""`plan` without its checks or its values, for an adapter that has made the checks itself and plans at every call."""

from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import PlanCall
from pagefold._contract.geometry import Pool
from pagefold._contract.schedule import Capacity, Hints, Schedule, Step
from pagefold._core.mask import Mask
from pagefold._core.plan import known_rule


def step_of(
    offsets: Tensor,
    seq_lens: Tensor,
    table: Tensor | None,
    mask: Mask,
    first_key: Tensor | None = None,
    causal: Tensor | None = None,
) -> Step:
    rule = known_rule(mask, causal is not None, False)
    return Step(offsets, seq_lens, table, None, first_key, None, None, causal, None, rule)


def schedule_of(q: Tensor, pool: Pool, step: Step, hints: Hints) -> Schedule:
    table, geometry = step.page_table, pool.geometry(q)
    capacity = Capacity(q.shape[0], step.seq_lens.shape[0], 0 if table is None else table.shape[1])
    schedule, _ = dispatch.prepare(geometry, capacity, hints, q.device)
    dispatch.fill(PlanCall(schedule, geometry, step))
    return schedule


def as_one_page(ragged: Pool) -> Pool:
    return Pool._make(each[None] if isinstance(each, Tensor) and each.ndim == 3 else each for each in ragged)
