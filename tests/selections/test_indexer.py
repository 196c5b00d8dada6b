"""The indexer's scores and picks."""

import json
import math
import random
from dataclasses import replace

import pytest
import torch
from support import output_of
from support.cases import assert_same_bits, indices, pending_fault
from support.index_tensors import on_builders, seeded
from support.indexer_cases import PACKED, make_index_case

import pagefold as pf
from pagefold.compat import deepseek_v4
from pagefold.indexer import _run

E4M3 = torch.float8_e4m3fn
MIXED = [(1, 150), (5, 70), (0, 30), (2, 0), (3, 2), (1, 64)]


def scored_as(values, device, tokens=1):
    """A request whose last token gives its entries these scores."""
    keys = torch.tensor(values, dtype=torch.float32)[:, None]
    keys = torch.cat([keys.clamp(min=0), (-keys).clamp(min=0)], 1)
    case = make_index_case([(tokens, len(values))], device, heads=2, dim=2, dtype=torch.float32, keys=keys)
    case.q.copy_(torch.eye(2))
    case.weights.copy_(torch.tensor([1, -1]))
    return case


@on_builders("backend")
def test_the_worked_example(backend):
    keys = torch.tensor([[1.0, 1], [3, -2], [-1, 4], [9, 0]])
    case = make_index_case([(3, 16)], backend.device, ratio=4, heads=2, dim=2, dtype=torch.float32, keys=keys)
    case.q.copy_(torch.eye(2))
    case.weights.copy_(torch.tensor([2, -1]) * (2 * 2) ** -0.5)
    at_13, _, at_15 = case.scores()[:, :4].tolist()
    assert at_15 == [0.5, 3, -2, 9] and at_13 == [0.5, 3, -2, -math.inf]
    assert case.top_k(2).entries.tolist() == [[0, 1], [0, 1], [1, 3]]


@pytest.mark.parametrize(
    ("dtype", "format", "heads", "dim"),
    [
        (torch.bfloat16, None, 64, 128),
        (torch.float16, None, 3, 72),
        (torch.float32, None, 113, 5),
        (torch.bfloat16, "fp8_132", 64, 128),
        (E4M3, "fp8_132", 32, 128),
        (torch.bfloat16, "mxfp4_68", 32, 128),
        (E4M3, "mxfp4_68", 32, 128),
        (torch.float16, E4M3, 48, 64),
    ],
    ids=str,
)
def test_scores_of_every_format(target, dtype, format, heads, dim):
    if target.backend == "hopper":
        pytest.skip("Triton serves the indexer")
    requests = [(1, 210), (9, 70), (0, 30), (2, 0)] if target.interpreted else [*MIXED, (9, 3090)]
    options = {"dtype": dtype, "format": format, "heads": heads, "dim": dim, "page_size": 7, "padding": 2}
    make_index_case(requests, target.device, ratio=2, **options).check_scores()


@on_builders("backend")
@pytest.mark.filterwarnings("ignore:.* encountered in")  # the interpreter's
@pytest.mark.parametrize("format", ["fp8_132", E4M3], ids=str)
def test_small_elements_of_a_query_count_beside_fp8_keys(backend, format):
    """The keys ignore the large element."""
    keys = torch.linspace(-1, 1, 9 * 128).view(9, 128) * (torch.arange(128) > 0) / 64
    case = make_index_case([(5, 9)], backend.device, heads=2, format=format, keys=keys)
    case.q[3, 1, 0] = 2.0**40
    case.check_scores()


@pytest.mark.parametrize(("new", "page_size"), [(1, 64), (9, 64), (9, 16)])
def test_fp8_arithmetic_keeps_14_bits(device, new, page_size):
    """Hopper adds 32 products at a time to the sum so far. It cuts each, and the result, to 14 bits of the largest."""
    keys = torch.randn(150, 128, generator=torch.Generator().manual_seed(0)).to(E4M3).float()  # so stored exactly
    options = {"heads": 64, "dtype": E4M3, "format": "fp8_132", "page_size": page_size, "keys": keys}
    case = make_index_case([(new, 150)], device, **options)
    products = case.q.cpu().float()[:, :, None] * keys
    sums = products.unflatten(-1, (4, 32)).sum(-1).cumsum(-1)
    largest = torch.maximum(products.abs().amax(-1), sums.abs().amax(-1))
    cuts = (case.weights.cpu().abs()[:, None] @ largest)[:, 0] * 4 * 34 * 2**-13
    for row, cut, (_, exact, allowed) in zip(case.scores(fp8_arithmetic=True).cpu(), cuts, case.exact(), strict=True):
        assert ((row[: len(exact)] - exact).abs() <= allowed + cut[: len(exact)]).all()
        assert (row[len(exact) :] == -math.inf).all()


