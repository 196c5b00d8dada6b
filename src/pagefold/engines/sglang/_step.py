"""One forward pass, as the layers meet it."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

import pagefold as pf
from pagefold.engines import _kinds as kinds
from pagefold.engines._kinds import Kind

_logger = logging.getLogger(__name__)
_reported: kinds.Reported = set()
report_handover = functools.partial(kinds.report_handover, _logger, _reported)


class Site(NamedTuple):
    """What the layers that share a plan have in common."""

    kind: Kind
    in_window_pool: bool


class Part(NamedTuple):
    """Some of a step's keys, as MLA expands them: a chunk of the cached ones, or the new ones."""

    chunk: int | None
    lens: Tensor
    offsets: Tensor | None = None  # of groups of requests that share these keys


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
    _plans: dict[tuple[Site, object], pf.Plan] = field(default_factory=dict)

    def plan(self, site: Site, tokens: int, cache: pf.Cache, part: Part | None = None) -> pf.Plan:
        if (plan := self._plans.get(key := (site, part and part[:1]))) is None:
            kind, groups = site.kind, part.offsets if part else None
            batch = pf.Batch(
                self.offsets if groups is None else groups,
                part.lens if part else self.lens,
                None if not kind.paged else self.window_table if site.in_window_pool else self.table,
                spans=self.spans if kind.sees_images else None,
                tree=None if self.tree is None else self.tree(),
            )
            mask = kind.mask(part is None or part.chunk is None)
            hints: Any = {
                "max_query_len": self.max_query_len if groups is None else tokens,
                "max_seq_len": self.max_seq_len,
            }
            plan = pf.plan(kind.queries(tokens), cache, batch, mask, invariant=self.invariant, **hints)
            self._plans[key] = kinds.report_plan(_logger, _reported, kind, plan, self.max_query_len)
        return plan
