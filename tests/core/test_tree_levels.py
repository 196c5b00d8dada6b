"""`Batch(tree_offsets=)`: a tree's new tokens see its earlier levels in the cache."""

from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, indices, make_case, pending_fault, random_step
from support.choices import check_mass

import pagefold as pf

# Keys 4 to 9: a root, its two children, a child of each, and a child of the fourth. The last three are new.
WORDS = [0b000001, 0b000011, 0b000101, 0b001101, 0b010011, 0b101101]
SMALL = {"heads": (2, 1), "dims": (16, 16)}


def level(device="cpu", **options):
    """That tree, between two ordinary requests without words."""
    return make_case([(1, 3), (3, 10), (2, 2)], device, tree=WORDS, tree_offsets=[0, 0, 6, 6], **SMALL | options)


@pytest.mark.parametrize(
    ("window", "means", "counts"),
    [(None, [1, 23 / 7, 23 / 7, 4, 0, 0.5], [3, 7, 7, 8, 1, 2]), (2, [1.5, 6.5, 6.5, 8, 0, 0.5], [2, 2, 2, 2, 1, 2])],
)
def test_new_tokens_see_their_ancestors_among_the_cached_keys(backend, window, means, counts):
    case = level(backend.device, mask=pf.Mask(window=window), probe=True)
    for result in (case.run(), case.exact()):
        assert_probe(result, means, counts)


def test_the_reference_gives_the_last_rows_of_the_whole_tree():
    for seed in range(20):
        step = random_step(seed, 80, cached_drafts=True) | {"padding": 0}
        case, offsets, rows, tree = make_case(**step, **SMALL, poison=0.0), [0], [], []
        for request, (new, _) in enumerate(step["requests"]):
            words = step["tree"][slice(*step["tree_offsets"][request : request + 2])]
            tree += words if any(words) else [0] * new
            offsets.append(len(tree))
            rows += range(len(tree) - new, len(tree))
        q, table = case.q.new_zeros(len(tree), 2, 16), case.batch.page_table.clamp(0, len(case.cache.k) - 1)
        q[rows] = case.q
        whole = {"query_offsets": indices(offsets), "tree": torch.tensor(tree).long(), "tree_offsets": None}
        expected = replace(case, q=q, batch=replace(case.batch, page_table=table, **whole)).exact()
        torch.testing.assert_close(case.exact(), [part[rows] for part in expected], msg=f"seed {seed}")


@pytest.mark.parametrize(
    "model",
    [{"dims": (64, 64)}, {"page_size": None}, {"dims": (576, 512), "latent": True, "page_size": 64}],
    ids=["paged", "ragged", "latent"],
)
def test_random_steps(target, model, force_splits):
    if target.interpreted and "dims" in model:
        pytest.skip("the interpreter is slow")
    for seed in range(1 if target.interpreted else 3 if target.device == "cpu" else 40):
        force_splits([None, 3][seed % 2])
        step = random_step(seed + 50 * len(model), 40 if target.interpreted else 200, cached_drafts=True)
        case = make_case(device=target.device, **SMALL | model | step)
        case.check(case.run(case.plan(invariant=seed % 4 == 2)))


def test_key_mass_and_sparse_attention_follow_the_plan(backend):
    case = level(backend.device, mask=pf.Mask(window=4, sink_tokens=1))
    check_mass(case, 12)
    case.check(pf.sparse_attention(case.q, (case.cache, case.plan()), scale=0.25, return_lse=True))


@pytest.mark.parametrize(
    "option",
    [
        {"alibi_slopes": torch.ones(2)},
        {"blocks": pf.Blocks(torch.zeros(6, 1, 1, dtype=torch.int32), 4)},
        {"bias": pf.Bias(torch.ones(1, 1, 4), "distance")},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_reads_the_positions_of_keys_is_refused(option):
    case = level()
    plain = replace(case, batch=replace(case.batch, tree=None, tree_offsets=None))
    _, lse = pf.attention(case.q, case.cache, plain.plan(), return_lse=True, **option)  # which is remembered
    message = f"^{next(iter(option))} is given but the plan was made with tree_offsets"
    with pytest.raises(ValueError, match=message):
        pf.attention(case.q, case.cache, case.plan(), return_lse=True, **option)
    with pytest.raises(ValueError, match=message):
        pf.key_mass(case.q, case.cache, case.plan(), lse, width=4, **option)
    with pytest.raises(ValueError, match=r"^tree_offsets is given but reuse was made without"):
        case.plan(reuse=plain.plan())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tree": None}, ValueError, "tree_offsets is given but tree is None"),
        ({"tree_offsets": indices([0, 6])}, ValueError, "tree_offsets has shape"),
        ({"tree_offsets": torch.zeros(4)}, TypeError, "tree_offsets has dtype"),
    ],
)
def test_malformed_offsets(change, error, message):
    with pytest.raises(error, match=f"^{message}"):
        replace(level().batch, **change)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 0, -1, 6], r"tree_offsets\[2\] is -1"),
        ([0, 0, 7, 7], "tree has 6 words"),
        ([0, 0, 2, 2], "tree_offsets gives request 1 a tree of 2 tokens but it has 3"),
        ([0, 6, 6, 6], r"tree gives request 0 a tree of 6 tokens but seq_lens\[0\] is 3"),
    ],
)
def test_bad_offsets(unchecked, monkeypatch, offsets, message):
    case = level(unchecked.device)
    case.batch.tree_offsets.copy_(indices(offsets))
    case.plan()
    assert pending_fault().startswith("tree is bad for request")
    monkeypatch.setenv("PAGEFOLD_BACKEND", "cpu")
    case = level()
    with pytest.raises(ValueError, match=f"^{message}"):
        replace(case, batch=replace(case.batch, tree_offsets=indices(offsets))).plan()


@pytest.mark.gpu
def test_one_graph_serves_every_level(gpu_backend):
    case, graph = level("cuda", dims=(64, 64), poison=0.0), torch.cuda.CUDAGraph()
    case.run(plan := case.plan())
    with torch.cuda.graph(graph):
        result = case.run(case.plan(reuse=plan))
    for new, size in ((1, 1), (2, 3), (3, 6)):
        case.batch.query_offsets[2:], case.batch.tree_offsets[2:], case.batch.seq_lens[1] = 1 + new, size, 4 + size
        graph.replay()
        case.check(result)
