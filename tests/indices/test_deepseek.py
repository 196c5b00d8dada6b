"""`compat.deepseek_v4` and `compat.deepseek_v41`: worked examples and brute force."""

import copy
import inspect
import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cases import Guarded, Target, indices
from support.deepseek_steps import STALE, Request, Step, padded, random_picks, random_step
from support.index_tensors import on_builders, placer, seeded

import pagefold as pf
from pagefold.compat import deepseek_v4 as v4
from pagefold.compat import deepseek_v41 as v41
from pagefold.compat._deepseek.buffers import Buffers

UNUSED = 2**30  # an entry that no table holds

EXAMPLE_A = Step([Request(6, 8, [5, 2], spans=[(3, 6)])], window=2, page_size=4, image=4)
EXAMPLE_B = Step(
    [Request(1, 7, [3, 8], [5, 9]), Request(3, 10, [STALE, 1, 4], [2, 7, 3], replay=6), Request(2, 3, [7], [4])],
    window=4,
    page_size=4,
)
PICKS_B = [[2, 0], [1, 3], [3, 0], [4, 1], [0, -1], [0, -1]]


def batch_of(step, place):
    return place(step.offsets), place(step.column("seq_len"))


def owners_of(step, place):
    return place([token.number or 0 for token in step.tokens])


def valid_of(step, place):
    return place([token.valid for token in step.tokens], dtype=torch.bool)


def reach_of(step, place):
    return [place([step.reach(token)[side] for token in step.tokens]) for side in (0, 1)]


def build(step, place, version=v4, builder=None, **options):
    builder = builder or version.SparseSWAMetadataBuilder(
        step.window, step.page_size, 64, 48, step.image, step.threshold
    )
    options.setdefault("mm_req_doc_ranges", dict(enumerate(step.column("spans"))))
    if any(step.column("replay")):
        options["replay_start"] = place(step.column("replay"))
    return builder.build(*batch_of(step, place), place(step.column("table")), place(step.own_slots()), **options)


def assert_rows(result, rows, width, lens=None):
    assert result[0].dtype == result[1].dtype == torch.int32 and result[0].shape[-1] == width
    assert result[0].flatten(0, -2).tolist() == [padded(row, width) for row in rows]
    assert result[1].tolist() == (list(map(len, rows)) if lens is None else lens)


@on_builders("backend")
def test_an_image_wider_than_the_window(backend):
    result = build(EXAMPLE_A, placer(backend.device))
    assert result.prefill_left_visible.tolist() == [0, 0, 1, 2, 3, 0]
    assert result.prefill_right_visible.tolist() == [0, 3, 2, 1, 0, 0]
    assert result.prefill_swa_lens.tolist() == [2, 5, 4, 4, 4, 2]
    assert result.prefill_swa_indices[[1, 4]].tolist() == [[[22, 23, 8, 9, 10, -1]], [[23, 8, 9, 10, -1, -1]]]
    assert (result.decode_swa_indices.shape, result.decode_swa_lens.shape) == ((0, 1, 2), (0,))


def test_images_are_causal_in_v41():
    builder = pf.compat.deepseek_v41.SparseSWAMetadataBuilder(2, 4, 64, 48, max_image_tokens=4)
    result = build(EXAMPLE_A, placer("cpu"), builder=builder)
    assert builder.max_image_tokens == 0 and result.prefill_left_visible is None
    assert result.prefill_swa_indices[1].tolist() == [[22, 23]]
    assert "left_visible" in inspect.signature(v4.combine_topk_swa_indices).parameters
    assert "left_visible" not in inspect.signature(v41.combine_topk_swa_indices).parameters


