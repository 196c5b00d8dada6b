"""Attention over chosen blocks. A program takes a split of a tile's union, for one head group; see `unions`.

It needs only a plan's rows. Tiles of one token have the decode shape, and the others that of prefill. In an invariant
plan each token is a tile and none is split, so a token's own list alone decides the order of its sums.
"""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from pagefold._backends import faults, scratch
from pagefold._backends.triton import (
    blocks,
    epilogue,
    prologue,
    ranges,
    runs,
    softmax,
    sparse_kernels,
    tuning,
    unions,
    visibility,
)
from pagefold._backends.triton.launch import Variants, kernel, on_device_of, with_stride
from pagefold._backends.triton.operands import Operands
from pagefold._backends.triton.records import CHOICE, MAX_LENGTH, ROW, field
from pagefold._backends.triton.sparse import splits_of
from pagefold._contract.calls import AttentionCall, Launch


def bind(like: AttentionCall) -> Launch[AttentionCall]:
    q, (ids, size, tail) = like.q, like.blocks
    assert ids is not None
    gpu = tuning.beside_blocks(tuning.gpu_of(q.device), size)
    geometry, (tokens, heads, _) = like.pool.geometry(q), q.shape
    narrow, wide = tuning.tiling(gpu, geometry, 0, chosen=True), tuning.tiling(gpu, geometry, 1)
    tile_tokens = splits = 1
    if not like.schedule.invariant:
        tile_tokens = min(tuning.packing(wide, geometry).tokens, unions.MOST_TOKENS.value)
        tiles = tokens * tuning.packing(narrow, geometry).head_groups
        splits = splits_of(gpu, narrow, tiles, (ids.shape[2] + tail) * size)
    write_unions = unions.bind(like)
    run_narrow, run_wide = _bind_pass(like, narrow, 1, splits), _bind_pass(like, wide, tile_tokens, splits)
    floats = tokens * heads * splits * (tuning.widths(geometry).value + 4) if splits > 1 else 1

    def launch(call: AttentionCall) -> None:
        table = call.schedule.page_table  # with no more tokens than requests, a step likely decodes
        shares = 1 < tile_tokens <= 2 * tokens and tokens > (1 if table is None else table.shape[0])
        partials = call.q.new_empty(floats, dtype=torch.float32)
        with on_device_of(call.q):
            united = write_unions(call, tile_tokens if shares else 1)
            if shares:
                run_wide(call, united, partials)
            run_narrow(call, united, partials)

    return launch


