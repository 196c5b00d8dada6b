"""Batches whose page tables are radix trees, and what planners make of them."""

import itertools
import random
from dataclasses import replace
from typing import NamedTuple

import torch
from support.cases import make_case

from pagefold._backends.hopper import variant
from pagefold._contract.limits import SHARING_KEYS
from pagefold._contract.schedule import demands_of


def tree_case(paths, device, counts=(1,), own=40, **arguments):
    """A request for each path of `(name, keys)` edges. Paths that begin alike share the pages that those keys fill."""
    requests = [(counts[index % len(counts)], sum(keys for _, keys in path) + own) for index, path in enumerate(paths)]
    case = make_case([(count, cached + count) for count, cached in requests], device, **arguments)
    table, size, owners = case.batch.page_table.cpu(), case.cache.k.shape[1], {}
    for request, path in sorted(enumerate(paths), key=lambda each: not requests[each[0]][0]):  # idle ones have no pages
        for depth in range(1, len(path) + 1):
            pages = sum(keys for _, keys in path[:depth]) // size
            table[request, :pages] = table[owners.setdefault(tuple(path[:depth]), request), :pages].clone()
    case.batch.page_table.copy_(table)
    return case


def with_room_to_share(case):
    """With so wide a table that Triton takes its kernels for shared prefixes."""
    if (table := case.batch.page_table) is None:
        return case
    wide = torch.nn.functional.pad(table, (0, SHARING_KEYS // case.cache.k.shape[1] + 1))
    return replace(case, batch=replace(case.batch, page_table=wide))


def random_paths(seed, most=40):
    """Of a bushy or a deep tree, or of several, in any order."""
    rng, paths = random.Random(seed), [()]
    deepens = rng.random()
    for name in range(rng.randint(2, most)):
        stem = paths[-1] if rng.random() < deepens else rng.choice(paths)
        stem = stem[: rng.choice([len(stem), len(stem), rng.randint(0, len(stem))])]
        edge = name, rng.choice([rng.randint(1, 300), 128, 256] if stem else [rng.randint(400, 900), 512])
        paths += [(*stem, edge)] * rng.choice([1, 1, 2, 5])
    return rng.sample(paths[1:], len(paths) - 1)


def common_keys(case):
    """`[requests, requests]`, for pages that exist."""
    table, size = case.batch.page_table, case.cache.k.shape[1]
    return torch.stack([((table == row) & (row >= 0)).int().cumprod(1).sum(1) * size for row in table]).cpu()


class Shared(NamedTuple):
    """Keys `[lo, hi)`, which one tile reads for these requests."""

    lo: int
    hi: int
    requests: tuple[int, ...]


def nodes_of(case, most=1):
    """Sorted: what every planner is to find under a causal mask, among requests of up to `most` new tokens."""
    counts, ends, nodes = case.batch.query_offsets.diff().cpu(), case.batch.seq_lens.cpu(), set()
    lengths = (ends - counts + 1).where((counts > 0) & (counts <= most) & (ends <= (case.mask.window or 2**30)), 0)
    common = common_keys(case).minimum(lengths.minimum(lengths[:, None])).fill_diagonal_(0)
    for request, row in enumerate(common.where(common >= 512, 0) // 128 * 128):
        for lo, hi in itertools.pairwise(sorted({0, *row.tolist()})):
            nodes.add(Shared(lo, hi, tuple(sorted([request, *(row >= hi).nonzero()[:, 0].tolist()]))))
    return sorted(nodes)


def shared_reads(plan, case, processors):
    """Hopper's, sorted. They are read from the `Workspace` of records.cuh, in words."""
    geometry, schedule = case.cache._pool.geometry(case.q), plan._schedule
    work, request_of = schedule.buffers[0][demands_of(plan._capacity)[0] :].cpu(), schedule.rows[:, 0].cpu()
    sizes = variant.sizes(geometry, processors, False)
    processors //= variant.halves(geometry)
    stripes = 4 * (3 if sizes.slabs else 2) + 12
    if geometry.latent:
        tiles = stripes + 24 * processors + 12 + 2 * 16 + 4 + 16 + 2 * variant.SHARING_REQUESTS
        count = work[stripes:][: 24 * processors].view(-1, 24)[:, 14].max()
        found = work[tiles:][: 12 * count].view(-1, 12)
        tokens = work[tiles + 24 * len(request_of) :: 4]
    else:
        partials, splits = 2 * processors * 128 // geometry.heads, work[0] // geometry.kv_heads
        first = stripes + 24 * processors + 12 * partials
        found = work[first:][: 16 * splits].view(-1, 16)
        found, tokens = found[found[:, 12] == 0], work[first + 16 * (partials + 3 * processors) :: 2]
    return sorted(
        Shared(lo, hi, tuple(torch.unique(request_of[tokens[prefix % 2**20 :][: count % 2**16].long()]).tolist()))
        for count, prefix, lo, hi in found[:, [1, 3, 8, 9]].tolist()
        if prefix >= 0
    )


def triton_reads(plan):
    """Sorted."""
    from pagefold._backends.triton import prefixes, tuning
    from pagefold._backends.triton.plan import passes_of
    from pagefold._backends.triton.records import Cut, Member, Tile

    schedule, geometry = plan._schedule, plan._geometry
    if not schedule.buffers[2][Cut.PREFIX_STRIPES]:
        return []
    gpu, lists, request_of = tuning.gpu_of(schedule.rows.device), schedule.buffers[-1].cpu(), schedule.rows[:, 0].cpu()
    layout = prefixes.sizes_of(gpu, passes_of(schedule, geometry)[0], geometry, *plan._capacity[:2]).layout
    count = lists[layout.branches - len(Cut) + Cut.TILE]  # by the last cut
    tiles, members = lists[layout.tiles :].view(-1, len(Tile))[:count], lists[layout.members : layout.tiles]
    tokens = members[Member.TOKEN :: len(Member)]
    return sorted(
        Shared(lo, hi, tuple(torch.unique(request_of[tokens[first:][:count]]).tolist()))
        for lo, hi, first, count in tiles[:, [Tile.LO, Tile.HI, Tile.MEMBER, Tile.COUNT]].tolist()
    )