@on_builders("backend")
def test_a_replaying_step_from_metadata_to_rows(backend):
    step, place = EXAMPLE_B, placer(backend.device)
    result, picks, entry_table = build(step, place, v41), place(PICKS_B), place(step.column("entry_table"))
    offsets, seq_lens = batch_of(step, place)
    assert result.prefill_gather_lens.tolist() == [4, 3]
    combined = v41.combine_topk_swa_indices(
        picks[1:], offsets[1:], seq_lens[1:], result.prefill_gather_lens, 4, 2, 2, 11, 5
    )
    assert_rows(combined, [[1, 3, 5, 6], [3, 0, 5, 6, 7], [4, 1, 5, 6, 7, 8], [11, 16, 17], [11, 16, 17, 18]], 128)

    batch = (offsets, seq_lens, result.token_to_req_indices, result.block_table, 4, entry_table, 2)
    decodes, valid = (result.decode_swa_indices[:, 0], picks[:1], None), result.is_valid_token
    mixed = v41.build_flashinfer_mixed_sparse_indices(
        *decodes, picks[1:], *batch, 4, 2, 2, True, valid, replay_start=result.replay_start
    )
    rows = [[15, 32, 33, 34, 18, 10], [6, 7, -1, -1, 5, 15], [6, 7, 16, -1, 15, 4], [6, 7, 16, 17, 6, 5]]
    assert_rows(mixed, [*rows, [28, 29, -1, -1, 8], [28, 29, 30, -1, 8]], 8, [6, 6, 6, 6, 5, 5])
    written = v41.get_compressed_slot_mapping(6, result.slot_mapping, offsets, seq_lens, entry_table, 2, 2)
    assert written.dtype == torch.int64 and written.tolist() == [-1, 15, -1, 6, 8, -1]


def chunk_plan(query_lens, seq_lens, *options):
    step = Step([Request(q, n, [0] * n) for q, n in zip(query_lens, seq_lens, strict=True)], 4, 1)
    return build(step, placer("cpu"), builder=v4.SparseSWAMetadataBuilder(4, 1, 32, 16)).get_prefill_chunk_plan(
        *options
    )


def test_chunks_fill_their_budget():
    lengths = [4, 5, 2, 3], [30, 5, 12, 3]
    assert chunk_plan(*lengths, 2, 1) == [(0, 1, 15, 22), (1, 4, 6, 11)]
    assert chunk_plan(*lengths, 2, 4) == [(0, 4, 15, 22)]
    assert chunk_plan(*lengths, 1, 1) == chunk_plan(*lengths, 0, 1) == [(0, 2, 0, 7), (2, 4, 0, 5)]
    assert chunk_plan(*lengths, 2, 1, False) == [(0, 2, 0, 7), (2, 4, 0, 5)]
    assert chunk_plan(*lengths, 1, 1, True) == [(0, 1, 30, 37), (1, 4, 12, 17)]
    assert chunk_plan([1, 2], [9, 90], 2, 1) == [(0, 1, 45, 50)]  # beyond the budget, and counted from the prefills
    assert chunk_plan([1, 1], [9, 9], 2, 1) == []


@seeded(cpu=200, triton=8)
def test_the_builder_on_random_steps(backend, seed):
    step, place = random_step(seed), placer(backend.device, unusual=seed % 8 == 5)
    result, split = build(step, place), step.decode_tokens
    assert (result.num_decodes, result.num_prefills) == (step.decodes, len(step.requests) - step.decodes)
    assert (result.num_decode_tokens, result.num_prefill_tokens) == (split, len(step.tokens) - split)
    assert result.token_to_req_indices.tolist() == [token.number or 0 for token in step.tokens]
    assert result.is_valid_token.tolist() == [token.valid for token in step.tokens]
    assert result.replay_start.tolist() == step.column("replay")
    rows = [step.window_slots(token) for token in step.tokens]
    assert_rows((result.decode_swa_indices, result.decode_swa_lens), rows[:split], step.window)
    if not result.num_prefills:
        assert result.prefill_swa_indices is result.prefill_gather_lens is result.prefill_left_visible is None
        return
    assert_rows((result.prefill_swa_indices, result.prefill_swa_lens), rows[split:], step.window + step.image)
    assert result.prefill_gather_lens.tolist() == step.gather_lens()[step.decodes :]
    assert result.prefill_seq_lens.tolist() == step.column("seq_len")[step.decodes :]
    for side, expected in zip(
        (result.prefill_left_visible, result.prefill_right_visible), reach_of(step, place), strict=True
    ):
        if step.image and any(step.column("spans")):
            assert side[split:].tolist() == expected[split:].tolist()
        else:
            assert side is None


@on_builders("backend")
def test_draft_blocks_see_a_whole_window_and_each_other_whatever_the_replay(backend):
    step = Step([Request(3, 9, [1, 2, 3], replay=5), Request(2, 3, [7])], 4, 4, padding={1}, spare_tokens=1)
    builder = v4.SparseSWAMetadataBuilder(4, 4, 64, 48, num_speculative_tokens=2)
    result = build(step, placer(backend.device), builder=builder, causal=False)
    block = [6, 7, 8, 9, 10, 11, 12]
    assert (result.num_decodes, result.decode_swa_width, result.max_decode_query_len) == (2, 64, 3)
    assert_rows((result.decode_swa_indices, result.decode_swa_lens), [block, [], block, *[[28, 29, 30]] * 2, []], 64)


