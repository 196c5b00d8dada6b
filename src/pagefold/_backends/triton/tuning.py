"""Tile shapes and grids, as pure functions of the GPU, the geometry and the host's knowledge of the batch."""

import functools
from typing import NamedTuple

import torch
import triton

from pagefold._backends.triton.launch import padded
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import MAX_LENGTH, RUN_KEYS
from pagefold._contract.schedule import Capacity, Hints

EITHER = 2  # as `Pass.wide`
SEGMENT_KEYS = 2048  # the fewest keys that an invariant plan sums by itself


class Gpu(NamedTuple):
    arch: int  # 90 for sm_90; 0 if not NVIDIA's
    processors: int
    shared_bytes: int  # of one processor, as far as one program may use them

    @property
    def before_ampere(self) -> bool:
        """There Triton uses no tensor cores, widens every operand to float32, and loads nothing ahead."""
        return 0 < self.arch < 80


class Tiling(NamedTuple):
    rows: int  # (token, query head) pairs of one KV head
    keys: int  # in a block, which is one trip of the main loop
    warps: int
    stages: int
    resident: int  # programs that one processor runs at once
    transposed: bool = False  # for `key_mass`: no values, and keys as a product's rows, so that one warp sums a key


class Widths(NamedTuple):
    """Powers of two that cover a key, as a head and a tail, and a value. A latent's head serves as its value."""

    key_head: int
    key_tail: int  # 0 if there is none
    value: int


class Pass(NamedTuple):
    """One launch of the attention kernel, for the requests whose new tokens number `fewest` to `most`."""

    wide: int  # 0: a tile for decoding, bound by memory. 1: one for prefill, bound by arithmetic. Or EITHER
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
    return Gpu(arch, properties.multi_processor_count, shared_bytes)


@functools.cache
def widths(geometry: Geometry) -> Widths:
    """The key's head and tail are as narrow as they can be, so that 192 costs 128 + 64 and not 256."""
    key_dim, value = geometry.key_dim, padded(geometry.value_dim)
    narrowest = value if geometry.latent else padded(key_dim) // 2
    heads = [1 << bits for bits in range(4, padded(key_dim).bit_length()) if 1 << bits >= narrowest]
    choices = [(head, padded(key_dim - head) if head < key_dim else 0) for head in heads]
    head, tail = min(choices, key=lambda choice: (sum(choice), choice[1] > 0))
    return Widths(head, tail, head if geometry.latent else value)


def run_keys(geometry: Geometry) -> int:
    """A run can lose 2^-25 of its sum for each key, which float32 results would show."""
    return RUN_KEYS // 4 if geometry.q_dtype == torch.float32 else RUN_KEYS


