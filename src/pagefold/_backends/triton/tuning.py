"""Tile shapes and grids, as pure functions of the GPU, the geometry and the host's knowledge of the batch."""

import functools
from typing import NamedTuple

import torch
import triton

from pagefold._backends.triton.footprint import Gpu, Tiling, in_planes, shared_bytes, slices, widths
from pagefold._backends.triton.launch import padded
from pagefold._contract import settings
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH, RUN_KEYS
from pagefold._contract.schedule import Capacity, Hints

EITHER = 2  # as `Pass.wide`
SEGMENT_KEYS = 2048  # the fewest keys that an invariant plan sums by itself


class Pass(NamedTuple):
    """One launch of the attention kernel, for the requests whose new tokens number `fewest` to `most`."""

    wide: int  # 0: a decode's tile, bound by memory. 1: a prefill's, bound by arithmetic. Or EITHER, between them
    fewest: int
    most: int
    stripes: int  # equal ranges of the work, each taken by one program for each head group
    forced: int  # 1 if a test chose `stripes`
    segment: int = 0  # SEGMENT_KEYS in an invariant plan


class Packing(NamedTuple):
    """How tokens and heads fill a tile. A head group is the query heads of one KV head that share a tile."""

    tokens: int
    heads: int
    head_groups: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cpu":  # the interpreter
        return Gpu(arch=80, processors=2, shared_bytes=163 * 1024)
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    arch = 0 if torch.version.hip else 10 * properties.major + properties.minor
    present = Gpu(arch, properties.multi_processor_count, shared_bytes)
    return present if settings.imitated_arch is None else imitation(present, settings.imitated_arch)


def imitation(present: Gpu, arch: int) -> Gpu:
    """An older GPU, as far as the `present` one can stand in for it: with its tiles, instructions and shared memory."""
    if arch > present.arch or settings.IMITABLE[arch] * 1024 > present.shared_bytes:
        raise ValueError(f"this GPU is older than sm_{arch}, or has less shared memory: choose another, or none")
    return Gpu(arch, present.processors, settings.IMITABLE[arch] * 1024, imitated=True)


def run_keys(geometry: Geometry) -> int:
    """A run can lose 2^-25 of its sum for each key, which float32 results would show."""
    return RUN_KEYS // 4 if geometry.q_dtype == torch.float32 else RUN_KEYS


