"""Launches `key_mass`. It needs only a plan's rows, so it serves the plans of any GPU back end."""

import triton

from pagefold._backends import faults
from pagefold._backends.triton import mass_kernels, tuning, unions
from pagefold._backends.triton.launch import Variants, on_device_of, with_stride
from pagefold._backends.triton.mass_kernels import Shares
from pagefold._backends.triton.operands import Operands, with_usual_scale
from pagefold._contract import settings
from pagefold._contract.calls import Launch, MassCall

_MOST_PERIODS, _MOST_FLOATS = 32, 2**24  # of the partial masses
_LEAST_TRIPS, _NARROW_TRIPS, _WIDE_TRIPS = 2, 8, 64  # that a tile makes in a stretch
_MOST_WIDE_STRETCHES = 128  # each looks at all of its period's rows


def bind(like: MassCall) -> Launch[MassCall]:
    return with_usual_scale(_bind, like) if like.q.shape[0] and like.mass.numel() else _clear


def _clear(call: MassCall) -> None:
    call.mass.zero_()


def _bind(like: MassCall) -> Launch[MassCall]:
    q, (ids, size, _), requests = like.q, like.blocks, like.mass.shape[0]
    gpu, geometry, (tokens, heads, _) = tuning.gpu_of(q.device), like.pool.geometry(q), q.shape
    if ids is not None:
        gpu = tuning.beside_blocks(gpu, size)
    positioned = like.bias.values is not None or like.scoring.alibi_slopes is not None
    narrow_tokens = tuning.packing(tuning.mass_tiling(gpu, geometry, False, positioned), geometry).tokens
    wide = like.schedule.invariant or tokens > requests * narrow_tokens
    tile = tuning.mass_tiling(gpu, geometry, wide, positioned)
    tile_tokens = tuning.packing(tile, geometry).tokens
    if ids is not None:
        tile_tokens = min(tile_tokens, unions.MOST_TOKENS.value)
    shares = _shares_of(like, gpu, tile, tile_tokens, wide)
    operands = Operands(like, q, int(wide), tile=tile, block_size=0 if ids is None else size, tile_tokens=tile_tokens)
    write_unions = None if ids is None else unions.bind(like)
    weigh = operands.variants(mass_kernels.weigh, tile)
    add_periods = Variants(mass_kernels.add_periods, enable_fp_fusion=False)
    word, later, (_, kv_heads, width) = faults.word_for(q.device), shares.periods - 1, like.mass.shape
    grid = (later + requests) * shares.stretches * kv_heads, 1, 1
    adding_grid = later * triton.cdiv(kv_heads * width, mass_kernels.ADDED.value), 1, 1

    def launch(call: MassCall) -> None:
        _, _, _, rows, buffers, table = call.schedule
        mass, (kind, inputs, options) = call.mass, operands.of(call, call.q)
        partials = mass.new_empty((later, kv_heads, width)) if later else mass
        with on_device_of(mass):
            weigh.launch(
                kind,
                grid,
                *(mass, partials, shares, write_unions and write_unions(call, tile_tokens), word),
                *(rows, rows.shape[0], buffers[0], *with_stride(table), operands.pages),
                (call.lse, heads, call.scoring.sink_logits),
                *inputs,
                *options,
            )
            if later:
                add_periods.launch((), adding_grid, mass, partials, shares, rows)

    return launch


def _shares_of(like: MassCall, gpu: tuning.Gpu, tile: tuning.Tiling, tile_tokens: int, wide: bool) -> Shares:
    """Enough to fill the GPU twice. In an invariant plan they do not depend on the step's other requests."""
    tokens, (requests, kv_heads, width), (ids, size, tail) = like.q.shape[0], like.mass.shape, like.blocks
    periods = 1
    if tokens > requests and not like.schedule.invariant:
        periods = settings.forced_splits or max(1, min(_MOST_PERIODS, _MOST_FLOATS // (kv_heads * width)))
    period = triton.cdiv(tokens, periods * tile_tokens) * tile_tokens
    periods, trips = triton.cdiv(tokens, period), triton.cdiv(width, tile.keys)
    most = max(_WIDE_TRIPS, trips // _MOST_WIDE_STRETCHES) if wide else _NARROW_TRIPS
    if ids is not None:  # a tile skips most keys
        most *= max(1, width // ((ids.shape[2] + tail) * size + 1))
    owners = 1 if like.schedule.invariant else periods - 1 + requests
    filling = owners * kv_heads * trips // (2 * gpu.processors * tile.resident)
    stretch = min(max(min(filling, most), _LEAST_TRIPS), trips)
    sizes = tokens, requests, kv_heads, width
    return Shares(*sizes, tile_tokens, period, periods, stretch * tile.keys, triton.cdiv(trips, stretch))