@on_builders("backend")
def test_many_requests_are_searched(backend):
    rng, place = random.Random(0), placer(backend.device)
    query_lens = [rng.choice([0] * (250 if backend.interpreted else 9) + [1, 2]) for _ in range(1100)]
    step = Step([Request(q, 3, [number], [number]) for number, q in enumerate(query_lens)], 4, 4, threshold=2)
    batch, tokens = batch_of(step, place), len(step.tokens)
    result = build(step, place, builder=v4.SparseSWAMetadataBuilder(4, 4, 64, tokens, 0, 2))
    assert result.token_to_req_indices.tolist() == [token.number for token in step.tokens]
    assert result.replay_start.tolist() == [0] * 1100
    rows, _ = v4.combine_topk_swa_indices(place([], tokens, 0), *batch, batch[1], 4, 0, 0, 3, 0)
    assert rows[:, 0].tolist() == [3 * token.number for token in step.tokens]


def test_a_draft_block_that_fills_its_row_may_come_before_a_prefill():
    builder = v41.SparseSWAMetadataBuilder(60, 64, 128, 16, num_speculative_tokens=4)
    batch = indices([0, 4, 10]), indices([64, 6]), indices([[1], [2]])
    result = builder.build(*batch, indices([0] * 10), causal=False, seq_lens_cpu=indices([70, 6]))
    assert result.decode_swa_indices[:, 0].tolist() == [[*range(64, 128)]] * 4
    assert result.prefill_swa_lens.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_builder_keeps_its_arguments_and_its_addresses():
    builder, place = v4.SparseSWAMetadataBuilder(4, 4, 64, 48, 5, 1, 0), placer("cpu")
    names = inspect.signature(v4.SparseSWAMetadataBuilder).parameters
    assert [getattr(builder, name) for name in names] == [4, 4, 64, 48, 5, 1, 0]
    with torch.inference_mode():
        first = build(EXAMPLE_B, place, builder=builder)
    second = build(Step([Request(1, 2, [9])] * 2, 4, 4), place, builder=builder)
    for name in ("decode_swa_indices", "decode_swa_lens", "is_valid_token", "token_to_req_indices"):
        assert getattr(first, name).data_ptr() == getattr(second, name).data_ptr()
    assert first.decode_swa_indices.tolist() == [[[36, 37, -1, -1]]]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda builder: pickle.loads(pickle.dumps(builder))])
def test_a_copy_of_a_builder_has_buffers_of_its_own(device, duplicate):
    builder, place = v4.SparseSWAMetadataBuilder(4, 4, 64, 48), placer(device)
    first = build(EXAMPLE_B, place, builder=builder)
    second = build(Step([Request(1, 2, [9])], 4, 4), place, builder=duplicate(builder))
    assert first.decode_swa_indices.tolist() == [[[15, 32, 33, 34]]]
    assert second.decode_swa_indices.tolist() == [[[36, 37, -1, -1]]]


def test_on_the_cpu_each_thread_has_buffers_of_its_own():
    builder, place = v4.SparseSWAMetadataBuilder(4, 4, 64, 48), placer("cpu")
    first = build(EXAMPLE_B, place, builder=builder)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(build, Step([Request(1, 2, [9])], 4, 4), place, builder=builder).result()
    assert first.decode_swa_indices.tolist() == [[[15, 32, 33, 34]]]
    assert second.decode_swa_indices.tolist() == [[[36, 37, -1, -1]]]


def test_buffers_serve_one_build_at_a_time(device):
    buffers = Buffers(torch.empty(0, device=device).device, 4)
    with buffers, pytest.raises(ValueError, match=r"^another thread is in this builder's build"), buffers:
        pass
    with buffers:
        assert buffers.rows("again", 2).tolist() == [0, 0]


def images_of(spans, tokens, place):
    builder = v4.SparseSWAMetadataBuilder(1, tokens + 3, tokens + 3, tokens, max_image_tokens=8)
    batch = (place([0, tokens]), place([tokens + 3]), place([[0]]), place([0] * tokens))
    built = builder.build(*batch, mm_req_doc_ranges={0: spans})
    return built.prefill_left_visible.tolist(), built.prefill_right_visible.tolist()