@pytest.mark.parametrize("format", ["fp8_132", E4M3], ids=str)
def test_fp8_arithmetic_changes_neither_short_sums_nor_nan(device, format):
    keys = torch.randint(-2, 3, (150, 128), generator=torch.Generator().manual_seed(0)) * 0.75
    keys[146, 5] = math.nan
    case = make_index_case([(9, 150)], device, heads=64, dtype=E4M3, format=format, keys=keys, padding=1)
    q = case.q.float().round()
    q[2, 7, 9] = math.nan
    case = replace(case, q=q.to(E4M3), weights=case.weights.round())
    scores = case.scores(fp8_arithmetic=True)
    torch.testing.assert_close(scores, case.scores(), rtol=0, atol=0, equal_nan=True)
    assert scores.isnan().sum(1).tolist() == [0, 0, 144, 0, 0, 1, 1, 1, 1, 0]
    assert_same_bits(case.top_k(20, fp8_arithmetic=True)[:3], case.top_k(20)[:3])


@seeded(cpu=16, triton=2)
def test_random_steps(backend, seed, monkeypatch):
    rng = random.Random(seed)
    longest, most_new = (200, 4) if backend.interpreted else (4000, 20)
    requests = [(rng.randint(0, most_new), rng.choice([0, 3, 96, rng.randint(1, longest)])) for _ in range(3)]
    options = {"format": rng.choice([None, *PACKED]), "page_size": rng.choice([1, 2, 61, 64]), "seed": seed}
    options |= {"ratio": rng.choice([1, 2, 4]), "index_dtype": rng.choice([torch.int32, torch.int64])}
    case = make_index_case(requests, backend.device, padding=rng.choice([0, 3]), **options)
    monkeypatch.setitem(_run._SCORES_AT_ONCE, backend.device, rng.choice([1, 5 * longest, 2**22]))
    case.check_picks(case.top_k(rng.choice([1, 7, 24, 512])))


@on_builders("backend")
@pytest.mark.parametrize(("length", "k", "levels"), [(40, 7, 3), (300, 9, 1), (300, 100, 4), (300, 20, 10**6)])
def test_of_equal_scores_the_earlier_entry_wins(backend, monkeypatch, length, k, levels):
    """A row has more scores than Triton's kernel has lanes, which the slow interpreter gets few of."""
    if backend.interpreted:
        monkeypatch.setattr("pagefold._backends.triton.indices.best_entries._MOST_LANES", 64)
    elif length > 40:
        length, k = 30 * length, 10 * k
    values = torch.randint(levels, (length,), generator=torch.Generator().manual_seed(0)) - levels // 2
    expected = values.argsort(descending=True, stable=True)[:k].sort().values
    assert scored_as(values.tolist(), backend.device).top_k(k).entries[0].tolist() == expected.tolist()


