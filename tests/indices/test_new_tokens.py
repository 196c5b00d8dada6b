"""`indices.positions`, `slots` and `tree`. test_index_faults.py has their bad values on a GPU."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, indices, make_case, pending_fault, random_step
from support.gpu import launches
from support.index_tensors import batch_on, on_builders, placer, seeded

import pagefold as pf
from pagefold import reference
from pagefold.indices import positions, slots, tree

# An ordinary decode, an idle request, a tree of four, and a request of padding. Pages hold 4.
OFFSETS, PARENTS = indices([0, 1, 1, 5, 6]), indices([-2, -1, 0, 0, 2, -1, 99])
BATCH = pf.Batch(OFFSETS, indices([14, 3, 10, 0]), indices([[-7, -7, -7, 4], [-7] * 4, [-7, 2, 9, -7], [-7] * 4]))


def all_three(parents, batch, tokens):
    words = tree(parents, batch.query_offsets)
    batch = pf.Batch(batch.query_offsets, batch.seq_lens, batch.page_table, tree=words)
    return words, positions(batch, tokens=tokens), slots(batch, 4, tokens=tokens)


@on_builders("backend")
def test_the_worked_example(backend):
    results = all_three(PARENTS.to(backend.device), batch_on(BATCH, backend.device), 7)
    assert all(result.dtype == torch.int64 for result in results)
    words, *places = (result.tolist() for result in results)
    assert words == [0, 0b0001, 0b0011, 0b0101, 0b1101, 1, 0]
    assert places == [[13, 6, 7, 7, 8, 0, 0], [17, 10, 11, 36, 37, -1, -1]]


@seeded(cpu=24, triton=2)
def test_random_steps(backend, seed):
    step = random_step(seed, cached_drafts=seed % 3 == 1)
    rng, page_size = random.Random(seed), [3, None, 16, 1][seed % 4]
    batch = make_case(**step, heads=(1, 1), dims=(1, 1), page_size=None).batch
    tokens, place = int(batch.query_offsets[-1]) + step["padding"], placer("cpu", unusual=seed % 3 == 2)
    if page_size:
        table = place([rng.sample(range(2**31), 151) for _ in step["requests"]])
        batch = replace(batch, page_table=table, shard=(rng.randrange(3), 3) if seed % 3 == 0 else None)
    given = batch_on(batch, backend.device)
    assert_same_bits(positions(given, tokens=tokens), reference.positions(batch, tokens=tokens))
    assert_same_bits(slots(given, page_size, tokens=tokens), reference.slots(batch, page_size, tokens=tokens))


@seeded(cpu=4, triton=1)
def test_random_trees_in_any_order(backend, seed):
    rng, requests = random.Random(seed), [[-2] * 300, [], [*range(-1, 63)]]
    for count in (1, rng.randint(2, 63), 64):
        order = rng.sample(range(count), count)
        requests.append([rng.choice([-1, *order[: order.index(token)][-5:]]) for token in range(count)])
    rng.shuffle(requests)
    given = [*itertools.chain(*requests), 99], [0, *itertools.accumulate(map(len, requests))]
    assert_same_bits(tree(*map(placer(backend.device, seed % 2), given)), reference.tree(*map(indices, given)))


@on_builders("backend")
def test_requests_that_share_programs_and_programs_that_share_a_request(backend, monkeypatch):
    monkeypatch.setattr("pagefold._backends.triton.indices.new_tokens.PROGRAMS", 2)
    batch = pf.Batch(indices([0, 2, 600, 600, 603]), indices([5, 700, 9, 2]))
    given = batch_on(batch, backend.device)
    assert_same_bits(positions(given, tokens=610), reference.positions(batch, tokens=610))
    assert_same_bits(slots(given, None, tokens=610), reference.slots(batch, None, tokens=610))


@on_builders("backend")
def test_a_step_without_requests_or_without_tokens(backend):
    place = placer(backend.device)
    batch = pf.Batch(place([0]), place([]), place([], 0, 2))
    for tokens in (0, 2):
        results = all_three(place([5] * tokens), batch, tokens)
        assert [result.tolist() for result in results] == [[0] * tokens, [0] * tokens, [-1] * tokens]


@on_builders("unchecked")
def test_a_bad_request_is_not_stored_and_a_plan_refuses_bad_parents(unchecked):
    batch, parents = batch_on(BATCH, unchecked.device), PARENTS.to(unchecked.device, copy=True)
    batch.seq_lens[0], batch.page_table[2, 2], parents[1] = -1, -1, 3
    assert slots(batch, 4, tokens=6).tolist() == [-1, 10, 11, -1, -1, -1] and pending_fault()
    assert slots(replace(batch, page_table=None), None, tokens=6).tolist() == [-1] * 6 and pending_fault()
    words = tree(parents, batch.query_offsets)
    assert pending_fault() and words[0] == 0
    case = make_case([(1, 14), (0, 3), (4, 10), (1, 0)], unchecked.device, heads=(1, 1), dims=(1, 1))
    replace(case, batch=replace(case.batch, tree=words)).plan()
    assert pending_fault().startswith("tree is bad for request 2")


@pytest.mark.gpu
def test_each_is_one_launch():
    given = PARENTS.cuda(), batch_on(BATCH, "cuda"), 7
    all_three(*given)
    assert launches(lambda: all_three(*given)) == 3


def test_they_stay_in_a_compiled_graph(device):
    compiled = torch.compile(all_three, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 9):
        given = PARENTS.to(device), batch_on(BATCH, device), tokens
        assert_same_bits(compiled(*given), all_three(*given))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: positions(BATCH, tokens=5), ValueError, "query_offsets holds 6 tokens but the call has 5"),
        (lambda: positions(BATCH, tokens=-1), ValueError, "tokens=-1"),
        (lambda: positions(OFFSETS, tokens=6), TypeError, "batch is a Tensor"),
        (lambda: positions(replace(BATCH, tree=torch.ones(6).long()), tokens=6), ValueError, r"tree\[2\] is 1"),
        (lambda: slots(BATCH, None, tokens=6), TypeError, "page_size=None"),
        (lambda: slots(replace(BATCH, page_table=None), 4, tokens=6), ValueError, "page_size=4 but page_table is None"),
        (lambda: slots(BATCH, 3, tokens=6), ValueError, r"page_table has shape \[4, 4\] but entry \[0, 4\]"),
        (lambda: slots(BATCH, 8, tokens=6), ValueError, r"page_table\[0, 1\] is -7"),
        (lambda: tree(PARENTS.float(), OFFSETS), TypeError, "parents has dtype"),
        (lambda: tree(PARENTS, OFFSETS[:0]), ValueError, "query_offsets has 0 entries"),
        (lambda: tree(PARENTS[:5], OFFSETS), ValueError, "query_offsets holds 6 tokens"),
        (lambda: tree(indices([-1, 2]), indices([0, 2])), ValueError, r"parents\[1\] is 2 in a tree of 2"),
        (lambda: tree(indices([1, 0]), indices([0, 2])), ValueError, r"parents\[1\] is 0, which closes a cycle"),
        (lambda: tree(indices([-1, -2]), indices([0, 2])), ValueError, r"parents\[1\] is -2 but request 0"),
        (lambda: tree(indices([-2, 0]), indices([0, 2])), ValueError, r"parents\[1\] is 0 but request 0"),
        (lambda: tree(indices([-1] * 65), indices([0, 65])), ValueError, r"parents\[0\] is -1 but request 0 has 65"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()