@on_builders("backend")
@pytest.mark.parametrize("seed", range(2))
def test_of_many_spans_in_any_order_the_last_wins(backend, monkeypatch, seed):
    monkeypatch.setattr("pagefold._backends.triton.indices.images.FEW_SPANS", 4)
    rng, tokens = random.Random(seed), 13 if backend.interpreted else 777
    starts = [rng.randrange(3, tokens + 3) for _ in range(tokens // 2)]
    spans = [(0, 2), *((start, min(start + rng.randrange(7), tokens + 2)) for start in starts), (tokens + 3, 9999)]
    step = Step([Request(tokens, tokens + 3, [], spans=spans)], 1, 1, image=8)
    expected = [step.reach(token) for token in step.tokens]
    assert [*zip(*images_of(spans, tokens, placer(backend.device)), strict=True)] == expected


def nested_images(tokens, device):
    """Runs the image kernel on one prompt with a span around every pair of its tokens, the shortest last."""
    place, half = placer(device), torch.arange(tokens // 2)
    left, right, owners = (place(torch.zeros(tokens)) for _ in range(3))
    spans, batch = map(place, ([0, len(half)], half, tokens - 1 - half)), (place([0, tokens]), place([tokens]))
    v4._compute_image_visibility_kernel[(tokens,)](left, right, *spans, *batch, owners, tokens, 0)
    assert torch.equal(left.cpu(), torch.cat([half * 0, 2 * half + 1]).int()) and torch.equal(right, left.flip(0))


def test_a_million_tokens_in_half_a_million_spans(device):
    """Trying each span for each token would take hours."""
    nested_images(2**20, device)


@pytest.mark.parametrize("unchecked", [Target("interpreter", "triton", "cpu")], indirect=True)
def test_tritons_loads_grow_as_the_tokens_and_spans_do(unchecked, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    counts, load = [], InterpreterBuilder.create_masked_load

    def counted(self, pointers, *others, **options):
        counts[-1] += pointers.data.size
        return load(self, pointers, *others, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    for tokens in (256, 1024):
        counts.append(0)
        nested_images(tokens, "cpu")
    assert 3 * counts[0] < counts[1] <= 4 * counts[0]


@seeded(cpu=100, triton=4)
def test_the_kernels_write_only_their_tokens(backend, seed):
    step, place = random_step(seed), placer(backend.device, unusual=seed % 8 == 2)
    first, count, width = step.decode_tokens, len(step.tokens) - step.decode_tokens, step.window + step.image
    batch, spans = (*batch_of(step, place), owners_of(step, place)), step.column("spans")
    sides = [place([99] * (len(step.tokens) + 1)) for _ in range(2)]
    bounds = [place([span[side] for span in itertools.chain(*spans)]) for side in (0, 1)]
    span_offsets = place([0, *itertools.accumulate(map(len, spans))])
    v4._compute_image_visibility_kernel[(count,)](*sides, span_offsets, *bounds, *batch, step.image, token_offset=first)
    for side, expected in zip(sides, reach_of(step, place), strict=True):
        assert side.tolist() == [99] * first + expected[first:].tolist() + [99]

    out = Guarded(torch.full((count + 1, 1, width + 1), 99, dtype=torch.int32, device=backend.device))
    lens, table = place([99] * (count + 1)), place(step.column("table"))
    v41._compute_swa_indices_and_lens_kernel[(count,)](
        *(out.view, out.view.stride(0), lens, step.window, width),
        *(sides if step.image else (lens, lens)),
        *(*batch, valid_of(step, place), table, table.stride(0), step.page_size, place(step.column("replay"))),
        token_offset=first,
        HAS_IMAGE=step.image > 0,
        TRITON_BLOCK_SIZE=1024,
    )
    rows = [step.window_slots(token) for token in step.tokens[first:]]
    assert out.view[:, 0].tolist() == [[*padded(row, width), 99] for row in rows] + [[99] * (width + 1)]
    assert lens.tolist() == [*map(len, rows), 99]
    out.assert_intact()


@seeded(cpu=100, triton=4)
def test_entries_become_slots_and_padding_reads_no_table(backend, seed):
    step, place = random_step(seed), placer(backend.device, unusual=seed % 8 == 2)
    picks, width = random_picks(step, seed, step.topk), step.topk
    rows = [padded(row, width) if t.valid else [UNUSED] * width for row, t in zip(picks, step.tokens, strict=True)]
    table, size = place(step.column("entry_table")), step.entry_page_size
    result = v4.compute_global_topk_indices_and_lens(
        place(rows, len(rows), width), owners_of(step, place), table, size, valid_of(step, place)
    )
    expected = [[step.entry_slot(t, e) for e in row] * t.valid for row, t in zip(picks, step.tokens, strict=True)]
    assert_rows(result, expected, width, [sum(slot >= 0 for slot in row) for row in expected])

    ratio, tokens = step.ratio or 3, len(step.tokens)
    out = place([99] * (tokens + 2))
    slots = v4.get_compressed_slot_mapping(
        tokens, place([*step.own_slots(), 5]), *batch_of(step, place), table, size, ratio, out=out
    )
    completing = [token.valid and token.position % ratio == ratio - 1 for token in step.tokens]
    expected = [
        step.entry_slot(t, t.position // ratio) if c else -1 for t, c in zip(step.tokens, completing, strict=True)
    ]
    assert slots.tolist() == expected and out.tolist() == [*expected, -1, -1]


@on_builders("backend")
def test_a_rank_numbers_only_its_own_entries(backend):
    place, owned = placer(backend.device), [position // 4 % 2 == 1 for position in range(16)]
    own_slots = place([0 if mine else -1 for mine in owned])
    slots = v4.get_compressed_slot_mapping(
        16, own_slots, place([0, 16]), place([16]), place([[2**30, 3]]), 2, 2, None, 2, 4
    )
    assert {p: slot for p, slot in enumerate(slots.tolist()) if slot != -1} == {5: 2**31, 7: 2**31 + 1, 13: 6, 15: 7}


@seeded(cpu=200, triton=8)
def test_combined_rows_on_random_steps(backend, seed):
    step, place = random_step(seed), placer(backend.device, unusual=seed % 8 == 5)
    first, tokens = step.decodes, step.tokens[step.offsets[step.decodes] :]
    picks, gather_lens = random_picks(step, seed, step.topk)[step.offsets[first] :], step.gather_lens()
    entries = max(step.column("seq_len")) // step.ratio if step.ratio else 0
    size, expected = entries + max(gather_lens), []
    for token, row in zip(tokens, picks, strict=True):
        if token.number is None:
            expected.append([])
            continue
        request, base = step.requests[token.number], (token.number - first) * size
        gathered = range(request.seq_len - gather_lens[token.number], request.seq_len)
        window = [base + entries + gathered.index(key) for key in step.keys(token)]
        expected.append([-1 if entry < 0 else base + entry for entry in row] + window)

    offsets, seq_lens = batch_of(step, place)
    candidates = place([padded(row, step.topk, UNUSED) for row in picks], len(picks), step.topk)
    arguments = (candidates, offsets[first:], seq_lens[first:], place(gather_lens[first:]))
    arguments += (step.window, step.ratio, step.topk, size, entries)
    visibility = [side[step.offsets[first] :] for side in reach_of(step, place)]
    assert_rows(v4.combine_topk_swa_indices(*arguments, None, *visibility, step.image), expected, 128)
    if not step.image:
        out = [Guarded(torch.full((len(tokens) + 1, *row), 99).to(backend.device, torch.int32)) for row in ([21], [])]
        result = v41.combine_topk_swa_indices(*arguments, out=(out[0].view, out[1].view))
        assert result[0] is out[0].view and result[1] is out[1].view
        assert_rows(result, [*expected, []], 21)
        for guard in out:
            guard.assert_intact()


@on_builders("backend")
@pytest.mark.parametrize("version", [v4, v41], ids=["v4", "v41"])
def test_both_versions_combine_by_the_same_rules(backend, version):
    place = placer(backend.device)
    picks, batch = place([[0, 1], [-5, 900]]), (place([7, 8, 9]), place([0, 9]), place([1, 2]))
    # Request 0 stands before position 0, as in a warm-up. Request 1 has gathered less than its window.
    assert_rows(version.combine_topk_swa_indices(picks, *batch, 4, 2, 2, 10, 4), [[], [-1, 910, 14, 15]], 128)
    assert_rows(version.combine_topk_swa_indices(picks, *batch, 4, 0, 2, 10, 4), [[], [14, 15]], 128)


@seeded(cpu=400, triton=12)
def test_mixed_rows_on_random_steps(backend, seed):
    rng, is_v4 = random.Random(seed), seed % 3 > 0
    step, place = random_step(seed, images=is_v4, replay=not is_v4), placer(backend.device)
    split, window, causal = step.decode_tokens, step.window, rng.random() < 0.5
    given_width, mode = window + 4 * (not causal), rng.choice(["none", "local", "local", "global", "counted"])
    decode_width, prefill_width = (mode != "none") * (step.topk + 4), rng.choice([step.topk] * 3 + [0])
    spans = rng.choice([(None, None), (step.page_size + 3, step.entry_page_size * 2)])
    visible = is_v4 and (step.image > 0 or rng.random() < 0.5)
    columns = given_width + step.image

    def respaced(slots, size, span):
        return [slot if slot < 0 else slot // size * (span or size) + slot % size for slot in slots]

    given_windows, given_picks, given_lens, expected, lens = [], [], [], [], []
    for index, (token, picks) in enumerate(zip(step.tokens, random_picks(step, seed, step.topk), strict=True)):
        if index < split:
            keys = step.window_slots(token, causal)
            slots = [step.entry_slot(token, entry) for entry in picks[:decode_width]] * token.valid
            given_windows.append(padded(keys, given_width))
            given_picks.append(padded(picks[:decode_width] if mode == "local" else slots, decode_width))
            given_lens.append(len(slots))
            count = {"local": sum(slot >= 0 for slot in slots), "counted": len(slots)}.get(mode, decode_width)
            row = padded(keys, columns)
            if is_v4 and not causal:
                block, kept = len(step.keys(token, causal)), min(token.position + 1, window)
                row = padded(row[:kept], window) + row[kept:block]
        else:
            row, count = padded([step.slot(token, key) for key in step.keys(token)], columns), len(picks)
            slots = [step.entry_slot(token, entry) for entry in picks[:prefill_width]]
            given_picks.append(padded(picks[:prefill_width], prefill_width, UNUSED))
        expected.append(respaced(row, step.page_size, spans[0]) + respaced(slots, step.entry_page_size, spans[1]))
        lens.append(len(row) + count)

    options = {"num_rows": len(lens) + 1} if is_v4 else {"replay_start": place(step.column("replay"))}
    if visible:
        left, right = reach_of(step, place)
        options |= {"prefill_left_visible": left, "prefill_right_visible": right, "max_image_tokens": step.image}
    rows, counts = (v4 if is_v4 else v41).build_flashinfer_mixed_sparse_indices(
        place(given_windows, split, given_width),
        None if mode == "none" else place(given_picks[:split], split, decode_width),
        place(given_lens) if mode == "counted" else None,
        place(given_picks[split:], len(lens) - split, prefill_width),
        *(*batch_of(step, place), owners_of(step, place), place(step.column("table")), step.page_size),
        *(place(step.column("entry_table")), step.entry_page_size, window, step.ratio, step.topk),
        *(mode == "local", valid_of(step, place), *spans),
        **options,
    )
    assert len(rows) == len(counts) == len(lens) + is_v4
    width = columns + -(-max(step.topk, decode_width) // 4) * 4
    assert_rows((rows[: len(lens)], counts[: len(lens)]), expected, width, lens)


@on_builders("backend")
def test_wide_rows_without_a_table_of_their_own_for_entries(backend):
    place, width, tokens = placer(backend.device), 1100, 300 if backend.backend == "cpu" else 2  # threads share 300
    seq_len, table = 3000, torch.arange(750, 0, -1)
    slots = (table[:, None] * 4 + torch.arange(4)).flatten().tolist()
    picks, batch = place([range(width)] * tokens), (place([0, tokens]), place([seq_len]))
    positions = range(seq_len - tokens, seq_len)
    result = v4.build_flashinfer_mixed_sparse_indices(
        picks[:0], None, None, picks, *batch, place([0] * tokens), place(table[None]), 4, None, 4, width, 2, width
    )
    assert_rows(result, [slots[p + 1 - width : p + 1] + slots[:width] for p in positions], 2 * width)
    result = v4.combine_topk_swa_indices(picks, *batch, batch[1], width, 2, width, 5000, 2000)
    assert_rows(result, [[*range(width), *range(2001 + p - width, 2001 + p)] for p in positions], 2304)


def test_rows_may_have_an_axis_for_the_head():
    slots, lens = v4.compute_global_topk_indices_and_lens(
        indices([[[3, -1]]]), indices([0]), indices([[5, 9]]), 2, torch.tensor([True])
    )
    assert (slots.tolist(), lens.tolist()) == ([[[19, -1]]], [1])