def shared_bytes(gpu: Gpu, tiling: Tiling, geometry: Geometry, query_layouts: int = 1) -> int:
    """An upper estimate: the query, the weights, the blocks in flight, and quantised blocks once more when widened.

    A kernel that reads caches of two dtypes may hold the query in two `query_layouts`, one to meet each. With 0, the
    estimate leaves out all changes of layout, which few kernels make: it then says how many programs share a processor.
    """
    (head, tail, value), item = widths(geometry), geometry.q_dtype.itemsize
    has_values = not geometry.latent and not tiling.transposed
    sides = [(geometry.format.k, head + tail), *([(geometry.format.v, value)] if has_values else [])]
    block = tiling.keys * sum(width for _, width in sides)
    if gpu.before_ampere:  # a 16-bit operand is widened just before its product, so one at a time is there
        held = block if item == 4 else tiling.keys * max(head, value)
        return 4 * (tiling.rows * (head + tail + tiling.keys) + held) + 2048
    widened = tiling.keys * item * sum(width for coding, width in sides if coding.is_quantised)
    # Each token scale takes a word, even if it is a byte, and one that serves a whole head takes four.
    words = sum(max(4, coding.groups(width)) for coding, width in sides if coding.token_scales)
    stored = tiling.keys * (sum(width * coding.bits // 8 for coding, width in sides) + 4 * words)
    # Such a product holds its block during the next trip too.
    asynchronous = 90 <= gpu.arch < 120 and (tiling.keys if tiling.transposed else tiling.rows) >= 64
    in_flight = stored * max(1, tiling.stages - (not asynchronous))
    if packing := geometry.format.packing:  # products that load operands into tensor cores get a decoded block each
        in_flight = tiling.keys * (packing.token_bytes + 64) * max(1, tiling.stages - 1)
        widened *= 1 if asynchronous or item == 4 else 2
    if widened and tiling.stages == 1:  # the bytes go straight to registers
        in_flight = tiling.keys * item * sum(width for coding, width in sides if not coding.is_quantised)
    queries, weights = tiling.rows * (head + tail) * item, 0 if tiling.transposed else tiling.rows * tiling.keys * item
    if item == 2 and query_layouts and not asynchronous:
        queries *= query_layouts
        weights *= 2 if tiling.rows < value else 1  # warps then share out columns, and get the weights as float32
    return queries + weights + in_flight + widened + 2048


def threads(gpu: Gpu, warps: int, resident: int) -> dict[str, int]:
    """Triton's options for `warps` whose registers let `resident` programs fit. Only NVIDIA's GPUs take a limit."""
    return {"num_warps": warps} | ({"maxnreg": min(255, 65536 // (resident * warps * 32) // 8 * 8)} if gpu.arch else {})


@functools.cache
def tiling(gpu: Gpu, geometry: Geometry, wide: int) -> Tiling:
    """The fastest shape for heads of 128 on an H100, shrunk until registers and shared memory hold it."""
    group, (key_head, key_tail, value_width) = geometry.heads // geometry.kv_heads, widths(geometry)
    width = max(value_width, key_head + key_tail)
    if geometry.q_dtype == torch.float32 or gpu.before_ampere:  # a product is unrolled into scalar multiply-adds
        best = Tiling(32 if wide and width <= 128 else 16, 32 if width <= 128 else 16, 4 if width <= 256 else 8, 2, 2)
    elif geometry.latent and value_width > 256:
        best = _latent_tiling(gpu, geometry, wide == 1)
    elif wide == EITHER and value_width <= 256:
        best = Tiling(64, 64 if width <= 192 else 32, 4, 2, 2)
    elif wide:
        best = Tiling(128 if value_width <= 256 else 32, 64 if width <= 192 else 32, 8, 3, 1)
    else:
        rows, keys = min(padded(group), 64, 8192 // value_width), 64 if width <= 128 else 32
        warps = 2 if rows == 16 and width <= 256 else 4
        # Four small programs hide one another's waits better than a deep pipeline hides its own.
        stages = (
            2 if warps == 2 and keys * width * max(geometry.format.k.bits, geometry.format.v.bits) >= 8 * 16384 else 3
        )
        best = Tiling(rows, keys, warps, stages, 8 // warps)
    return fitted(gpu, best, geometry)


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


def beside_blocks(gpu: Gpu, size: int) -> Gpu:
    """Less the shared memory through which a union's entries pass, where each key has its own: up to 9.5 KiB."""
    return gpu if gpu.before_ampere or size % 64 == 0 else gpu._replace(shared_bytes=gpu.shared_bytes - 10 * 1024)


def _latent_tiling(gpu: Gpu, geometry: Geometry, wide: int) -> Tiling:
    """Measured on an H100 at 576/512, where one program's blocks fill the shared memory."""
    most_rows = 64 if gpu.arch == 90 else 32  # only wgmma takes the queries from shared memory and sums in registers
    rows = most_rows if wide else min(padded(geometry.heads), most_rows)
    best = Tiling(rows, 64, 8, 2 if rows == 64 else 3, 1)
    if rows == 16 and (geometry.format.dtype.itemsize == 1 or shared_bytes(gpu, best, geometry) > gpu.shared_bytes):
        # A warp takes 8 keys, so more warps would repeat the scores.
        return Tiling(rows, 32, 4, 2 if geometry.format.packing else 3, 2)
    return best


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
    """One pass, or two that share the requests. Either tile serves any request, so a wrong guess costs only time."""

    def stripes(kind: int) -> int:
        tile = tiling(gpu, geometry, kind)
        return forced_stripes or max(1, gpu.processors * tile.resident // packing(tile, geometry).head_groups)

    forced = int(forced_stripes is not None)
    short, segment = (EITHER, SEGMENT_KEYS) if hints.invariant else (0, 0)
    narrow, wide = tiling(gpu, geometry, short), tiling(gpu, geometry, 1)
    fits_narrow = packing(narrow, geometry).tokens
    longest = hints.likely_query_len(capacity)
    if (hints.invariant and not _round_alike(gpu, narrow, wide)) or longest <= fits_narrow or wide.rows <= narrow.rows:
        ranges = [(short, 1, MAX_LENGTH)]
    elif capacity.tokens >= capacity.requests * longest:  # all requests are long
        ranges = [(1, 1, MAX_LENGTH)]
    else:
        ranges = [(short, 1, fits_narrow), (1, fits_narrow + 1, MAX_LENGTH)]
    return [Pass(kind, fewest, most, stripes(kind), forced, segment) for kind, fewest, most in ranges]


def _round_alike(gpu: Gpu, *tiles: Tiling) -> bool:
    """On sm_90 a warpgroup takes 64 whole rows, by the same instructions however many others the tile has."""
    return gpu.arch == 90 and all(t.keys == tiles[0].keys and t.rows == 16 * t.warps >= 64 for t in tiles)
