"""The ranges of FlashAttention's index arguments, checked under their own names and without a sync."""

import functools

import torch
from torch import Tensor

from pagefold._backends import dispatch, faults
from pagefold._backends.faults import Fault
from pagefold._backends.scratch import is_capturing
from pagefold._core.batch import Batch
from pagefold._core.mask import Mask
from pagefold.compat.flash_attn._call import Call
from pagefold.indices import window_slots

_OWN_KEY = Mask(window=1)
_BAD_PAGE = "names a page or row outside the cache: name one inside wherever a key is seen or written"


class RangeError(ValueError, RuntimeError):
    """The second is what upstream raises, and so what its callers catch."""


class Limits:
    """Of one call. Where the host checks values, a bad one raises at once. Elsewhere one kernel checks them all.

    That kernel comes last, and so replaces any report that the core has made.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self.on_host = device, dispatch.checks_values(device)
        self._ranges: list[tuple[str, Tensor, int | Tensor, str]] = []
        self._deferred: list[tuple[Tensor, int | Tensor, int, bool]] = []  # see `refusals.Limit`

    def require(self, name: str, values: Tensor, limit: int | Tensor, meaning: str, cumulative: bool = False) -> None:
        """Each is from 0 to `limit`, which is one for all or one for each. `meaning` is one of a few fixed texts."""
        if self.on_host:
            _check_range(name, values, limit, meaning)
        else:
            self._ranges.append((name, values, limit, meaning))
            self._deferred.append((values, limit, _range_code(name, meaning), cumulative))

    def require_offsets(self, name: str, values: Tensor, rows: int, *, from_zero: bool, rising: bool = True) -> None:
        self.require(name, values, rows, "the number of rows that there are", cumulative=True)
        if rising:
            self.require(name, values[:-1], values[1:], "the next offset", cumulative=True)
        if from_zero:
            self.require(name, values[:1], 0, "the row at which the first request begins, which is 0", cumulative=True)

    def find_slots(self, step: tuple[Tensor, Tensor, Tensor], cache: Tensor, slots: Tensor, lost: Tensor) -> None:
        """For the new tokens of a `step`, which is a batch's three tensors.

        On a GPU a bad request gets none, a length of 0 and a mark in `lost`, so that the others are served.
        """
        pages, page_size = cache.shape[:2]
        if self.on_host:
            slots.copy_(window_slots(Batch(*step), _OWN_KEY, page_size, tokens=len(slots), width=1)[0][:, 0])
        else:
            from pagefold._backends.triton import refusals  # slow to import

            refusals.find_slots(self._deferred, *step, pages, page_size, slots, lost)

    def require_written(self, table_name: str, lost: Tensor) -> None:
        if not self.on_host:
            self._deferred.append((lost[:-1], 0, _page_code(f"{table_name}[{{index}}]"), False))

    def enforce(self, query_offsets: Tensor, out: Tensor, lse: Tensor | None) -> None:
        """For results in the core's layouts."""
        if self._deferred:
            from pagefold._backends.triton import refusals

            refusals.refuse_limits(self._deferred, query_offsets, out, lse)

    def explain(self, error: ValueError, table_name: str, renumbered: bool) -> None:
        """Raises a better error, if there is one. The core may already raise what its planner has just reported."""
        if not (self._device.type == "cuda" and is_capturing(self._device.index)):
            for each in self._ranges:
                _check_range(*each)
        if self.on_host and (message := str(error)).startswith("page_table["):
            rest = f" {_BAD_PAGE}" if renumbered else message.removeprefix("page_table")
            raise ValueError(table_name + rest) from None


def wording(call: Call, renumbered: bool) -> faults.Wording:
    """For the core's reports. If it has `renumbered` the requests, its index means nothing to the caller."""
    t, names = call.tensors, call.options.names
    by_rows = t.table is None and t.cache_batch_idx is not None
    lengths = "cu_seqlens_k" if t.lengths is None and t.cu_seqlens_k is not None else names.lengths
    return _wording(lengths, "cache_batch_idx" if by_rows else names.table, t.new_k is not None, renumbered)


@functools.cache
def _wording(lengths_name: str, table_name: str, writes: bool, renumbered: bool) -> faults.Wording:
    index = "" if renumbered else "[{index}]"
    offsets = "cu_seqlens_q is bad: start at 0, never fall, and end within the rows of q"
    key_offsets = "cu_seqlens_k is bad: start at 0 or later, never fall, and end within the rows of k"
    most = (
        "the room that its new keys leave in the cache, and in any rotary_cos"
        if writes
        else "as many keys as a request has room for"
    )
    scale = "holds a value that is not finite and positive: pass such a scale for KV head {index}"
    return (
        (Fault.QUERY_OFFSETS, faults.code_of(offsets)),
        (Fault.KEY_OFFSETS, faults.code_of(key_offsets)),
        (Fault.RAGGED, faults.code_of(key_offsets)),
        (Fault.SEQ_LENS, faults.code_of(f"{lengths_name}{index} is negative or too large: pass 0 to {most}")),
        (Fault.PAGE_TABLE, _page_code(table_name + index)),
        (Fault.K_SCALE, faults.code_of(f"k_descale or q_descale {scale}")),
        (Fault.V_SCALE, faults.code_of(f"v_descale {scale}")),
    )


def _check_range(name: str, values: Tensor, limit: int | Tensor, meaning: str) -> None:
    if (wrong := (values < 0) | (values.long() > limit)).any():
        index = int(wrong.nonzero()[0])
        most = limit if isinstance(limit, int) else int(limit[index])
        raise RangeError(f"{name}[{index}] is {int(values[index])}: pass 0 to {most}, {meaning}")


@functools.cache
def _range_code(name: str, meaning: str) -> int:
    return faults.code_of(f"{name}[{{index}}] is negative or too large: pass 0 to {meaning}")


@functools.cache
def _page_code(subject: str) -> int:
    return faults.code_of(f"{subject} {_BAD_PAGE}")