@on_builders("backend")
@pytest.mark.parametrize("levels", [5, 10**6])
def test_picks_of_more_rows_than_a_gpu_has_processors(backend, monkeypatch, levels):
    """Rows keep everything, or have fewer scores than Triton's kernel has lanes, or more."""
    ks, length = ([5], 35) if backend.interpreted else ([2048, 146, 16] if backend.device == "cuda" else [2048], 9001)
    if backend.interpreted:
        monkeypatch.setattr("pagefold._backends.triton.indices.best_entries._MOST_LANES", 32)
    values = torch.randint(levels, (length,), generator=torch.Generator().manual_seed(0)) - levels // 2
    case, order = (
        scored_as(values.tolist(), backend.device, tokens=length),
        values.argsort(descending=True, stable=True),
    )
    for k in ks:
        entries = case.top_k(k).entries.cpu()
        for token in range(0, length, 1 + length // 100):
            expected = order[order <= token][:k].sort().values.tolist()
            assert entries[token].tolist() == expected + [-1] * (k - len(expected))


@on_builders("backend")
def test_a_seen_nan_is_picked_and_reaches_no_earlier_token(backend):
    case = scored_as([1, 5, -3, 2, math.nan], backend.device, tokens=2)
    assert case.top_k(2).entries.tolist() == [[1, 3], [1, 4]]
    assert case.scores()[0, :5].tolist() == [1, 5, -3, 2, -math.inf]


@on_builders("backend")
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the interpreter's
def test_scores_that_overflow_still_count_as_seen(backend):
    case = scored_as([-3e38, 4, -3e38, -3e38], backend.device)
    case.weights.mul_(4)
    assert case.scores()[0, 0] == -math.inf
    assert case.top_k(3).entries.tolist() == [[0, 1, 2]]


@on_builders("backend")
def test_blocks_are_the_best_and_the_newest(backend):
    case = scored_as([1, 0, 0, 8, 0, 0, 7, 7, 7, 0, 9, 0, -5], backend.device, tokens=2)
    picks = case.top_k(4, block_size=3, keep_blocks=3)
    assert picks.blocks.tolist() == [[1, 2, 3], [1, 3, 4]] and picks.entries.tolist() == [[3, 6, 7, 10]] * 2
    assert case.top_k(16, block_size=3, keep_blocks=2).blocks.tolist() == [[1, 3], [3, 4]]
    assert case.top_k(16, block_size=3, keep_blocks=5).blocks.tolist() == [[0, 1, 2, 3, -1], [0, 1, 2, 3, 4]]
    assert case.top_k(3, block_size=3, within=picks.blocks).entries.tolist() == [[3, 6, 10], [3, 4, 10]]


@on_builders("backend")
@pytest.mark.parametrize("k", [6, 40])
def test_later_layers_pick_within_blocks(backend, k):
    case = make_index_case([(1, 150), (1, 70), (1, 0), (1, 2)], backend.device, ratio=2, padding=1)
    within = indices([[-1, 1, 4, -1, 9, 2**31 - 1]] * len(case.q), backend.device)
    within[1] = torch.tensor([0, 1, 2, 3, 4, 5])
    candidates = [{block * 8 + i for block in row for i in range(8)} for row in within.tolist()]
    case.check_picks(case.top_k(k, block_size=8, within=within), candidates)


@on_builders("backend")
def test_all_entries(backend):
    case = make_index_case(MIXED, backend.device, ratio=8, page_size=2, padding=2)
    picks = pf.indexer.all_entries(case.batch, 2, ratio=8, tokens=len(case.q), width=18)
    assert picks.lens.tolist() == [18, 8, 8, 8, 8, 8, 0, 0, 0, 0, 0, 8, 0, 0]
    case.check_picks(picks)


def test_picks_feed_selection_and_the_drop_ins(device):
    case = make_index_case([(4, 90), (1, 9)], device, ratio=4, dtype=torch.float32, padding=1)
    picks = case.top_k(8)
    q = case.q.nan_to_num().zero_()
    _, lse = pf.sparse_attention(q, pf.Selection(case.cache, picks.slots, picks.lens), scale=1.0, return_lse=True)
    assert lse[:, 0].exp().round().tolist() == [8, 8, 8, 8, 2, 0]
    owners = indices([0, 0, 0, 0, 1, 0], device)
    mapped = deepseek_v4.compute_global_topk_indices_and_lens(
        picks.entries, owners, case.batch.page_table, 16, owners >= 0
    )
    assert_same_bits(mapped, (picks.slots, picks.lens))


@on_builders("backend")
@pytest.mark.parametrize(("requests", "padding"), [([], 0), ([], 2), ([(0, 9)], 0), ([(2, 3)], 0)])
def test_steps_with_nothing_to_see(backend, requests, padding):
    case = make_index_case(requests, backend.device, ratio=4, padding=padding)
    case.check_picks(case.top_k(3))
    case.check_scores()
    case.batch = replace(case.batch, page_table=case.batch.page_table[:, :0])
    case.check_picks(case.top_k(3))


def test_scores_on_the_cpu_depend_on_neither_threads_nor_batch_mates():
    case, threads = make_index_case([(11, 3300), (1, 50)]), torch.get_num_threads()
    together = case.scores()[10]
    batch = pf.Batch(indices([0, 1]), indices([3300]), case.batch.page_table[:1])
    torch.set_num_threads(1)
    try:
        assert_same_bits(replace(case, q=case.q[10:11], weights=case.weights[10:11], batch=batch).scores()[0], together)
    finally:
        torch.set_num_threads(threads)


def test_memory_is_bounded_for_8k_queries_over_128k_entries(monkeypatch):
    """All scores would take 4 GiB. Scoring and picking are left out, since they take a minute."""
    runs = []
    monkeypatch.setattr("pagefold._backends.cpu.scores.run", lambda call: runs.append(call.scores))
    monkeypatch.setattr(_run._Step, "pick", lambda *_: None)
    cache, q = pf.Cache.latent(torch.zeros(1, 64, 1), 1), torch.zeros(8192, 1, 1)
    batch = pf.Batch(indices([0, 8192]), indices([2**17]), indices([[0] * 2048]))
    pf.indexer.top_k(q, q[..., 0], cache, batch, 512)
    assert sum(map(len, runs)) == 8192 and len({run.data_ptr() for run in runs}) == 1
    assert runs[0].untyped_storage().nbytes() <= 32 * 2**20


@on_builders("backend")
def test_pages_beyond_2_to_the_31_bytes(backend):
    case = make_index_case([(1, 20)], backend.device, format="fp8_132", page_size=64)
    pool = torch.empty((262145, 64, 132), dtype=torch.uint8, device=backend.device)
    pool[-1] = case.cache.k[case.batch.page_table[0, 0], :, 0]
    batch = replace(case.batch, page_table=indices([[262144]], backend.device))
    assert_same_bits(replace(case, cache=pf.Cache.packed(pool, "fp8_132"), batch=batch).scores(), case.scores())


def test_a_layer_compiles_as_one_graph(device):
    case = make_index_case(MIXED, device, ratio=2, format="fp8_132")

    def layer(q, weights):
        arguments = (q, weights, case.cache, case.batch)
        picks = pf.indexer.top_k(*arguments, 5, ratio=2, block_size=4, keep_blocks=3)
        later = pf.indexer.top_k(*arguments, 5, ratio=2, block_size=4, within=picks.blocks)
        return *picks, later.slots, pf.indexer.scores(*arguments, width=80, ratio=2)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(case.q, case.weights), layer(case.q, case.weights))


