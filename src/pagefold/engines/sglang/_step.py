"""One forward pass, as the layers meet it."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

import pagefold as pf
from pagefold.engines import _kinds as kinds
from pagefold.engines._kinds import Kind

_logger = logging.getLogger(__name__)
_reported: kinds.Reported = set()
report_handover = functools.partial(kinds.report_handover, _logger, _reported)


@dataclass
class Step:
    """The tables are made at once, since the scheduler may go on to change their sources. Plans are made on demand."""

    offsets: Tensor
    lens: Tensor  # with the new tokens
    table: Tensor
    max_query_len: int
    max_seq_len: int
    invariant: bool
    window_table: Tensor | None = None  # these two are in the pool of the windowed layers, if they have one
    window_slots: Tensor | None = None
    spans: Tensor | None = None
    tree: Callable[[], Tensor] | None = None  # the drafter may still be writing it
    has_prefixes: bool = True
    _plans: dict[tuple[Kind, bool], pf.Plan] = field(default_factory=dict)

    def plan(self, kind: Kind, in_window_pool: bool, q: Tensor, cache: pf.Cache) -> pf.Plan:
        if (plan := self._plans.get((kind, in_window_pool))) is None:
            batch = pf.Batch(
                self.offsets,
                self.lens,
                None if not kind.paged else self.window_table if in_window_pool else self.table,
                spans=self.spans if kind.sees_images else None,
                tree=None if self.tree is None else self.tree(),
            )
            hints: Any = {"max_query_len": self.max_query_len, "max_seq_len": self.max_seq_len}
            plan = pf.plan(q, cache, batch, kind.mask(True), invariant=self.invariant, **hints)
            self._plans[kind, in_window_pool] = kinds.report_plan(_logger, _reported, kind, plan, self.max_query_len)
        return plan