def threads(gpu: Gpu, warps: int, resident: int) -> dict[str, int | str]:
    """Triton's options for `warps` whose registers let `resident` programs fit. Only NVIDIA's GPUs take a limit."""
    limit = {"maxnreg": min(255, 65536 // (resident * warps * 32) // 8 * 8)} if gpu.arch else {}
    return {"num_warps": warps} | limit | ({"arch": f"sm{gpu.arch}"} if gpu.imitated else {})


def sparing_registers(gpu: Gpu, tile: Tiling, geometry: Geometry) -> dict[str, str]:
    """Triton's options for the dense kernel, in which ptxas would hoist more than the registers hold, and spill.

    Quantised caches and latents in slices can lose a tenth by them. A latent's 64 rows on sm_90 gain a quarter.
    """
    _, k, v = geometry.format
    gains = gpu.arch == 90 and tile.rows == 64 if geometry.latent else gpu.has_warp_products
    if not gains or k.is_quantised or v.is_quantised:
        return {}
    return {"ptx_options": f"--register-usage-level=2 {triton.knobs.nvidia.ptxas_options or ''}".strip()}


@functools.cache
def tiling(gpu: Gpu, geometry: Geometry, wide: int, chosen: bool = False) -> Tiling:
    """The fastest shape on a Hopper card, with that GPU's instructions, shrunk until shared memory holds it.

    Kernels of `chosen` blocks or slots have few splits, and so fewer programs than the dense one.
    """
    key_head, key_tail, value_width = widths(geometry)
    width = max(value_width, key_head + key_tail)
    if geometry.q_dtype == torch.float32 or gpu.before_ampere:  # a product is unrolled into scalar multiply-adds
        best = Tiling(32 if wide and width <= 128 else 16, 32 if width <= 128 else 16, 4 if width <= 256 else 8, 2, 2)
    elif geometry.latent and value_width > 256:
        best = _latent_tiling(gpu, geometry, wide == 1)
    elif wide == EITHER and value_width <= 256:
        best = Tiling(64, 64 if width <= 192 else 32, 4, 2, 2)
        best = _first_that_stays(gpu, geometry, best._replace(stages=3), best) if gpu.has_warp_products else best
    elif wide:
        best = _prefill_tiling(gpu, geometry, width)
    else:
        best = _decode_tiling(gpu, geometry, width, chosen)
    return fitted(gpu, best, geometry)


def _first_that_stays(gpu: Gpu, geometry: Geometry, *tiles: Tiling) -> Tiling:
    """The first of which a processor holds as many programs as it is meant for, or else the last."""
    stays = (t for t in tiles if t.resident * shared_bytes(gpu, t, geometry, 0) <= gpu.shared_bytes)
    return next(stays, tiles[-1])


def _prefill_tiling(gpu: Gpu, geometry: Geometry, width: int) -> Tiling:
    value_width = widths(geometry).value
    usual = Tiling(128 if value_width <= 256 else 32, 64 if width <= 192 else 32, 8, 3, 1)
    if not gpu.has_warp_products:
        return usual
    if value_width > 256:
        return _first_that_stays(gpu, geometry, Tiling(64, 32, 8, 2, 1), Tiling(32, 32, 4, 2, 1))
    if width > 128 or geometry.format.k.is_quantised or geometry.format.v.is_quantised:
        large = Tiling(128, 64, 8, 3, 1), Tiling(128, 64, 8, 2, 1), Tiling(128, 32, 8, 3, 1)
        return _first_that_stays(gpu, geometry, *large, Tiling(64, 32, 4, 3, 1))
    # Every warp reads the whole block from shared memory, which bounds those that have fewer than 32 rows.
    return _first_that_stays(gpu, geometry, Tiling(128, 32, 4, 4, 2), Tiling(128, 32, 4, 3, 2), usual)


def _decode_tiling(gpu: Gpu, geometry: Geometry, width: int, chosen: bool) -> Tiling:
    group, (_, k, v) = geometry.heads // geometry.kv_heads, geometry.format
    rows, keys = min(padded(group), 64, 8192 // widths(geometry).value), 64 if width <= 128 else 32
    warps, bits = 2 if rows == 16 and width <= 256 else 4, max(k.bits, v.bits)
    # Four small programs hide one another's waits better than a deep pipeline hides its own.
    usual = Tiling(rows, keys, warps, 2 if warps == 2 and keys * width * bits >= 8 * 16384 else 3, 8 // warps)
    turned = Tiling(8, keys, 1, 2, 8)
    if bits == 4 and group <= 8 and width <= 256 and all(in_planes(gpu, turned, geometry)):
        return turned  # instructions bound it
    # A warp that waits for no other, where the softmax or narrow copies would hold up two. It has twice the splits.
    lone, is_busy = Tiling(16, 64 if width <= 64 else 32, 1, 2, 8), width <= 64 or k.token_scales or v.token_scales
    if is_busy and not chosen and bits == 8 and rows == 16 and width <= 128 and all(in_planes(gpu, lone, geometry)):
        return lone
    return usual


def fitted(gpu: Gpu, best: Tiling, geometry: Geometry, query_layouts: int = 1) -> Tiling:
    """`best`, shrunk until shared memory holds it."""
    while shared_bytes(gpu, best, geometry, query_layouts) > gpu.shared_bytes:
        if best.keys > 32 or (best.keys > 16 and best.stages <= 2):
            best = best._replace(keys=best.keys // 2)
        elif best.stages > 2 or (best.stages > 1 and best.rows == 16):
            best = best._replace(stages=best.stages - 1)
        elif best.rows > 1:
            best = best._replace(rows=best.rows // 2)
        else:
            remedy = "float16 or bfloat16, or narrower heads" if geometry.q_dtype == torch.float32 else "narrower heads"
            raise ValueError(
                f"q in {geometry.q_dtype} with head sizes {geometry.key_dim}/{geometry.value_dim} needs more than this "
                f"GPU's {gpu.shared_bytes // 1024} KiB of shared memory: use {remedy}"
            )
    return best._replace(resident=min(best.resident, gpu.shared_bytes // shared_bytes(gpu, best, geometry, 0)))


def with_parking(gpu: Gpu, tile: Tiling, geometry: Geometry) -> Tiling:
    """Spares registers where a warp's slices of 32 queries and of their sums would all but fill them."""
    is_full = tile.rows == 32 and widths(geometry).value == 512 and not geometry.format.k.is_quantised
    return tile._replace(parks=True) if is_full and slices(gpu, tile, geometry) > 1 else tile


def beside_blocks(gpu: Gpu, size: int) -> Gpu:
    """Less the shared memory through which a union's entries pass, where each key has its own: up to 9.5 KiB."""
    return gpu if gpu.before_ampere or size % 64 == 0 else gpu._replace(shared_bytes=gpu.shared_bytes - 10 * 1024)


def _latent_tiling(gpu: Gpu, geometry: Geometry, wide: int) -> Tiling:
    """Measured at 576/512, where one program's blocks fill the shared memory."""
    is_quantised, rows = geometry.format.dtype.itemsize == 1, 64 if wide else min(padded(geometry.heads), 64)
    deep, shallow = (Tiling(min(rows, 32), 32, 4, stages, 2) for stages in (3, 2))
    if (gpu.has_warp_products or (rows == 16 and is_quantised)) and slices(gpu, deep, geometry) > 1:
        alone = [Tiling(16, 32, 4, 4, 1)] if rows == 16 and not is_quantised else []  # which leaves half as many splits
        return _first_that_stays(gpu, geometry, *alone, deep, shallow)
    if rows == 16 and is_quantised:  # a warp takes 8 keys, so more warps would repeat the scores
        return Tiling(16, 32, 4, 2 if geometry.format.packing else 3, 2)
    if gpu.has_warp_products:
        if rows == 16:
            return Tiling(16, 32, 4, 4, 1)
        large, small = Tiling(64, 32, 8, 3, 1) if is_quantised else Tiling(64, 64, 8, 2, 1), Tiling(32, 32, 4, 2, 2)
        return _first_that_stays(gpu, geometry, large, small) if rows == 64 else small
    if gpu.arch != 90:  # only wgmma takes the queries from shared memory and sums in registers
        rows = min(rows, 32)
    best = Tiling(rows, 64, 8, 2 if rows == 64 else 3, 1)
    return Tiling(16, 32, 4, 3, 2) if rows == 16 and shared_bytes(gpu, best, geometry) > gpu.shared_bytes else best


@functools.cache
def mass_tiling(gpu: Gpu, geometry: Geometry, wide: bool, positioned: bool) -> Tiling:
    """Of `key_mass`. A thread holds numbers for a quarter of the rows, and more if the scores are `positioned`."""
    if geometry.q_dtype == torch.float32 or gpu.before_ampere:
        return tiling(gpu, geometry, int(wide))
    width = sum(widths(geometry)[:2])
    most = 128 if width <= 128 and not positioned and not geometry.format.k.scale_group else 64
    if gpu.arch != 90:  # only wgmma takes the queries from shared memory
        most //= 2
    rows = most if wide else min(padded(geometry.heads // geometry.kv_heads), most)
    # One program's exponentials and waits overlap with the products of the processor's others.
    resident = 2 if width > 256 or (wide and (rows > 64 or positioned)) else 3 if wide else 4
    return fitted(gpu, Tiling(rows, 64, 4, 2 if width > 192 else 3, resident, True), geometry)


def packing(tile: Tiling, geometry: Geometry) -> Packing:
    group = geometry.heads // geometry.kv_heads
    heads = min(group, tile.rows)
    return Packing(tile.rows // heads, heads, geometry.kv_heads * -(-group // heads))


def passes(gpu: Gpu, geometry: Geometry, capacity: Capacity, hints: Hints, forced_stripes: int | None) -> list[Pass]:
    """One pass, or two that share the requests. Any tile serves any request, so a wrong guess costs only time."""

    def stripes(kind: int) -> int:
        tile = tiling(gpu, geometry, kind)
        return forced_stripes or max(1, gpu.processors * tile.resident // packing(tile, geometry).head_groups)

    forced = int(forced_stripes is not None)
    short, segment = (EITHER, SEGMENT_KEYS) if hints.invariant else (0, 0)
    narrow, wide = tiling(gpu, geometry, short), tiling(gpu, geometry, 1)
    fits_narrow = packing(narrow, geometry).tokens
    longest = hints.likely_query_len(capacity)
    long, middle = 1, tiling(gpu, geometry, EITHER)
    if not hints.invariant and narrow.rows < middle.rows < wide.rows and longest <= packing(middle, geometry).tokens:
        long = EITHER  # drafts
    if (hints.invariant and not _round_alike(gpu, narrow, wide)) or longest <= fits_narrow or wide.rows <= narrow.rows:
        ranges = [(short, 1, MAX_LENGTH)]
    elif capacity.tokens >= capacity.requests * longest:  # all requests are long
        ranges = [(long, 1, MAX_LENGTH)]
    else:
        ranges = [(short, 1, fits_narrow), (long, fits_narrow + 1, MAX_LENGTH)]
    return [Pass(kind, fewest, most, stripes(kind), forced, segment) for kind, fewest, most in ranges]


def _round_alike(gpu: Gpu, *tiles: Tiling) -> bool:
    """On sm_90 a warpgroup takes 64 whole rows, by the same instructions however many others the tile has."""
    return gpu.arch == 90 and all(t.keys == tiles[0].keys and t.rows == 16 * t.warps >= 64 for t in tiles)
