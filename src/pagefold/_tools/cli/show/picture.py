"""What there is to draw, taken from a real plan."""

import itertools
import string
from typing import NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._contract.schedule import Row
from pagefold._tools.bench import caches
from pagefold._tools.bench.report import printable
from pagefold._tools.bench.workload import Group, Workload
from pagefold._tools.cli.show import work


class Panel(NamedTuple):
    """A group of equal requests, and what the tokens of one of them see."""

    letter: str
    group: Group
    lo: Tensor  # [query_len]: a token sees `lo <= key < hi`
    hi: Tensor
    page_size: int | None

    def pages(self) -> tuple[int, int, int]:
        """The first page that is read, the end of those, and all pages. A request's tokens see one run of keys."""
        size = self.page_size or 1
        return int(self.lo.min()) // size, -(-int(self.hi.max()) // size), -(-self.group.seq_len // size)

    def label(self) -> str:
        (requests, query_len, seq_len), (first, end, pages) = self.group, self.pages()
        return (
            f"{requests:,} request{'s' * (requests > 1)}, {query_len:,} new of {seq_len:,} keys: "
            f"{pages - (end - first):,} of {pages:,} {'pages' if self.page_size else 'keys'} skipped"
        )

    def seen(self, lines: int, columns: int, keys: int) -> Tensor:
        """`[lines, columns]`: the share of each cell that is seen, with `keys` across. A line has a token or more."""
        edges = torch.linspace(0, keys, columns + 1, dtype=torch.float64)
        cells = []
        cuts = [line * self.group.query_len // lines for line in range(1, lines)]
        for lo, hi in zip(self.lo.tensor_split(cuts), self.hi.tensor_split(cuts), strict=True):
            covered = edges[1:].minimum(hi[:, None]) - edges[:-1].maximum(lo[:, None])
            cells.append(covered.clamp(min=0).mean(0) * columns / keys)
        return torch.stack(cells)


class Picture(NamedTuple):
    title: str
    panels: list[Panel]
    charts: list[work.Chart]
    source: str  # where the charts come from

    @property
    def keys(self) -> int:
        return max(panel.group.seq_len for panel in self.panels)


def picture_of(workload: Workload, device: torch.device, planner: str, processors: int | None) -> Picture:
    step = _step(workload, device)
    rows = step.plan._schedule.rows.cpu()
    panels = []
    for index, (group, first) in enumerate(zip(workload.groups, [0, *step.group_ends], strict=False)):
        own = rows[first : first + group.query_len]
        panels.append(
            Panel(string.ascii_uppercase[index % 26], group, own[:, Row.LO], own[:, Row.HI], workload.page_size)
        )
    charts, source = (work.on_threads if planner == "cpu" else work.on_sms)(step, processors)
    return Picture(_title(workload), panels, charts, source)


def _step(workload: Workload, device: torch.device) -> work.Step:
    """A plan reads no keys and no queries, so these are meta tensors."""
    heads, size = workload.heads, workload.page_size
    requests = [group for group in workload.groups for _ in range(group.requests)]

    def indices(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    batch = pf.Batch(
        indices([0, *itertools.accumulate(each.query_len for each in requests)]),
        indices([each.seq_len for each in requests]),
        None if size is None else _page_table(workload, len(requests), size, device),
        spans=indices(workload.spans).expand(len(requests), -1, -1) if workload.spans else None,
    )
    shape = (*caches.places(workload), heads.kv, heads.key_dim)
    if workload.latent:
        kv = torch.empty(shape, dtype=workload.codings(torch.bfloat16)[0].dtype, device="meta")
        cache = pf.Cache.latent(kv.squeeze(-2), heads.value_dim)
    else:
        cache = pf.Cache.zeros(shape, workload.kv_dtype or torch.bfloat16, v_dim=heads.value_dim, device="meta")
    q = torch.empty((workload.tokens, heads.query, heads.key_dim), dtype=torch.bfloat16, device="meta")
    plan = pf.plan(q, cache, batch, pf.Mask(window=workload.window))
    ends = [*itertools.accumulate(group.requests * group.query_len for group in workload.groups)]
    return work.Step(q, cache, batch, plan, workload.shared_keys > 0, workload.max_query_len, ends)


def _page_table(workload: Workload, requests: int, page_size: int, device: torch.device) -> Tensor:
    """Planners compare entries only within a column, so a page goes by the first request that has it."""
    own = torch.arange(requests, dtype=torch.int32, device=device)[:, None]
    rest = own.expand(-1, -((workload.shared_keys - workload.max_seq_len) // page_size))
    shared = [(own % branches).expand(-1, keys // page_size) for branches, keys in workload.levels if keys]
    return torch.cat([*shared, rest], 1) if shared else rest


def _title(workload: Workload) -> str:
    heads = workload.heads
    facts = [
        f"{heads.query} heads over " + ("a latent cache" if workload.latent else f"{heads.kv} KV heads"),
        f"pages of {workload.page_size}" if workload.page_size else "ragged",
        f"a window of {workload.window:,}" if workload.window else "causal",
    ]
    if workload.shared_keys:
        facts.append(f"{workload.shared_keys:,} keys on shared pages")
    if workload.spans:
        facts.append("an image" if len(workload.spans) == 1 else f"{len(workload.spans)} images")
    return f"{printable(workload.name)}: {', '.join(facts)}"