def test_kernels_compile_for_the_gpu_with_no_fp8_and_the_least_shared_memory():
    report = json.loads(output_of("-m", "programs.compile_indexer", 86, "fp8", "overlap", "all"))
    kernels = report["fp8"] | report["overlap"]
    assert len(kernels) == 5 and kernels["score_entries"]["tensor_cores"]
    assert all(kernel["shared"] <= 99 * 1024 for kernel in kernels.values()), kernels


def test_fp8_products_and_block_maxima_compile_for_hopper_with_few_spills():
    report = json.loads(output_of("-m", "programs.compile_indexer", 90, "fp8-products", "max-decode"))
    for kernel in (report["fp8-products"]["score_entries"], report["max-decode"]["score_entries"]):
        assert kernel["tensor_cores"] and kernel["async_copies"] and kernel["stack"] <= 64, kernel


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths_and_nothing_syncs():
    case = make_index_case([(1, 20000), (3, 9000)], "cuda", heads=64, format="fp8_132", page_size=7)
    case.top_k(512)
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.top_k(512)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        picks = case.top_k(512)
    for lengths in ([20000, 9000], [100, 0], [513, 4000]):
        case.batch.seq_lens.copy_(torch.tensor(lengths))
        graph.replay()
        case.check_picks(picks)


@on_builders("unchecked")
def test_unchecked_values_stay_inside(unchecked):
    case, rng = make_index_case([(2, 40), (2, 40)], unchecked.device), random.Random(0)
    wild = [-(2**31), -1, 0, 1, 3, 40, 1000, 2**30, 2**31 - 1]
    case.cache.k.copy_(case.cache.k.nan_to_num())  # NaN remains beside each key
    for _ in range(4 if unchecked.interpreted else 50):
        offsets, lengths, table = (indices(rng.choices(wild, k=count), unchecked.device) for count in (3, 2, 6))
        case.batch = pf.Batch(offsets, lengths, table.view(2, 3))
        picks = case.top_k(7)
        fault = pending_fault()
        assert torch.equal((picks.entries >= 0).sum(1).int(), picks.lens) and picks.entries.max() < 48
        scores = pf.indexer.scores(*case.arguments, width=48)
        assert bool(pending_fault()) == bool(fault) and (fault or not scores.isnan().any())


