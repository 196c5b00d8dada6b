"""The indexer's choice of blocks, and Quest's bounds."""

import math
import random
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, indices, pending_fault
from support.index_tensors import on_builders, seeded
from support.indexer_cases import PACKED, batch_of, shuffled_table, slots_of

import pagefold as pf
from pagefold import reference
from pagefold._backends.triton import tuning
from pagefold.indexer import _run

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
SHAPES = {
    "minimax": {"score": "max", "block_size": 128, "heads": 4, "groups": 4, "last_blocks": 1, "page_size": 128},
    "minimax-fp8": {"score": "max", "block_size": 128, "heads": 4, "groups": 4, "page_size": 128}
    | {"format": E4M3, "dtype": E4M3},
    "qwen": {"score": "relu", "block_size": 4, "heads": 4},
    "step": {"score": "relu", "block_size": 8, "heads": 16, "groups": 4, "dim": 256, "last_blocks": 1}
    | {"format": E4M3, "dtype": E4M3, "weighted": True},
    "glm": {"score": "relu", "block_size": 4, "heads": 32, "format": "fp8_132", "dtype": E4M3, "weighted": True},
    "quest": {"score": "bounds", "block_size": 16, "heads": 8, "kv_heads": 2, "first_blocks": 1, "last_blocks": 2},
}


