"""All three planners find the same shared prefixes, and `explain` says when they look for them."""

import random
import re
from collections import defaultdict
from dataclasses import replace

import pytest
from support.cases import make_case
from support.radix import Shared, nodes_of, random_paths, shared_reads, tree_case, triton_reads

import pagefold as pf
from pagefold._backends import hopper
from pagefold._backends.cpu.jobs import list_jobs

LAYER = {"heads": (1, 1), "dims": (64, 64)}


def gpu_reads(plan, case):
    return triton_reads(plan) if plan._schedule.backend == "triton" else shared_reads(plan, case, hopper.processors(0))


def cpu_reads(plan, case):
    """Its tasks name only a prefix's first request, and how many tokens it serves."""
    rows, table = plan._schedule.rows, plan._schedule.page_table
    return sorted(
        (job.first_key, job.end_key, int(rows[job.first_token, 0]), job.rows // case.q.shape[1])
        for job in list_jobs(rows, case.q, case.cache._pool, 1, table)[0]
        if 0 < job.end_key <= rows[job.first_token, 5] - 2
    )


def joined(reads, case):
    """The tiles of a node have the same keys on the same pages."""
    nodes = defaultdict(set)
    for lo, hi, requests in reads:
        nodes[lo, hi, int(case.batch.page_table[requests[0], (hi - 1) // case.cache.k.shape[1]])] |= {*requests}
    return sorted(Shared(lo, hi, tuple(sorted(requests))) for (lo, hi, _), requests in nodes.items())


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))])
def test_every_planner_finds_the_nodes_of_the_radix_tree(backend, seed, force_splits):
    """Among decodes, short drafts, idle requests and prefills. Under a window, only some see the first keys."""
    force_splits(1)
    rng, page_size = random.Random(seed), [1, 7, 16][seed % 3]
    paths, counts = [(("pair", 600),)] * 2 + random_paths(seed, 10)[:30], rng.choices([1, 1, 1, 2, 3, 0, 70], k=5)
    case = tree_case(paths, backend.device, [1, 1, *counts], page_size=page_size, padding=seed % 2, **LAYER)
    case = replace(case, mask=pf.Mask(window=1100 if seed % 4 == 3 else None))
    plan, expected = case.plan(), nodes_of(case, 3)
    assert expected and plan.explain().startswith(backend.backend)
    if backend.backend == "cpu":
        tokens = case.batch.query_offsets.diff()
        assert cpu_reads(plan, case) == [(lo, hi, own[0], tokens[[*own]].sum()) for lo, hi, own in expected]
    else:
        assert joined(gpu_reads(plan, case), case) == expected


@pytest.mark.parametrize(
    "layer",
    [
        LAYER | {"heads": (8, 1)},
        pytest.param(LAYER | {"heads": (128, 1)}, marks=pytest.mark.slow),
        pytest.param({"heads": (16, 1), "dims": (576, 512), "latent": True}, marks=pytest.mark.slow),
        pytest.param({"heads": (128, 1), "dims": (576, 512), "latent": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_explain_says_which_requests_share(backend, layer, force_splits):
    if backend.backend == "hopper" and layer.get("latent") and layer["heads"][0] > 32:
        pytest.skip("`shared_reads` knows only the workspace of a planner that joins tiles")
    force_splits(1)

    def shares(count, **options):
        case = tree_case([(("prompt", 512),)] * 2, backend.device, [count], **layer)
        plan = case.plan(max_query_len=1, **options)
        return plan.explain().splitlines()[1], bool((cpu_reads if backend.backend == "cpu" else gpu_reads)(plan, case))

    line, found = shares(1)
    assert found == line.startswith("shared prefixes: where it pays, read once") != ("each request, since" in line)
    if found:
        most = int(re.findall(r"requests of (?:up to )?(\w+) new", line.replace(" one ", " 1 "))[0])
        assert shares(most)[1] and not shares(most + 1)[1]


def test_explain_says_why_a_plan_shares_nothing(backend):
    ragged, paged = (make_case([(1, 5)], backend.device, page_size=size) for size in (None, 16))
    for plan, reason in ((ragged.plan(), "the cache is ragged"), (paged.plan(invariant=True), "the plan is invariant")):
        assert plan.explain().splitlines()[1] == f"shared prefixes: read for each request, since {reason}"
