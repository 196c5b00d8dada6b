"""What the compiler makes of a tile on a GPU: how its warps share the products, and how much shared memory it takes."""

import functools
from typing import NamedTuple

from pagefold._backends.triton.launch import padded
from pagefold._contract.geometry import Geometry


class Gpu(NamedTuple):
    arch: int  # 90 for sm_90; 0 if not NVIDIA's
    processors: int
    shared_bytes: int  # of one processor, as far as one program may use them
    imitated: bool = False  # kernels are compiled as for `arch`, and run on a later GPU

    @property
    def before_ampere(self) -> bool:
        """There Triton uses no tensor cores, widens every operand to float32, and loads nothing ahead."""
        return 0 < self.arch < 80

    @property
    def has_warpgroups(self) -> bool:
        """Whose products take operands from shared memory, and run beside other instructions."""
        return 90 <= self.arch < 120

    @property
    def has_warp_products(self) -> bool:
        """And no others: each warp loads its operands from shared memory, as on sm_80 to sm_89 and on sm_120."""
        return self.arch >= 80 and not self.has_warpgroups


class Tiling(NamedTuple):
    rows: int  # (token, query head) pairs of one KV head
    keys: int  # in a block, which is one trip of the main loop
    warps: int
    stages: int
    resident: int  # programs that one processor runs at once
    transposed: bool = False  # for `key_mass`: no values, and keys as a product's rows, so that one warp sums a key
    parks: bool = False  # with `slices`: the queries stay in shared memory, and not in registers


class Widths(NamedTuple):
    """Powers of two that cover a key, as a head and a tail, and a value. A latent's head serves as its value."""

    key_head: int
    key_tail: int  # 0 if there is none
    value: int


@functools.cache
def widths(geometry: Geometry) -> Widths:
    """The key's head and tail are as narrow as they can be, so that 192 costs 128 + 64 and not 256."""
    key_dim, value = geometry.key_dim, padded(geometry.value_dim)
    narrowest = value if geometry.latent else padded(key_dim) // 2
    heads = [1 << bits for bits in range(4, padded(key_dim).bit_length()) if 1 << bits >= narrowest]
    choices = [(head, padded(key_dim - head) if head < key_dim else 0) for head in heads]
    head, tail = min(choices, key=lambda choice: (sum(choice), choice[1] > 0))
    return Widths(head, tail, head if geometry.latent else value)


def multiplies_by_warps(gpu: Gpu, tiling: Tiling, geometry: Geometry) -> bool:
    """Whether each warp loads its operands into NVIDIA's tensor cores. sm_90 and sm_100 have others for 64 rows."""
    has_cores = gpu.arch >= 80 and geometry.q_dtype.itemsize == 2 and not tiling.transposed
    return has_cores and (tiling.rows < 64 or not gpu.has_warpgroups)


def gives_warps_whole_rows(gpu: Gpu, tiling: Tiling, geometry: Geometry) -> bool:
    """So that scores and weights stay in their registers."""
    narrowest_piece = widths(geometry).value if geometry.format.packing else 32
    tall = tiling.rows >= max(16 * tiling.warps, tiling.keys, narrowest_piece)
    return tall and multiplies_by_warps(gpu, tiling, geometry)


def in_planes(gpu: Gpu, tiling: Tiling, geometry: Geometry) -> tuple[bool, ...]:
    """Whether K and V may be decoded as `planes`: if no two warps take the same codes, and planes are wide enough."""
    (head, tail, value), (_, k, v) = widths(geometry), geometry.format
    suits = multiplies_by_warps(gpu, tiling, geometry) and tiling.rows <= 16 and not geometry.latent
    sides = (k, tail or head, geometry.key_dim), (v, value, geometry.value_dim)
    return tuple(suits and side.is_quantised and width * side.bits >= 256 and not dim % 4 for side, width, dim in sides)


def slices(gpu: Gpu, tiling: Tiling, geometry: Geometry) -> int:
    """How many warps share out a key's columns for the scores, or 1: if a latent's queries then fit their registers."""
    (head, tail, value), (rows, keys, warps) = widths(geometry), tiling[:3]
    is_wide = geometry.latent and value >= 256 and not tail % (16 * warps)
    divides = warps <= 4 and 16 <= rows <= 8 * warps and rows * keys >= 128 * warps  # see `slices.total`
    fits = rows * (head + tail) <= 80 * 64 * warps  # 80 registers of each thread
    return warps if is_wide and divides and fits and multiplies_by_warps(gpu, tiling, geometry) else 1