def _bind_pass(
    like: AttentionCall, tile: tuning.Tiling, tile_tokens: int, splits: int
) -> Callable[[AttentionCall, unions.Unions, Tensor], None]:
    """The narrow pass comes last, and combines the splits of both."""
    q, wide = like.q, int(tile_tokens > 1)
    operands = Operands(like, like.out, wide, tile=tile, block_size=like.blocks.size, tile_tokens=tile_tokens)
    gpu, geometry, (tokens, heads, _) = tuning.gpu_of(q.device), like.pool.geometry(q), q.shape
    word, device = faults.word_for(q.device), q.get_device()
    head_groups, seats = tuning.packing(tile, geometry).head_groups, gpu.processors * tile.resident
    attend, combine = operands.variants(attend_blocks, tile), Variants(sparse_kernels.combine, enable_fp_fusion=False)
    needs = seats, 2 * seats * tile.rows * (tuning.widths(geometry).value + 4)

    def run_pass(call: AttentionCall, united: unions.Unions, partials: Tensor) -> None:
        _, _, _, rows, _, table = call.schedule
        taken, waiting, _, _ = scratch.for_launch(device, scratch.current_stream(device), *needs)
        (kind, inputs, options), results = operands.of(call, call.out), operands.results(call, partials)
        attend.launch(
            kind,
            (-(-tokens // tile_tokens) * splits * head_groups, 1, 1),
            *(united, partials, waiting, taken, seats, word),
            *(rows, *with_stride(table), tokens, heads, operands.pages, head_groups, splits),
            *(*inputs, results, *options),
        )
        if splits > 1 and not wide:
            combine.launch(kind, (tokens * heads, 1, 1), results, partials, heads, splits, options[-1])

    return run_pass


@kernel("partials", "waiting", "rows", "q", "sides", "out")
def attend_blocks(
    united: tl.tuple,  # `unions.Unions`
    partials: tl.tensor,  # [tokens, heads, splits, value_width + 4], if there are several splits
    waiting: tl.tensor,  # two partials for each seat; see `runs`
    taken: tl.tensor,
    seats: tl.tensor,
    fault_word: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    pages: tl.tensor,
    head_groups: tl.tensor,
    splits: tl.tensor,
    q: tl.tuple,  # from here on as `flash.attend_dense` takes them
    sides: tl.tuple,
    scales: tl.tuple,
    results: tl.tuple,
    score_options: tl.tuple,
    bias: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Takes the tiles of its own kind that begin among `S.tile_tokens` tokens."""
    head_group, split = tl.program_id(0) % head_groups, tl.program_id(0) // head_groups % splits
    first_token = (tl.program_id(0) // head_groups // splits).to(tl.int64) * S.tile_tokens
    kv_head, ahead, head_count = prologue.heads_of(head_group, S)
    keys, values, k_scale, v_scale = prologue.cache_of(sides, scales, kv_head, fault_word, S)
    scale = score_options.scale * k_scale if S.k.head_scale else score_options.scale
    rate = scale if S.raw_scores else 1.0

    RUN: tl.constexpr = S.run_keys // S.keys
    seat, run, end_token = -1, 0, tl.minimum(first_token + S.tile_tokens, tokens)
    while first_token < end_token:  # a trip for each run of each tile
        choice, entries = unions.of_token(united, kv_head % united.lists, first_token, tokens)
        count, ends = field(choice, CHOICE.TOKENS), True
        if (count > 0) & ((count == 1) == (S.tile_tokens == 1)):
            members = (first_token, count, kv_head.to(tl.int32) * S.group + ahead, head_count)
            tile_rows = prologue.rows_in(tl.arange(0, S.rows), members, S)
            token, head, live = tile_rows
            scoring = (score_options, scale, rate, tile_rows, bias)
            operands = (prologue.load_queries(q, tile_rows, S), keys, values, scoring)
            paging = (table, visibility.source_of(rows + first_token * ROW.WIDTH, table, table_width), pages)
            own, places = (
                blocks.row_bits(tile_rows, first_token),
                visibility.places_of(rows, tile_rows, first_token, tokens),
            )

            ranks = (field(choice, CHOICE.BEGIN), field(choice, CHOICE.END))
            first, trips = ranks[0] // S.keys, ranges.blocks_in(ranks[0], ranks[1], S.keys).to(tl.int64)
            begin = first + (trips * split // splits).to(tl.int32) + run * RUN
            last = first + (trips * (split + 1) // splits).to(tl.int32)
            end = tl.minimum(begin + RUN, last)
            inner, edges = blocks.routes_of(choice, entries, (begin, end), ranks, S)
            state, ends = softmax.start(S.rows, S.value_width), end == last
            if S.unmasked_inner:
                state = blocks.sweep(state, operands, (inner, paging, (own, None), places), S)
            if ranges.trips_of(edges[1])[1] > 0:  # even an empty sweep fills its pipeline
                bounds = blocks.load_bounds(rows, choice, first_token, count, (0, MAX_LENGTH), S)
                state = blocks.sweep(state, operands, (edges, paging, (own, bounds), places), S)

            state = (state[0] * rate, state[1] + unions.spoilers(united, token, live, tokens), state[2] * v_scale)
            if (run > 0) | ~ends:
                seat = runs.take_seat(seat, taken, seats)
                tl.debug_barrier()  # it may just have been read
                state = runs.add_run(state, run, waiting, seat, members, live, S)
            if ends & (splits == 1):
                epilogue.store(state, 1.0, 1.0, tile_rows, results, S)
            elif ends:
                runs.store(state, partials + ((token * heads + head) * splits + split) * (S.value_width + 4), live, S)
        run = tl.where(ends, 0, run + 1)
        first_token += tl.where(ends, tl.maximum(count, 1), 0)
    runs.leave_seat(taken, seat)
