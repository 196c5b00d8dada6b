"""The expanded form's work follows the mask: it is counted here, and its pieces are held to the definition."""

import collections
import random
from dataclasses import replace

import pytest
import torch
from mla.test_mla import chunking, make_layer
from support.cases import indices, random_step
from support.sharding import shard_of

import pagefold as pf
from pagefold._backends import dispatch
from pagefold._contract.calls import AttentionCall, PlanCall
from pagefold.mla import _expanded

WORKSPACE = 512 * (40 + 28) * 4  # 512 keys of `counted`'s layer


def on_the_device(monkeypatch, batch, slack=0):
    """Host copies, beside which the plan reads no value of the batch, as on a GPU."""
    monkeypatch.setattr(dispatch, "checks_values", lambda device: False)
    return {"query_offsets_cpu": batch.query_offsets.clone(), "seq_lens_cpu": batch.seq_lens + slack}


@pytest.fixture
def counted(monkeypatch, on_call):
    """Runs a step, and returns the keys that it expands, and the rows and table entries that it plans and attends."""
    work, gather = collections.Counter(), _expanded._gather
    monkeypatch.setattr(_expanded, "_gather", lambda *given: (work.update(keys=len(given[2])), gather(*given)))

    @on_call
    def count(call):
        if isinstance(call, AttentionCall):
            work.update(attended=len(call.q))
        elif isinstance(call, PlanCall):
            work.update(planned=len(call.schedule.rows) + call.schedule.page_table.numel())

    def run(requests, mask, form="expanded", unread=False, **extras):
        queries, keys = indices(requests).T
        table = indices(0).expand(len(keys), int(keys.max()) // 16 + 1)
        batch = pf.Batch(indices([0, *queries.cumsum(0)]), keys, table, **extras)
        layer = torch.ones(queries.sum(), 1, 16), pf.Cache.latent(torch.ones(1, 16, 40), 32), WEIGHTS
        hosts = on_the_device(monkeypatch, batch) if unread else {}
        work.clear()
        plan = pf.mla.plan(*layer, batch, mask, form=form, workspace_bytes=WORKSPACE, **hosts)
        assert pf.mla.attention(*layer, plan, scale=1.0).isfinite().all()
        return work.copy()

    return run


WEIGHTS = torch.ones(1, 8, 32), torch.ones(1, 12, 32)


def images(tokens):
    return {"spans": indices([[(start, start + 20) for start in range(0, tokens, 50)]])}


GROWTH = {
    "window": lambda n: ([(n, n)], pf.Mask(window=32), {}),
    "window-past-the-workspace": lambda n: ([(3 * n, 3 * n)], pf.Mask(window=600), {}),
    "chunk": lambda n: ([(n, n)], pf.Mask(chunk=48), {}),
    "sinks": lambda n: ([(n, n)], pf.Mask(window=32, sink_tokens=4), {}),
    "by-request": lambda n: ([(n, n)], pf.Mask(False, 32), {"causal": indices([1]), "sink_tokens": indices([4])}),
    "lookahead": lambda n: ([(n, n)], pf.Mask(False, 32, lookahead=20), {}),
    "both-ways-in-chunks": lambda n: ([(n, n)], pf.Mask(False, chunk=64), {}),
    "spans": lambda n: ([(n, n)], pf.Mask(window=32), images(n)),
    "unread-spans-of-known-reach": lambda n: (
        [(n, n)],
        pf.Mask(window=32, span_reach=(30, 30)),
        images(n) | {"unread": True},
    ),
    "beside-a-tree": lambda n: ([(2, 9), (n, n)], pf.Mask(window=32), {"tree": torch.tensor([1, 2] + [0] * n)}),
    "left-padding": lambda n: ([(n, n)], pf.Mask(), {"first_key": indices([n - 40])}),
    "shard": lambda n: ([(n, n)], pf.Mask(window=32), {"shard": (1, 2)}),
    "many-requests": lambda n: ([(n, n)] + [(30, 300), (1, 9)] * (n // 200), pf.Mask(window=32), {"form": None}),
}


@pytest.mark.parametrize("step", GROWTH.values(), ids=GROWTH)
def test_ten_times_the_tokens_are_ten_times_the_work(counted, step):
    small, large = (counted(requests, mask, **extras) for requests, mask, extras in map(step, (2000, 20_000)))
    for kind in ("keys", "attended"):
        assert 0 < large[kind] <= 12 * small[kind], (small, large)
    if step is not GROWTH["many-requests"]:  # whose own table grows a hundredfold
        assert large["planned"] <= 12 * small["planned"]


def test_spans_that_the_host_cannot_bound_are_absorbed_once_that_is_cheaper(counted):
    work = counted([(20_000, 20_000)], pf.Mask(window=32), None, True, **images(20_000))
    assert (work["keys"], work["attended"]) == (0, 20_000)


@pytest.mark.parametrize(
    ("mask", "extras"),
    [
        (pf.Mask(window=32), lambda n: {"unread": True}),
        (pf.Mask(chunk=64, sink_tokens=4), lambda n: {}),
        (pf.Mask(), lambda n: {"first_key": indices([n - 150])}),
        (pf.Mask(window=32), lambda n: {"spans": indices([[(0, n // 2), (n - 120, n - 60)]])}),
    ],
    ids=["window", "chunk-and-sinks", "first_key", "spans"],
)
def test_a_prefix_that_is_not_seen_costs_nothing(counted, mask, extras):
    short, long = (counted([(100, n)], mask, **extras(n)) for n in (2048, 204_800))
    assert short["keys"] == long["keys"] <= 256 and long["attended"] == 100


@pytest.mark.parametrize("unread", [False, True])
def test_random_requests_in_several_pieces(monkeypatch, unread):
    for seed in range(40):
        rng, step = random.Random(seed), random_step(seed, longest=260, cached_drafts=seed % 5 == 4)
        near = {rng.choice(["window", "window", "chunk"]): rng.randint(1, 24), "sink_tokens": rng.choice([0, 0, 3, 20])}
        mask = replace(step["mask"], lookahead=None if step["mask"].causal else rng.randint(0, 9), **near)
        layer = make_layer(**step | {"mask": mask}, heads=1, page_size=rng.choice([1, 4, 16]))
        if rng.random() < 0.3:
            layer.latents = shard_of(layer.latents, rng.randrange(2), rng.choice([2, 3]))
        batch = layer.latents.batch
        layer.latents.batch = batch = replace(batch, page_table=torch.nn.functional.pad(batch.page_table, (0, 40)))
        hosts = on_the_device(monkeypatch, batch, rng.choice([0, 1, 40])) if unread else {}
        try:
            layer.check(layer.run(layer.plan(form="expanded", workspace_bytes=rng.choice([9000, 27_000]), **hosts)))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


def test_pieces_with_gaps_on_each_back_end(backend):
    mask, spans = pf.Mask(window=5, sink_tokens=2), [[(150, 160)], [(0, 0)], [(3, 9)]]
    layer = make_layer([(170, 260), (1, 30), (9, 99)], backend.device, heads=1, mask=mask, spans=spans)
    plan = layer.plan(form="expanded", workspace_bytes=160 * 272)
    assert chunking(plan)[:2] == (3, 160)
    layer.check(layer.run(plan))