def make_call(
    requests, device, k, *, heads, kv_heads=1, dim=128, dtype=BF16, format=None, page_size=16, weighted=False, **options
):
    """Arguments of small integers, whose scores are exact and often equal. All that is unseen holds NaN."""
    generator, ratio = torch.Generator().manual_seed(0), 1 if options["score"] == "max" else options["block_size"]

    def draw(*shape):
        return torch.randint(-3, 4, shape, generator=generator).float()

    counts = [seq_len // ratio if query_len else 0 for query_len, seq_len in requests]
    needed = [range(-(-count // page_size)) for count in counts]
    pages = sum(map(len, needed)) + 1
    table = shuffled_table(needed, pages, generator)
    slots = torch.cat([slots_of(row, page_size, torch.arange(count)) for row, count in zip(table, counts, strict=True)])
    if format in PACKED:
        raw = torch.full((pages, page_size, PACKED[format]), 255, dtype=torch.uint8)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PAGEFOLD_BACKEND", "cpu")  # the quickest writer
            keys = draw(len(slots), 1, dim) * 2.0 ** draw(len(slots), 1, 1).sign()
            pf.append(pf.Cache.packed(raw, format), keys.to(BF16), None, slots)
        cache = pf.Cache.packed(raw.to(device), format)
    else:
        sides = torch.full((2, pages * page_size, kv_heads, dim + 16), math.nan)
        sides[:, slots, :, :dim] = draw(2, len(slots), kv_heads, dim)
        if options["score"] == "bounds":
            sides = sides.sort(0).values
        lows, highs = sides.unflatten(1, (pages, page_size)).to(format or dtype).to(device)[..., :dim]
        cache = pf.Cache(lows, highs if options["score"] == "bounds" else lows, k_scale=format and 0.5)
    tokens = sum(query_len for query_len, _ in requests)
    fused = torch.full((tokens + 1, heads, dim + 16), math.nan)
    fused[:tokens, :, :-15] = draw(tokens, heads, dim + 1)
    q, weights = fused.to(dtype).to(device)[..., :dim], fused.to(device)[..., dim] if weighted else None
    return {"q": q, "cache": cache, "batch": batch_of(requests, table, device), "k": k, "weights": weights} | options


def check(call, **more):
    assert_same_bits(pf.indexer.top_blocks(**call, **more), reference.top_blocks(**call))


def picks(keys, device, tokens=1, *, k, **options):
    """Of the last tokens of a request whose keys are these numbers, or pairs of bounds, for the queries 1 and -1."""
    sides = torch.tensor(keys, device=device, dtype=torch.float32).view(1, len(keys), 1, -1)
    length = options.pop("length", len(keys))
    batch = batch_of([(tokens, length)], indices([[0]]), device)
    q = torch.tensor([[1.0], [-1]], device=device).expand(tokens, 2, 1)
    arguments = q, pf.Cache(sides[..., :1], sides[..., -1:]), batch, k
    ids = pf.indexer.top_blocks(*arguments, groups=2, **options)
    assert_same_bits(ids, reference.top_blocks(*arguments, groups=2, **options))
    return ids.tolist()


@on_builders("backend")
def test_worked_examples(backend):
    keys, device = [1, 2, 7, -9, 3, 3, 0, 8], backend.device
    assert picks(keys, device, 2, k=1, block_size=2, score="max") == [[[1], [1]], [[3], [1]]]
    assert picks(keys, device, k=2, block_size=2, score="max", first_blocks=1) == [[[0, 3], [0, 1]]]
    pooled = {"length": 16, "block_size": 4, "score": "relu"}
    assert picks([1, -2, 5, 9], device, 2, k=2, **pooled) == [[[0, 2], [0, 1]], [[2, 3], [0, 1]]]
    assert picks([1, -2, 5, -9], device, 2, k=2, last_blocks=1, **pooled) == [[[2, 3], [1, 3]]] * 2
    assert picks([[-1, 4], [-3, -2], [5, 6]], device, k=1, length=7, block_size=2, score="bounds") == [[[2], [1]]]


@on_builders("backend")
@pytest.mark.filterwarnings("ignore:.* encountered")  # the interpreter's
def test_nan_beats_numbers_but_neither_forced_blocks_nor_causality(backend):
    keys, options = [1, 2, 7, -9, 3, math.nan], {"block_size": 2, "score": "max"}
    assert picks(keys, backend.device, 2, k=1, **options) == [[[1], [1]], [[2], [2]]]
    assert picks([math.nan, 0, 9, 9, 1, 1], backend.device, k=1, last_blocks=1, **options) == [[[2], [2]]]
    pooled = {"k": 1, "length": 6, "block_size": 2}
    assert picks([9, math.nan, -9], backend.device, score="relu", **pooled) == [[[1], [1]]]
    assert picks([[-9, 9], [math.nan, 0], [-9, 9]], backend.device, score="bounds", **pooled) == [[[1], [1]]]


@on_builders("backend")
@pytest.mark.parametrize("score", ["max", "relu"])
def test_of_equal_scores_the_earlier_block_wins(backend, score):
    options = {"k": 4, "block_size": 1, "score": score, "last_blocks": 1}
    assert picks([0, 2, 0, 2, 2, 2, 0, 0], backend.device, **options) == [
        [[1, 3, 4, 7], [0, 1, 2, 7] if score == "relu" else [0, 2, 6, 7]]
    ]


@on_builders("backend")
@pytest.mark.parametrize("requests", [[], [(0, 9)], [(3, 1)]], ids=["none", "idle", "padded"])
def test_tokens_that_see_nothing_get_no_blocks(backend, requests):
    """`q` has a row of NaN past the batch's last token."""
    call = make_call([(3, 40)], backend.device, 2, score="max", block_size=4, heads=2, groups=2, dim=16, last_blocks=1)
    call["batch"] = batch_of(requests, call["batch"].page_table[: len(requests)], backend.device)
    ids = pf.indexer.top_blocks(**call)
    assert ids.shape == (4, 2, 2) and (ids >= 0).nonzero().tolist() == ([[2, 0, 0], [2, 1, 0]] * (requests == [(3, 1)]))


@on_builders("backend")
@pytest.mark.parametrize("name", SHAPES)
def test_each_models_shape(backend, name, monkeypatch):
    """A step of decodes, one of drafts, and one with a prefill, which Triton gives three tiles."""
    if backend.interpreted:
        monkeypatch.setattr(tuning, "gpu_of", lambda _: tuning.Gpu(90, 1, 227 * 1024))
    size, on_gpu = SHAPES[name]["block_size"], backend.device == "cuda"
    blocks, new, k = (1100, 300, 16) if on_gpu else (4, 1 + 64 // SHAPES[name]["heads"], 3)
    decodes, drafts = [(1, blocks * size), (0, 9), (1, 2)], [(3, blocks * size - 1), (2, 3 * k * size + 1)]
    prefill = [(1, (k + 1) * size + 1), (new, blocks * size + 3)]
    for requests in [decodes, prefill[1:]] if backend.interpreted else [decodes, drafts, prefill]:
        call = make_call(requests, backend.device, k, **SHAPES[name])
        check(call)
        if on_gpu:
            check(call, fp8_arithmetic=True)


@seeded(cpu=24, triton=4)
def test_random_steps(backend, seed, monkeypatch):
    rng, score = random.Random(seed), ("max", "relu", "max", "bounds")[seed % 4]
    longest, most_new = (90, 5) if backend.interpreted else (3500, 20)
    size = rng.choice([1, 3, 4, 32, 200] if longest > 200 else [3, 4, 20])
    requests = [(rng.randint(0, most_new), rng.choice([0, 3, 4 * size, rng.randint(1, longest)])) for _ in range(2)]
    requests.insert(rng.randint(0, 2), (rng.randint(1, most_new), longest))
    kv_heads, shared, k = rng.choice([1, 1, 2]), rng.choice([1, 2, 3]), rng.choice([2, 3, 24][: 2 + (longest > 200)])
    options = {"kv_heads": kv_heads, "groups": kv_heads * shared, "heads": kv_heads * shared * rng.choice([1, 3, 5])}
    options |= {"first_blocks": rng.choice([0, 1]), "last_blocks": rng.choice([0, 1]), "dim": rng.choice([5, 64])}
    options |= {"dtype": rng.choice([BF16, torch.float16, torch.float32]), "page_size": rng.choice([1, 7, 64])}
    if score != "bounds" and (format := rng.choice([None, E4M3, *PACKED][: 4 // kv_heads])):
        options |= {"format": format, "dim": 128}
    weighted = score != "max" and rng.random() < 0.7
    monkeypatch.setitem(_run._SCORES_AT_ONCE, backend.device, rng.choice([5 * longest, 2**22]))
    check(make_call(requests, backend.device, k, score=score, block_size=size, weighted=weighted, **options))


@on_builders("backend")
def test_blocks_are_forced_in_rows_longer_than_a_kernels_lanes(backend, monkeypatch):
    if backend.interpreted:
        monkeypatch.setattr("pagefold._backends.triton.indices.best_entries._MOST_LANES", 32)
    length = 2 * (70 if backend.interpreted else 9002) + 1
    options = {"score": "relu", "block_size": 2, "first_blocks": 2, "last_blocks": 3}
    check(make_call([(2, length)], backend.device, 8, heads=2, dim=16, page_size=64, **options))


@on_builders("backend")
@pytest.mark.filterwarnings("ignore:.* encountered")  # the interpreter's
def test_small_elements_of_a_query_count_beside_fp8_keys(backend):
    """The keys ignore the large element."""
    call = make_call([(3, 40)], backend.device, 3, score="max", block_size=4, heads=4, groups=2, format=E4M3)
    call["cache"].k[..., 0] = 0
    call["q"][1, 2, 0] = 2.0**50
    check(call)


def test_the_maximum_keeps_a_score_for_each_block_and_reads_keys_once(monkeypatch):
    runs = []
    monkeypatch.setattr("pagefold._backends.cpu.scores.run", lambda call: runs.append(call.scores))
    monkeypatch.setattr(_run._Step, "pick", lambda *_: None)
    cache, q = pf.Cache.latent(torch.zeros(1, 128, 1), 1), torch.zeros(2048, 4, 1)
    batch = pf.Batch(indices([0, 2048]), indices([2**17]), indices([[0] * 1024]))
    pf.indexer.top_blocks(q, cache, batch, 16, block_size=128, score="max", groups=4)
    assert [run.shape for run in runs] == [(4096, 1024)] * 2 and runs[0].untyped_storage().nbytes() == 2**24


@on_builders("backend")
@pytest.mark.parametrize(("format", "block_size"), [(BF16, 4), ("int8_per_token", 12)], ids=str)
def test_bounds_follow_chunks_and_rejected_drafts(backend, format, block_size):
    """Blocks of 12 cross pages, and have a table of their own. Keys 10 to 12 are a draft, and are written again."""
    device, generator = backend.device, torch.Generator().manual_seed(0)
    table = indices([[3, 0, 2, 1]], device)
    own = {"bounds_table": indices([[1]], device)} if block_size == 12 else {}
    cache = pf.Cache.zeros((4, 8, 1, 16), format, device=device)
    bounds = pf.Cache(*torch.full((2, 4, 2, 1, 16), math.nan, device=device))
    slots = slots_of(table[0], 8, torch.arange(27, device=device))
    for first, end in [(0, 13), (10, 27)]:
        keys = torch.randn(end - first, 1, 16, generator=generator).to(device, BF16)
        pf.append(cache, keys, -keys, slots[first:end])
        batch = batch_of([(end - first, end)], table, device)
        pf.indexer.update_bounds(bounds, cache, batch, block_size=block_size, tokens=end - first + 1, **own)
    blocks = reference.read(cache, slots[:24])[0].float().unflatten(0, (-1, block_size))
    written = slots_of(own.get("bounds_table", table)[0], 2, torch.arange(len(blocks), device=device))
    for side, expected in zip((bounds.k, bounds.v), blocks.aminmax(dim=1), strict=True):
        assert torch.equal(side.flatten(0, 1)[written], expected) and (~side.isnan()).sum() == expected.numel()


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bounds_may_lie_beside_their_cache_but_not_in_it(compiles):
    pool, batch = torch.randn(2, 2, 10, 1, 16), batch_of([(8, 8)], indices([[1]]), "cpu")
    cache, before = pf.Cache(*pool[:, :, :8]), pool.clone()

    def update(bounds):
        pf.indexer.update_bounds(bounds, cache, batch, block_size=4, tokens=8)

    run = torch.compile(update, fullgraph=True, backend="aot_eager") if compiles else update
    with pytest.raises(ValueError, match=r"^bounds\.k is written but shares memory with cache\.k"):
        run(pf.Cache(*pool[:, :, 7:9]))
    assert torch.equal(pool, before)
    run(pf.Cache(*pool[:, :, 8:]))
    before[:, 1, 8:] = torch.stack(cache.k[1].unflatten(0, (2, 4)).aminmax(dim=1))
    assert torch.equal(pool, before)


def quest_layer(device):
    """From `q` to the ids, with bounds that are made on the way."""
    call = make_call([(30, 30), (0, 9), (13, 13)], device, 3, score="max", block_size=4, heads=4, kv_heads=2, dim=16)
    cache, batch = call["cache"], call["batch"]
    bounds = pf.Cache.zeros((len(cache.k), 4, 2, 16), BF16, device=device)

    def layer(q):
        pf.indexer.update_bounds(bounds, cache, batch, block_size=4, tokens=q.shape[0])
        by_bounds = pf.indexer.top_blocks(q, bounds, batch, 3, block_size=4, score="bounds", last_blocks=1)
        return by_bounds, pf.indexer.top_blocks(q, cache, batch, 3, block_size=4, score="max", groups=4)

    return layer, call["q"], bounds, batch


def test_a_layer_compiles_as_one_graph(device):
    layer, q, _, _ = quest_layer(device)
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(q), quest_layer(device)[0](q))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths_and_nothing_syncs():
    layer, q, bounds, batch = quest_layer("cuda")
    layer(q)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(q)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ids = layer(q)
    for offsets, lengths in [([0, 30, 30, 43], [30, 9, 13]), ([0, 21, 21, 26], [21, 0, 5])]:
        batch.query_offsets.copy_(torch.tensor(offsets))
        batch.seq_lens.copy_(torch.tensor(lengths))
        bounds.v.zero_()
        graph.replay()
        assert_same_bits(ids, layer(q))


@on_builders("unchecked")
def test_a_bad_request_gets_no_blocks_and_is_reported(unchecked):
    call = make_call([(2, 40), (2, 40)], unchecked.device, 2, score="max", block_size=8, heads=2, groups=2, dim=16)
    expected = reference.top_blocks(**call)
    expected[:2] = -1
    call["batch"].page_table[0, 1] = 2**30
    assert_same_bits(pf.indexer.top_blocks(**call), expected)
    assert "page_table" in pending_fault()
    call["batch"].query_offsets[1] = -(2**31)
    assert pf.indexer.top_blocks(**call).max() < 5 and pending_fault()


def test_bad_arguments():
    good = make_call([(2, 20)], "cpu", 4, score="relu", block_size=4, heads=6, kv_heads=2, weighted=True)
    q, keys, batch = good["q"], good["cache"].k, good["batch"]
    fp8 = keys.to(E4M3)
    for change, message in [
        ({"score": "mean"}, "score='mean': pass one of"),
        ({"score": "max"}, "weights is a tensor but score='max'"),
        ({"score": "bounds", "cache": pf.Cache.latent(keys[:, :, 0], 128)}, r"pass a Cache\(lows, highs\)"),
        ({"score": "bounds", "cache": pf.Cache(fp8, fp8)}, r"pass a Cache\(lows, highs\)"),
        ({"cache": pf.Cache(fp8, fp8, k_scale=torch.tensor([1.0, -1]))}, r"k_scale\[1\] is -1"),
        ({"groups": 4}, "groups=4: pass a divisor"),
        ({"groups": 3}, "groups=3: pass a divisor"),
        ({"groups": 0}, "groups=0"),
        ({"q": q[..., :64]}, "q has head size 64"),
        ({"weights": good["weights"][:, :2]}, "weights has shape"),
        ({"k": 0}, "k=0"),
        ({"fp8_arithmetic": "no"}, "fp8_arithmetic='no': pass True or False"),
        ({"block_size": 0}, "block_size=0"),
        ({"last_blocks": -1}, "last_blocks=-1"),
        ({"first_blocks": 2, "last_blocks": 3}, "k=4 counts first_blocks=2 and last_blocks=3"),
        ({"batch": replace(batch, first_key=indices([1]))}, "batch has first_key"),
        ({"batch": replace(batch, page_table=indices([[9]]))}, r"page_table\[0, 0\] is 9"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pf.indexer.top_blocks(**good | change)

    cache, batch = pf.Cache.zeros((2, 32, 2, 16), BF16), replace(batch, page_table=indices([[1]]))
    good = {"bounds": pf.Cache.zeros((2, 8, 2, 16), BF16), "cache": cache, "batch": batch, "block_size": 4, "tokens": 2}
    for change, message in [
        ({"bounds": pf.Cache.zeros((2, 8, 2, 16), E4M3)}, r"bounds is .* pass a Cache\(lows, highs\)"),
        ({"bounds": pf.Cache.zeros((2, 8, 1, 16), BF16)}, "bounds of its keys' shape"),
        ({"bounds": pf.Cache.zeros((1, 8, 2, 16), BF16)}, "give it 2 pages"),
        ({"block_size": 2}, "or pass a bounds_table"),
        ({"bounds_table": indices([[0], [1]])}, "bounds_table has shape"),
        ({"bounds_table": indices([[-1]])}, r"bounds_table\[0, 0\] is -1"),
        ({"bounds": pf.Cache(*[good["bounds"].k] * 2)}, r"bounds\.v is written but shares memory with bounds\.k"),
        ({"bounds": pf.Cache(*torch.zeros((2, 2, 8, 2, 16), requires_grad=True))}, "bounds has requires_grad"),
        ({"tokens": 1}, "query_offsets holds 2 tokens"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pf.indexer.update_bounds(**good | change)
