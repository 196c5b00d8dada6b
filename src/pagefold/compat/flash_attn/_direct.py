"""The usual calls, whose index tensors reach the core as they are. Its checks then serve, and cost no launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagefold._backends import dispatch, faults
from pagefold._contract.calls import quick
from pagefold._core.validate import FLOAT_DTYPES
from pagefold._torch.allocate import allocator
from pagefold._torch.gate import mark_written
from pagefold._torch.overlap import Neighbours, overlaps_itself
from pagefold.compat.flash_attn._call import Call, Tensors, request_count, token_count
from pagefold.compat.flash_attn._limits import Limits
from pagefold.compat.flash_attn._reading import Reader
from pagefold.compat.flash_attn._requests import Requests, keys_of, plain_requests, requests_of
from pagefold.compat.flash_attn._writing import queries_advance

_K, _V, _OUT = Tensors._fields.index("k"), Tensors._fields.index("v"), len(Tensors._fields)


def is_direct(call: Call, out: Tensor | None, reader: Reader) -> bool:
    t, (window, ranged, *_) = call.tensors, reader.route
    if ranged or window.rows_lost or window.keys_lost or not (token_count(t.q) and request_count(t) and t.v.numel()):
        return False
    if any(each is not None for each in (t.seqused_q, t.cache_leftpad, t.cp_tot_seqused_k, t.gather_kv_indices)):
        return False
    paged = call.options.cached or t.table is not None
    if (t.cu_seqlens_k if paged else t.lengths) is not None or (t.table is not None and t.cache_batch_idx is not None):
        return False
    return (out is None or not overlaps_itself(out)) and (t.new_k is None or _appends_evenly(t))


def _appends_evenly(t: Any) -> bool:
    """Whether `append_even` takes the new tokens."""
    if t.q.ndim != 4 or t.new_k.ndim != 4 or not t.new_k.numel() or overlaps_itself(t.k) or overlaps_itself(t.v):
        return False
    read = [t.new_k, t.new_v]
    if (cos := t.rotary_cos) is not None:
        read += t.q, cos, t.rotary_sin
        floats = t.k.dtype in FLOAT_DTYPES and cos.dtype in FLOAT_DTYPES and cos.dtype == t.rotary_sin.dtype
        if not (floats and cos.numel() and t.q.shape[1] == t.new_k.shape[1] and t.rotary_seqlens is None):
            return False
    return all(each.stride(-1) == 1 for each in read)


class Direct:
    """For calls that differ from one that `is_direct` only in addresses, values and `Sizes`. It keeps no tensor."""

    def __init__(self, like: Call, out: Tensor | None, reader: Reader) -> None:
        t, tensors = like.tensors, (*like.tensors, out)
        self._reader, self._device, self._writes = reader, t.q.device, t.new_k is not None
        written = [_K, _V] * self._writes + [_OUT] * (out is not None)
        present = [place for place, each in enumerate(tensors) if each is not None]
        pairs = [(own, other) for own in written for other in present if other not in written or other < own]
        self._neighbours = Neighbours(tensors, pairs) if pairs else None
        self._new_lengths = allocator((request_count(t),), torch.int32, t.q.device)
        self._new_q = None if t.rotary_cos is None else allocator(tuple(t.q.shape), t.q.dtype, t.q.device)
        self._takes_keys = all(own is given for own, given in zip(keys_of(like), (t.k, t.v), strict=False))
        self._append: Callable[[Any], None] | None = None

    def serves(self, call: Call, out: Tensor | None) -> bool:
        """Where the host checks values, it does so before any token is written."""
        if self._writes and dispatch.checks_values(self._device):
            return False
        return self._neighbours is None or not self._neighbours.overlapping((*call.tensors, out))

    def run(self, call: Call, out: Tensor, lse: Tensor | None) -> None:
        reader, t = self._reader, call.tensors
        k, v, key_step = (t.k, t.v, 0) if self._takes_keys else keys_of(call)
        requests = plain_requests(call, key_step) if reader.needs_requests else None
        with faults.worded(reader.wording):
            if self._writes:
                call, requests = self._write(call, requests)
            try:
                reader.attend(call, (k, v), requests, (out, lse))
            except ValueError as error:
                if (limits := Limits(self._device)).on_host:  # raises the same under the caller's names
                    requests_of(call, limits, key_step)
                    limits.explain(error, call.options.names.table, False)
                raise

    def _write(self, call: Call, requests: Any) -> tuple[Call, Requests]:
        """Returns the call with its queries rotated, and the requests with their new lengths."""
        t, (offsets, _, cached, table, _) = call.tensors, requests
        lengths, turned = self._new_lengths(), self._new_q and self._new_q()
        rotation = (None,) * 4 if turned is None else (t.q, turned, t.rotary_cos, t.rotary_sin)
        tokens: Any = t.new_k, t.k, t.new_v, t.v, *rotation, cached, table, lengths
        if self._append is None:
            from pagefold._backends.triton.append_even import EvenAppend, bind  # slow to import

            self._append = bind(EvenAppend(*tokens), call.options.interleaved, queries_advance(call))
        faults.raise_pending()
        mark_written((t.k, t.v))
        self._append(tokens)
        if turned is not None:
            call = quick(Call, (quick(Tensors, (turned, *t[1:])), call.options, call.sizes))
        return call, quick(Requests, (offsets, None, lengths, table, None))
