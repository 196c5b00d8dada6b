"""Writing new tokens into a cache."""

from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor

from pagefold import _ops, _validate
from pagefold._backends import dispatch
from pagefold._cache import Cache
from pagefold._memo import UNREADABLE, Memo, layout_of
from pagefold._validate import FLOAT_DTYPES, INDEX_DTYPES, QUANTISED_DTYPES

_known_calls: Memo[_ops.BoundAppend] = Memo()


def append(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    """Writes each token to its slot. An FP8 cache gets `value / scale`, rounded to nearest and saturated.

    Args:
        cache: Paged or ragged.
        k: `[tokens, kv_heads, dim]` in the cache's dtype; float32, float16 or bfloat16 for an FP8 or packed cache.
        v: `[tokens, kv_heads, v_dim]`, likewise, or None for a latent cache. Both may be views of the cache, to move
            tokens within it.
        slots: `[tokens]`, each `page * page_size + offset` (the row, in a ragged cache). -1 writes nothing.
            Tokens may share a slot, as padding does in some engines: each stored element then comes from one of them.
    """
    if type(cache) is not Cache:
        _validate.instance("cache", cache, Cache)
    if _ops.traced(cache._k, cache._v, k, slots):
        _check(cache, k, v, slots)
        _ops.trace_append(cache, k, v, slots)
        return
    signature = _signature(cache, k, v, slots)
    call = _known_calls.get(signature)
    if call is None:
        _check(cache, k, v, slots)
        call = _ops.BoundAppend(cache._pool, k, v, slots)
        _known_calls.remember(signature, call)
    if not cache._known_writable:
        _ops.check_writable(cache._pool)
        object.__setattr__(cache, "_known_writable", True)
    call.run(cache._pool, k, v, slots)


def _signature(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> Hashable:
    """All that `_check` and `BoundAppend` read."""
    cache_layout = cache._signature()
    try:
        new = layout_of(k), v is None or layout_of(v), layout_of(slots)
    except UNREADABLE:
        return None
    return cache_layout, new, torch.is_grad_enabled(), dispatch.forced_choice()


def _check(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    dtype, device = cache._k.dtype, cache._k.device
    _validate.tensor("slots", slots, INDEX_DTYPES, ("tokens",))
    _validate.tensor("k", k, FLOAT_DTYPES if dtype in QUANTISED_DTYPES else (dtype,))
    kv_heads, (key_dim, value_dim) = cache._k.shape[-2], cache._pool.widths()
    sides = [("k", k, key_dim)]
    if not cache._pool.latent:
        _validate.tensor("v", v, (k.dtype,))
        sides.append(("v", cast(Tensor, v), value_dim))
    elif v is not None:
        raise ValueError(f"v is a {type(v).__name__} but a latent cache's values are part of its keys: pass v=None")
    for name, new, dim in sides:
        _validate.shape(name, new, (slots.shape[0], kv_heads, dim), "the cache's [kv_heads, dim] for each of slots")
        _validate.on_device(name, new, device, "the cache")
    _validate.on_device("slots", slots, device, "the cache")
    _validate.no_gradient(k=k, v=v, cache=cache._k if cache._k.requires_grad else cache._v)
