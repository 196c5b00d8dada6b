"""A step's later layers, for an adapter that pays for each microsecond of the host and owns its caches."""

from typing import Any

from torch import Tensor

from pagefold._contract.calls import AppendCall, quick
from pagefold._core import append, attention
from pagefold._core.cache import Cache
from pagefold._core.memo import checked_calls
from pagefold._core.plan import Plan
from pagefold._torch.gate import guard_of, readmitter
from pagefold._torch.tracing import traced


class NextLayers:
    """An `append` and an `attention` that have passed, to be made again with other tensors of the same layouts.

    The caches have no scales, and no one else has their tensors. So those cannot have been resized, saved for a
    gradient or given as new tokens, and most of the two calls' checks fall away.
    """

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, slots: Tensor, plan: Plan, given: tuple[float | None, ...]
    ) -> None:
        """`given` is the scale and the soft cap."""
        self._slots, self._schedule, self._given = slots, plan._schedule, (*given, None, None)
        self._append: Any = checked_calls.get(append._signature(cache, k, v))
        self._attend: Any = checked_calls.get(attention._signature(None, cache, plan, self._given, None, False))
        self._is_bound = False
        if self._append and self._attend and not traced(q, k, v):  # another thread may have bound other layouts since
            self._is_bound = self._append.takes(k, v, slots) and self._attend.takes(q, None, None)
            self._takes_tokens, self._takes_cache = readmitter(q, k, v), guard_of(cache._k, cache._v)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> Tensor | None:
        """What `attention` returns. None if they differ, and nothing is then written."""
        if not self._is_bound or traced(q, k, v) or not self._takes_tokens(q, k, v):
            return None
        if not self._takes_cache(cache._k, cache._v):
            return None
        self._append.launch(quick(AppendCall, (cache._pool, k, v, self._slots)))
        self._attend.launch(call := self._attend.call_of(self._schedule, q, None, cache._pool, self._given, None))
        return call.out
