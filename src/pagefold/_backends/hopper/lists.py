"""Launches plan/lists.cu, which turns a call's chosen blocks into lists of keys for the dense or the sparse kernel."""

import functools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagefold._backends.hopper import arguments, compiler, structs, variant
from pagefold._backends.hopper.variant import LIST_IDS, LIST_UNITS, Variant
from pagefold._contract import settings
from pagefold._contract.calls import AttentionCall, broadcast_strides
from pagefold._torch.allocate import empty

if TYPE_CHECKING:
    from pagefold._backends.hopper.driver import Kernel

_DRAFT_KEYS = 64 + 2 * variant.BOX_KEYS  # a tree's, in whole units
_MOST_BYTES, _MOST_TILES, _TILE_BYTES = 1 << 30, 1 << 21, 48


@functools.cache
def _kernel(chosen: Variant, device: int) -> "Kernel":
    from pagefold._backends.hopper.driver import Kernel

    return Kernel(compiler.cubin_of("plan/lists.cu", chosen.header()), "list_blocks", device, variant.LISTER_BYTES)


class Lister:
    """For calls of one layout. `declined` says why it cannot serve them, or is None."""

    def __init__(self, like: AttentionCall, processors: int) -> None:
        schedule, q, pool, scoring, _, _, _, (ids, size, tail), bias = like
        geometry, table, self.declined = pool.geometry(q), schedule.page_table, None
        if ids is None or table is None or geometry.page_size is None:
            self.declined = "it has blocks of a ragged cache"
            return
        (tokens, heads, count), unit = ids.shape, math.gcd(size, geometry.page_size, variant.BOX_KEYS)
        self.variant = Variant(geometry, processors, list_unit=unit)
        keys, capacity, sharers = (count + tail) * size, table.shape[1] * geometry.page_size, self.variant.list_tokens()
        tile_tokens = min(1 if schedule.invariant else sharers, (LIST_UNITS * unit - _DRAFT_KEYS) // max(keys, 1))
        room = -(-(min(keys, capacity + unit) + _DRAFT_KEYS) // 128) * 128  # a token's, in keys
        token_bytes = 4 * (1 + room) if geometry.latent else room // 8 * (64 // unit + sharers)
        workspace = variant.sizes(geometry, processors, False).workspace_bytes
        self._lists_at = 0 if geometry.latent else workspace + 2 * _TILE_BYTES * tokens * geometry.kv_heads
        self._words = (self._lists_at + tokens * heads * token_bytes) // 4
        if scoring.alibi_slopes is not None or bias.values is not None:
            self.declined = "it has blocks beside ALiBi or a bias"
        elif not tile_tokens or capacity + _DRAFT_KEYS > LIST_IDS * size:
            self.declined = f"a token has over {LIST_UNITS * unit - _DRAFT_KEYS} keys, or a request {LIST_IDS} blocks"
        elif 4 * self._words > _MOST_BYTES or tokens * geometry.kv_heads >= _MOST_TILES:
            self.declined = f"the lists of its blocks would take over {_MOST_BYTES >> 20} MiB"
        elif pool.k.shape[:2].numel() >= 2**31:
            self.declined = "it has blocks of a cache with over 2^31 slots"
        # The last split to end reads them all, at about the cost of a block each.
        splits = 1 if schedule.invariant else settings.forced_splits or max(math.isqrt(keys // 100), 1)
        self._of_ids = *(stride * ids.itemsize for stride in broadcast_strides(ids)), ids.itemsize, token_bytes
        stripes = processors // variant.halves(geometry) // geometry.kv_heads
        stripes = 0 if schedule.invariant else min(stripes, settings.forced_splits or stripes)
        sizes = tokens, len(schedule.rows), pool.k.shape[0], heads, count, size, tail
        self._counts = *sizes, tile_tokens, splits, stripes
        spread = next(ctas for ctas in range(2 * processors, 0, -1) if math.gcd(ctas, tile_tokens or 1) == 1)
        self._grid, self._width = min(tokens * heads, spread), table.shape[1]

    def pack(self, call: AttentionCall, room: Tensor, counter: int) -> bytes:
        schedule, work = call.schedule, room.data_ptr()
        return structs.CHOICE.pack(
            *(call.blocks.ids.data_ptr(), *self._of_ids, self._width, schedule.page_table.data_ptr()),  # type: ignore[union-attr]
            *(schedule.rows.data_ptr(), schedule.buffers[0].data_ptr(), counter, arguments.fault_word()),
            *(work, work + self._lists_at, *self._counts),
        )

    def room(self, call: AttentionCall) -> Tensor:
        """Not the stream's, which another thread's kernel could overwrite before the next reads it."""
        return empty((self._words,), (1,), torch.int32, call.q.get_device())

    def __call__(self, call: AttentionCall, stream: int, counter: int) -> Tensor:
        """A `Workspace` and its lists, or over a latent cache each token's number of slots and then those."""
        room = self.room(call)
        _kernel(self.variant, room.get_device()).launch(self._grid, stream, self.pack(call, room, counter))
        return room
