"""Reading and copying the tokens of a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.copy_slots import check_copy
from pagefold._core.read import check_slots
from pagefold.reference._formats import decode, decode_side, token_bytes


def read(cache: Cache, slots: Tensor) -> tuple[Tensor, Tensor | None]:
    """What `pagefold.read` rounds, in float64."""
    check_slots(cache, slots)
    cache._signature()
    capacity, live = cache.k.shape[:-2].numel(), slots != -1
    if ((slots < -1) | (slots.long() >= capacity)).any():
        raise ValueError(f"slots names a slot outside the cache's {capacity}: name one inside, or pass -1 for zeros")
    found = read_slots(cache, slots[live].long())
    k, v = (side.new_zeros((len(slots), *side.shape[1:])).index_put_((live,), side) for side in found)
    return k, None if cache._pool.latent else v


def copy_slots(caches: Sequence[Cache], source: Tensor, target: Tensor) -> None:
    """What `pagefold.copy_slots` writes."""
    check_copy(caches, source, target)
    named = (source != -1) & (target != -1)
    pairs, writes = torch.stack([source[named].long(), target[named].long()]), []
    for cache in caches:
        cache._signature()
        capacity, format = cache.k.shape[:-2].numel(), cache._pool.format
        if ((pairs < 0) | (pairs >= capacity)).any():
            raise ValueError(f"source or target names a slot outside a cache's {capacity}: name one inside, or pass -1")
        for stored in cache._pool.stored().values():
            if format.packing:
                tensor = stored[:, :, 0]
                old, new = (token_bytes(tensor, format.name, slots) for slots in pairs)
            else:
                tensor = stored.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[stored.itemsize])
                old, new = (torch.unravel_index(slots, tensor.shape[:-2]) for slots in pairs)
            writes.append((tensor, new, tensor[old]))
    for tensor, place, values in writes:
        tensor[place] = values


def gather(cache: Cache, batch: Batch, request: int, keys: Tensor) -> tuple[Tensor, Tensor]:
    """A request's `keys` and their values, each float64 `[keys, kv_heads, dim]`."""

    def checked(name: str, indices: Tensor, count: int, unit: str) -> Tensor:
        if ((indices < 0) | (indices >= count)).any():
            raise ValueError(f"{name} takes request {request} outside the {count} {unit}: correct it")
        return indices.long()

    place: tuple[Tensor, ...]
    if batch.page_table is None:
        place = (checked("seq_lens", batch.seq_lens[:request].sum() + keys, len(cache.k), "rows of the cache"),)
    else:
        table, page_size = batch.page_table[request], cache.k.shape[1]
        columns = keys // page_size // (1 if batch.shard is None else batch.shard[1])
        pages = table[checked("seq_lens", columns, len(table), "columns of page_table")]
        place = (checked("page_table", pages, len(cache.k), "pages of the cache"), keys % page_size)
    return read_places(cache, place)


def read_slots(cache: Cache, slots: Tensor) -> tuple[Tensor, Tensor]:
    return read_places(cache, (slots,) if cache.k.ndim == 3 else (slots // cache.k.shape[1], slots % cache.k.shape[1]))


def read_places(cache: Cache, place: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    if cache._pool.format.packing:
        latents = decode(cache.k[:, :, 0], cache._pool.format.name, *place)[:, None]
        return latents, latents[..., :512]
    return (
        decode_side(cache.k, cache.k_block_scales, cache.k_scale, place),
        decode_side(cache.v, cache.v_block_scales, cache.v_scale, place),
    )