def piece(gpu: Gpu, tiling: Tiling, geometry: Geometry) -> int:
    """The columns of the value that one product takes.

    Warps get whole rows only if a product is no wider than it is tall, and else take three times as long. Pieces also
    leave out padding, and those of a latent give the scores sums that need not wait for one another.
    """
    value = widths(geometry).value
    if not multiplies_by_warps(gpu, tiling, geometry) or geometry.format.packing:
        return value
    if slices(gpu, tiling, geometry) > 1 and tiling.rows == 8 * tiling.warps and not geometry.format.k.is_quantised:
        return 64  # a thread then loads for few keys, whose addresses take few registers
    if not gives_warps_whole_rows(gpu, tiling, geometry):
        return min(value, 256) if geometry.latent else value
    sizes = [size for size in (32, 64, 128) if size <= min(tiling.rows, value)]
    return min(sizes, key=lambda size: (-geometry.value_dim % size, -size), default=value)


def scale_columns(tiling: Tiling) -> int:
    """So that every thread has one; see `codings.load_token_scales`."""
    return 4 if tiling.rows >= 64 or tiling.transposed else min(4, max(1, 32 * tiling.warps // tiling.keys))


def shared_bytes(gpu: Gpu, tiling: Tiling, geometry: Geometry, query_layouts: int = 1) -> int:
    """An upper estimate: the query, the weights, the blocks in flight, and quantised blocks once more when widened.

    A kernel that reads caches of two dtypes may hold the query in two `query_layouts`, one to meet each. With 0, the
    estimate leaves out all changes of layout, which few kernels make: it then says how many programs share a processor.
    """
    (head, tail, value), item = widths(geometry), geometry.q_dtype.itemsize
    has_values = not geometry.latent and not tiling.transposed
    loaded = geometry.value_dim + -geometry.value_dim % piece(gpu, tiling, geometry)
    sides = [(geometry.format.k, head + tail), *([(geometry.format.v, loaded)] if has_values else [])]
    block = tiling.keys * sum(width for _, width in sides)
    if gpu.before_ampere:  # a 16-bit operand is widened just before its product, so one at a time is there
        held = block if item == 4 else tiling.keys * max(head, value)
        return 4 * (tiling.rows * (head + tail + tiling.keys) + held) + 2048
    widened = tiling.keys * item * sum(width for coding, width in sides if coding.is_quantised)
    if not query_layouts and all(in_planes(gpu, tiling, geometry)):
        widened = 0
    # Each token scale takes a word, even if it is a byte, and one that serves a whole head takes its idle columns too.
    words = sum(max(scale_columns(tiling), coding.groups(width)) for coding, width in sides if coding.token_scales)
    stored = tiling.keys * (sum(width * coding.bits // 8 for coding, width in sides) + 4 * words)
    # Such a product holds its block during the next trip too.
    asynchronous = gpu.has_warpgroups and (tiling.keys if tiling.transposed else tiling.rows) >= 64
    in_flight = stored * max(1, tiling.stages - (not asynchronous))
    if packing := geometry.format.packing:
        in_flight = tiling.keys * (packing.token_bytes + 64) * max(1, tiling.stages - 1)
        widened *= 1 if gpu.arch or item == 4 else 2  # where nothing settles it, each product gets a decoded block
    if widened and tiling.stages == 1:  # the bytes go straight to registers
        in_flight = tiling.keys * item * sum(width for coding, width in sides if not coding.is_quantised)
    queries, weights = tiling.rows * (head + tail) * item, 0 if tiling.transposed else tiling.rows * tiling.keys * item
    if item == 2 and query_layouts and not asynchronous:
        queries *= query_layouts
        weights *= 2 if tiling.rows < value else 1  # warps then share out columns, and get the weights as float32
    if gives_warps_whole_rows(gpu, tiling, geometry):
        weights = 0
    if (count := slices(gpu, tiling, geometry)) > 1:  # the weights take the place of the products
        queries, weights = tiling.rows * (head + tail) * item * tiling.parks, 512 * tiling.warps * count
        if not query_layouts:  # exact, but for the 1 KiB that each program after the first takes from the processor
            return queries + weights + in_flight + widened + 512
    # After the loop, sums in pieces may change their layout all at once.
    sums = 4 * tiling.rows * value if piece(gpu, tiling, geometry) < value else 0
    return max(queries + weights + in_flight + widened, sums) + (2048 if query_layouts else 1536)
