"""The step from checked arguments to a back end."""

from torch import Tensor

from pagefold._backends import dispatch
from pagefold._backends.interface import Schedule, Scoring
from pagefold._cache import Cache
from pagefold._overlap import require_separate


def attend(
    schedule: Schedule, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None, callers_out: bool
) -> None:
    pool = cache._pool
    if callers_out:
        require_separate("out", out, {"q": q, "cache.k": pool.k, "cache.v": pool.v})
    dispatch.attend(schedule, q, pool, scoring, out, lse)


def append(cache: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None:
    pool = cache._pool
    require_separate("cache.k", pool.k, {"cache.v": pool.v})
    require_separate("cache.v", pool.v, {})
    dispatch.append(pool, k, v, slots)


def merge(outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    # Each element is read before it is written, so `out` may be exactly one of the parts.
    others = {
        f"outs[{index}]": part
        for index, part in enumerate(outs)
        if (part.data_ptr(), part.stride()) != (out.data_ptr(), out.stride())
    }
    require_separate("out", out, others)
    dispatch.merge(outs, lses, sink_logits, out, lse)
