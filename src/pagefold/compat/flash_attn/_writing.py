"""The new tokens of `flash_attn_with_kvcache`: where they go, and their rotation. torch.compile traces `write`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._core.append import append
from pagefold._core.cache import Cache
from pagefold._core.rotary import Rotary
from pagefold._core.validate import FP8_DTYPES
from pagefold._torch.overlap import require_separate
from pagefold.compat.flash_attn._call import Call, as_rows, request_count, token_count
from pagefold.compat.flash_attn._kept import steps
from pagefold.compat.flash_attn._limits import Limits
from pagefold.compat.flash_attn._requests import Requests, holder_of, offsets_of, owners
from pagefold.compat.flash_attn._window import window_of


class Places(NamedTuple):
    slots: Tensor | None  # all are None in a call without new tokens
    lengths: Tensor | None  # once the new tokens are in
    lost: Tensor | None  # see `Limits.find_slots`
    k_angles: Tensor | None  # each token's cosines and then its sines
    q_angles: Tensor | None  # None if they are the keys'


NOWHERE = Places(None, None, None, None, None)


def empty_places(call: Call) -> Places:
    t: Any = call.tensors
    q, cos, requests, tokens = t.q, t.rotary_cos, request_count(t), token_count(t.new_k)
    k_angles = q_angles = None
    if cos is not None and cos.shape[1] > 0:
        dtype = torch.float32 if cos.dtype in FP8_DTYPES else cos.dtype
        k_angles = q.new_empty((tokens, 2 * cos.shape[1]), dtype=dtype)
        even = q.ndim == t.new_k.ndim == 4 and q.shape[1] == t.new_k.shape[1]
        if not (even and (q.shape[1] == 1 or (call.options.causal and t.dynamic_causal is None))):
            q_angles = q.new_empty((token_count(q), 2 * cos.shape[1]), dtype=dtype)
    slots, lengths = (q.new_empty(size, dtype=torch.int64) for size in (tokens, requests))
    return Places(slots, lengths, q.new_empty(requests + 1, dtype=torch.int32), k_angles, q_angles)


def require_room(call: Call, limits: Limits, requests: Requests) -> tuple[Tensor, Tensor | int]:
    """Returns the offsets of the new tokens, and how many each request has."""
    t: Any = call.tensors
    _, _, cached, table, _ = requests
    assert cached is not None and table is not None
    offsets = offsets_of(limits, "cu_seqlens_k_new", t.cu_seqlens_k_new, t.new_k)
    counts = _counts(t.new_k, offsets)
    capacity = table.shape[1] * t.k.shape[1]
    limits.require("cache_seqlens", cached, capacity - counts, f"the room that its new keys leave in {holder_of(call)}")
    if t.rotary_cos is not None:
        name, starts = ("cache_seqlens", cached) if t.rotary_seqlens is None else ("rotary_seqlens", t.rotary_seqlens)
        rows: Any = _counts(t.q, requests.offsets)
        if not queries_advance(call):
            rows = min(rows, 1) if isinstance(rows, int) else rows.clamp(max=1)
        for each in (counts, rows):
            limits.require(name, starts, len(t.rotary_cos) - each, "the room that its tokens leave in rotary_cos")
    return offsets, counts


def _counts(tokens: Tensor, offsets: Tensor) -> Tensor | int:
    return tokens.shape[1] if tokens.ndim == 4 else offsets.diff().long()


def queries_advance(call: Call) -> bool:
    """Otherwise all of a request's queries stand at its start."""
    window = window_of(call)
    return window.left is not None or window.right is not None or call.options.chunk > 0


def locate(call: Call, limits: Limits, requests: Requests, places: Any) -> None:
    """Fills `places`."""
    t: Any = call.tensors
    for name, side in (("k_cache", t.k), ("v_cache", t.v)):
        require_separate(name, side, {"q": t.q, "qv": t.qv})
    offsets, counts = require_room(call, limits, requests)
    _, _, cached, table, _ = requests
    assert cached is not None and table is not None
    torch.add(cached, counts, out=places.lengths)
    limits.find_slots((offsets, places.lengths, table), t.k, places.slots, places.lost)
    starts = cached if t.rotary_seqlens is None else t.rotary_seqlens
    for angles, tokens, own, advancing in (
        (places.k_angles, t.new_k, offsets, True),
        (places.q_angles, t.q, requests.offsets, queries_advance(call)),
    ):
        if angles is not None and len(angles) and len(starts):
            # The clamp is for padding rows, and for requests that a GPU has yet to refuse.
            positions = _positions(tokens, own, starts, advancing).clamp(0, len(t.rotary_cos) - 1)
            torch.cat([_rows_of(each, positions) for each in (t.rotary_cos, t.rotary_sin)], 1, out=angles)


def _positions(tokens: Tensor, offsets: Tensor, starts: Tensor, advancing: bool) -> Tensor:
    if tokens.ndim == 4:
        length = tokens.shape[1]
        return starts if length == 1 else (starts[:, None] + steps(length, int(advancing), starts.device)).flatten()
    owner = owners(offsets, len(tokens))
    return starts[owner] + (steps(len(tokens), 1, starts.device) - offsets[owner] if advancing else 0)


def _rows_of(table: Tensor, positions: Tensor) -> Tensor:
    if table.dtype in FP8_DTYPES:
        return table.view(torch.uint8).index_select(0, positions).view(table.dtype).float()
    return table.index_select(0, positions)


def write(call: Call, places: Any) -> Call:
    """Returns the call with its queries rotated."""
    t: Any = call.tensors
    cache, keys, values = Cache(t.k, t.v), as_rows(t.new_k), as_rows(t.new_v)  # without scales: FP8 comes as codes
    if places.k_angles is None:
        append(cache, keys, values, places.slots)
        return call

    def rotary(angles: Tensor) -> Rotary:
        return Rotary(angles, steps(angles.shape[0], 1, angles.device), interleaved=call.options.interleaved)

    rows = as_rows(t.q)
    q = rows.clone(memory_format=torch.contiguous_format)
    if keys.shape[0] > 0:
        together = q if places.q_angles is None else None
        append(cache, keys, values, places.slots, rotary=rotary(places.k_angles), q=together)
    if places.q_angles is not None and q.shape[0] > 0:  # `append` rotates q even where it writes nothing
        unused, nowhere = Cache.latent(q.new_empty((1, q.shape[2])), 1), places.slots.new_full(q.shape[:1], -1)
        append(unused, rows[:, :1], None, nowhere, rotary=rotary(places.q_angles), q=q)
    return Call(t._replace(q=q.view(t.q.shape)), call.options, call.sizes)
