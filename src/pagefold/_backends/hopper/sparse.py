"""Launches sparse/attend.cu: sparse attention over one or two latent caches, plain or packed."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pagefold._backends import faults, hopper, scratch
from pagefold._backends.hopper import arguments, compiler, variant
from pagefold._backends.hopper.structs import CALL, SOURCE
from pagefold._contract import settings
from pagefold._contract.calls import Launch, Source, SparseCall
from pagefold._contract.formats import PLAIN, Packing
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import LARGEST_RATE, MAX_LENGTH, MAX_PAGES, RUN_KEYS, SMALLEST_RATE
from pagefold._torch.allocate import empty

if TYPE_CHECKING:
    from pagefold._backends.hopper.driver import Kernel

_PARTIAL_BYTES = 64 * (512 + 4) * 4
_BLOCK_KEYS = 64
_WIDTHS = ((576, 512), (512, 512))
_MOST_SPLITS = 32  # `combine_splits` has a lane for each
_PLANNED_KEYS = 1024  # a guess, since only the device knows how many keys a plan shows


class Storage(NamedTuple):
    """What is compiled in of a selection."""

    listing: str
    page_size: int
    packing: Packing | None

    def initializer(self) -> str:
        fields = [f"Listing::{self.listing}", self.page_size]
        if packing := self.packing:
            fields += [f"Codes::{packing.codes}", f"Scales::{packing.scales}", packing.coded, packing.scale_group]
            fields += [packing.scale_bytes, packing.data_bytes, int(packing.split), int(packing.fp8_rest)]
            fields += [packing.scale_lanes]
        return f"{{{', '.join(map(str, fields))}}}"


class Variant(NamedTuple):
    heads: int
    key_dim: int
    dtype: torch.dtype
    storages: tuple[Storage, ...]
    max_logits: bool = False
    runs: bool = True  # a token may have more keys than one run takes

    def geometry(self) -> Geometry:
        """Of the keys as they lie in shared memory."""
        return Geometry(self.heads, 1, self.key_dim, 512, self.dtype, PLAIN[self.dtype], None, latent=True)

    def header(self, processors: int) -> str:
        """`model.h`."""
        return (
            variant.Variant(self.geometry(), processors).header()
            + f"constexpr int kSources = {len(self.storages)};\n"
            + f"constexpr bool kMaxLogits = {str(self.max_logits).lower()};\n"
            + f"constexpr bool kRuns = {str(self.runs).lower()};\n"
            + f"#define STORAGES {', '.join(each.initializer() for each in dict.fromkeys(self.storages))}\n"
        )


def cut(tiles: int, blocks: int, rows: int, processors: int) -> tuple[int, int]:
    """How many tiles are a job each, and how many splits the others have: those of a last round that is not full."""
    if forced := settings.forced_splits:
        return (tiles, 1) if forced == 1 else (0, min(forced, _MOST_SPLITS))
    rest = tiles % processors

    def cost(splits: int) -> float:
        """In the time of a block. The combine is a launch, and reads all partials."""
        return -(-blocks // splits) + (splits > 1) * (1.5 + rows / 64 * (0.5 + 2 * rest * splits / processors))

    splits = min(range(1, min(processors // rest, _MOST_SPLITS) + 1), key=cost) if rest else 1
    return (tiles - rest, splits) if splits > 1 else (tiles, 1)


@functools.cache
def _kernels(chosen: Variant, device: int) -> tuple["Kernel", "Kernel"]:
    from pagefold._backends.hopper.driver import Kernel

    cubin = compiler.cubin_of("sparse/attend.cu", chosen.header(hopper.processors(device)))
    return Kernel(cubin, "attend", device, variant.SHARED_BYTES), Kernel(cubin, "combine_splits", device)


def _bind_source(like: Source, index: int, q: Tensor) -> tuple[Storage, Callable[[Source], bytes]] | None:
    """Packs any source with the layout of this one; None if the kernel cannot address it."""
    k, packing, keys, lens = like.pool.k, like.pool.format.packing, like.keys, like.lens
    pages, page_size = k.shape[0], k.shape[1] if k.ndim == 4 else 1
    page_stride = k.stride(0) * k.itemsize if pages > 1 else 0
    slot_stride = 0 if page_size == 1 else packing.places(k)[0] if packing else k.stride(1) * k.itemsize
    if not like.pool.latent or not (packing or k.dtype == q.dtype) or not 0 < pages * page_size <= MAX_PAGES:
        return None
    if (page_stride | slot_stride) % 16 or max(page_stride, slot_stride, page_size * k.shape[-1]) >= 2**32:
        return None
    cache = page_stride, slot_stride, pages
    if isinstance(keys, Tensor):
        codes = faults.selection_codes(index, like.lenient)
        listing, width = f"slots{8 * keys.itemsize}", keys.shape[1]
        strides = [stride * keys.itemsize for stride in keys.stride()]
        of_lens = (0, 0) if lens is None else (lens.stride(0) * lens.itemsize, lens.itemsize)
    else:
        listing = "ragged" if keys.page_table is None else "table"

    def pack(source: Source) -> bytes:
        pool, keys, lens, _ = source
        if isinstance(keys, Tensor):
            lens_address = 0 if lens is None else lens.data_ptr()
            listed = keys.data_ptr(), *strides, lens_address, *of_lens
            return SOURCE.pack(pool.k.data_ptr(), *cache, width, *codes, *listed, 0, 0, 0)
        rows, table = keys.rows, keys.page_table
        planned = keys.buffers[0].data_ptr(), *((0, 0) if table is None else (table.shape[1], table.data_ptr()))
        return SOURCE.pack(pool.k.data_ptr(), *cache, len(rows), 0, 0, rows.data_ptr(), 0, 0, 0, 0, 0, *planned)

    return Storage(listing, page_size, packing), pack


def decline(_: SparseCall) -> str:
    return "it has no kernel for these caches, strides or scale"


def bind(like: SparseCall, of_blocks: bool = False) -> Launch[SparseCall]:
    q, sources, scale, _, out, _, _, q_rope, invariant = like
    (tokens, heads, _), (key_dim, value_dim) = q.shape, sources[0].pool.widths()
    q_strides, out_strides = q.stride()[:2], out.stride()[:2]
    has_rope, rope_offset = q.shape[2] < key_dim, value_dim * q.itemsize  # apart from `q`, or else where in it
    rope_strides = q_rope.stride()[:2] if q_rope is not None and has_rope else q_strides
    bound = [each for index, source in enumerate(sources) if (each := _bind_source(source, index, q))]
    if not tokens or not len(sources) == len(bound) <= 2 or math.gcd(*q_strides, *rope_strides, *out_strides) % 8:
        return decline
    keys = sum(each.keys.shape[1] + _BLOCK_KEYS if isinstance(each.keys, Tensor) else MAX_LENGTH for each in sources)
    storages = tuple(storage._replace(listing="blocks") if of_blocks else storage for storage, _ in bound)
    chosen = Variant(heads, key_dim, q.dtype, storages, like.max_logits is not None, keys > RUN_KEYS)
    geometry, device = chosen.geometry()._replace(value_dim=value_dim), q.get_device()
    groups, processors = variant.head_groups(geometry), hopper.processors(device)
    usual_scale = SMALLEST_RATE < scale < LARGEST_RATE
    if variant.declines_latent(geometry, _WIDTHS) or not usual_scale or tokens * groups * _MOST_SPLITS >= 2**32:
        return decline

    widths = [source.keys.shape[1] if isinstance(source.keys, Tensor) else _PLANNED_KEYS for source in sources]
    tiles, rows = tokens * groups, -(-heads // groups)
    blocks = sum(-(-width // _BLOCK_KEYS) for width in widths)
    whole, splits = (tiles, 1) if invariant else cut(tiles, blocks, rows, processors)
    partials, word = (tiles - whole) * splits, arguments.fault_word()
    floats = (partials * _PARTIAL_BYTES + chosen.runs * processors * variant.run_bytes(geometry)) // 4

    def launch(call: SparseCall) -> str | None:
        q, sources, _, sink_logits, out, lse, max_logits, q_rope, _ = call
        q_address, out_address = q.data_ptr(), out.data_ptr()
        rope_address = q_rope.data_ptr() if q_rope is not None and has_rope else q_address + rope_offset
        if (q_address | rope_address | out_address | sources[0].pool.k.data_ptr() | sources[-1].pool.k.data_ptr()) % 16:
            return "a tensor does not start at a multiple of 16 bytes"
        # Not the stream's room, which another thread's kernel could overwrite between these two.
        held = empty((floats,), (1,), torch.float32, device) if floats else None
        stream, room = scratch.current_stream(device), 0 if held is None else held.data_ptr()
        fields = CALL.pack(
            b"".join([pack(source) for (_, pack), source in zip(bound, sources, strict=True)]),
            *(q_address, *q_strides, out_address, *out_strides, rope_address, *rope_strides),
            *[0 if each is None else each.data_ptr() for each in (lse, max_logits, sink_logits)],
            *(room, room + partials * _PARTIAL_BYTES, word, tokens, whole, splits, whole + partials, scale),
        )
        attend, combine = _kernels(chosen, device)
        attend.launch(min(whole + partials, processors), stream, fields)
        if partials:
            combine.launch((tiles - whole) * rows, stream, fields)
        return None

    return launch