@on_builders("backend")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page_table": [[0, 9]]}, r"page_table\[0, 1\] is 9"),
        ({"page_table": [[-1, 0]]}, r"page_table\[0, 0\] is -1"),
        ({"page_table": [[0]]}, r"page_table has shape \[1, 1\]"),
        ({"seq_lens": [-4]}, r"seq_lens\[0\] is -4"),
        ({"query_offsets": [0, 3]}, "query_offsets holds 3 tokens"),
        ({"query_offsets": [1, 2]}, r"query_offsets\[0\] is 1"),
    ],
)
def test_bad_values(backend, monkeypatch, change, message):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    case = make_index_case([(2, 20)], backend.device)
    case.batch = replace(case.batch, **{name: indices(value, backend.device) for name, value in change.items()})
    with pytest.raises(ValueError, match=message):
        case.top_k(4)


def test_too_narrow_a_result_and_a_bad_scale_are_bad_values():
    case = make_index_case([(2, 20)], format=E4M3)
    with pytest.raises(ValueError, match="width=19 but request 0 has 20 entries"):
        pf.indexer.scores(*case.arguments, width=19)
    with pytest.raises(ValueError, match="width=4 but request 0 has 5 entries"):
        pf.indexer.all_entries(case.batch, 16, ratio=4, tokens=2, width=4)
    with pytest.raises(ValueError, match=r"kv_scale\[0\] is -1"):
        replace(case, cache=pf.Cache.latent(case.cache.k[:, :, 0], 128, kv_scale=-torch.ones(1))).top_k(4)


def test_a_cache_that_lost_its_memory_is_refused():
    case = make_index_case([(2, 20)])
    case.cache.k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="lies outside its storage"):
        case.top_k(4)


def test_bad_arguments():
    case = make_index_case([(2, 20)])
    q, weights, cache, batch = case.arguments
    good = {"q": q, "weights": weights, "cache": cache, "batch": batch, "k": 4}
    two_heads, blocks = torch.zeros(2, 16, 2, 128, dtype=q.dtype), indices([[0], [1]])
    for change, message in [
        ({"q": q.float()}, "q has dtype torch.float32"),
        ({"q": q[..., :64]}, "q has head size 64"),
        ({"q": q[:, :1].expand(2, 129, 128)}, "pass 1 to 128 heads"),
        ({"q": q.to("meta")}, "q is on meta"),
        ({"weights": weights[:1]}, r"weights has shape \[1, 8\]"),
        ({"weights": weights.clone().requires_grad_()}, "weights has requires_grad"),
        ({"cache": cache.k}, "cache is a Tensor"),
        ({"cache": pf.Cache(two_heads, two_heads)}, "a single head"),
        ({"cache": pf.Cache.latent(cache.k[0, :, 0], 128)}, "cache is ragged"),
        ({"batch": replace(batch, page_table=None)}, "page_table is None"),
        ({"batch": replace(batch, spans=indices([[[0, 4]]]))}, "batch has spans"),
        ({"batch": replace(batch, first_key=indices([1]))}, "batch has first_key"),
        ({"batch": replace(batch, causal=indices([0]))}, "batch has causal"),
        ({"batch": replace(batch, sink_tokens=indices([1]))}, "batch has sink_tokens"),
        ({"batch": replace(batch, tree=torch.tensor([1, 3]))}, "batch has tree"),
        ({"batch": replace(batch, shard=(0, 2))}, "batch has shard"),
        ({"k": 0}, "k=0"),
        ({"ratio": 0}, "ratio=0"),
        ({"block_size": 4}, "block_size=4"),
        ({"keep_blocks": 2}, "block_size=None"),
        ({"block_size": 4, "keep_blocks": 2, "within": blocks}, "keep_blocks=2 with within"),
        ({"block_size": 4, "within": blocks[:1]}, r"within has shape \[1, 1\]"),
        ({"block_size": 4, "within": -5 * blocks}, r"within\[1, 0\] is -5"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pf.indexer.top_k(**good | change)
