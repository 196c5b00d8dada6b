"""The ranges of FlashAttention's index arguments, checked under their own names and without a sync."""

import functools

import torch
from torch import Tensor

from pagefold._backends import dispatch, faults
from pagefold._backends.scratch import is_capturing
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import Mask
from pagefold._core.plan import Plan
from pagefold.indices import window_slots

_OWN_KEY = Mask(window=1)


class Limits:
    """Of one call. Where the host checks values, a bad one raises at once. Elsewhere one kernel checks them all.

    That kernel comes last, and so replaces any report that the core has made in its own names. Enter this around the
    core's calls, of which a later one may already raise what the first has reported.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_host = device, dispatch.checks_values(device)
        self._ranges: list[tuple[str, Tensor, int | Tensor, str]] = []
        self._deferred: list[tuple[Tensor, int | Tensor, int, bool]] = []  # see `refusals.Limit`

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is ValueError and not (self._device.type == "cuda" and is_capturing(self._device.index)):
            for each in self._ranges:
                _check_range(*each)

    def require(self, name: str, values: Tensor, limit: int | Tensor, meaning: str, cumulative: bool = False) -> None:
        """Each is from 0 to `limit`, which is one for all or one for each. `meaning` is one of a few fixed texts."""
        if self._on_host:
            _check_range(name, values, limit, meaning)
        else:
            self._ranges.append((name, values, limit, meaning))
            self._deferred.append((values, limit, _range_code(name, meaning), cumulative))

    def require_pages(self, name: str, planned: Plan, pages: int) -> None:
        """Gives the table's name to what the core finds. This comes after the limits that keep lengths inside it."""
        if not self._on_host and planned._capacity.tokens:
            from pagefold._backends.triton import refusals

            demands = refusals.demands_in(planned._schedule, planned._capacity.requests)
            self._deferred.append((demands[1:], pages, _page_code(name), False))

    def slots(self, name: str, written: Batch, tokens: int, cache: Cache) -> Tensor:
        """Of the new tokens. On a GPU a bad request gets none, and a length of 0, so that the others are served."""
        pages, page_size = cache.k.shape[:2]
        if self._on_host:
            return window_slots(written, _OWN_KEY, page_size, tokens=tokens, width=1)[0][:, 0]
        from pagefold._backends.triton import refusals  # slow to import

        assert written.page_table is not None
        step = written.query_offsets, written.seq_lens, written.page_table
        slots, lost = refusals.new_slots(self._deferred, *step, tokens, pages, page_size)
        self._deferred.append((lost, 0, _page_code(name), False))
        return slots

    def enforce(self, query_offsets: Tensor, out: Tensor, lse: Tensor | None) -> None:
        """For results in the core's layouts."""
        if self._deferred:
            from pagefold._backends.triton import refusals

            refusals.refuse_limits(self._deferred, query_offsets, out, lse)


def _check_range(name: str, values: Tensor, limit: int | Tensor, meaning: str) -> None:
    if (wrong := (values < 0) | (values.long() > limit)).any():
        index = int(wrong.nonzero()[0])
        most = limit if isinstance(limit, int) else int(limit[index])
        raise ValueError(f"{name}[{index}] is {int(values[index])}: pass 0 to {most}, {meaning}")


@functools.cache
def _range_code(name: str, meaning: str) -> int:
    return faults.code_of(f"{name}[{{index}}] is negative or too large: pass 0 to {meaning}")


@functools.cache
def _page_code(name: str) -> int:
    return faults.code_of(
        f"{name}[{{index}}] names a page outside the cache: "
        "a block_table or page_table must name one inside wherever a key is seen or written"
    )
