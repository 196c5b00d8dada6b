"""Decoding a cache's tokens."""

from collections.abc import Hashable

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import ReadCall
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.memo import bound_once
from pagefold._core.validate import FLOAT_DTYPES, INDEX_DTYPES
from pagefold._torch import operator
from pagefold._torch.tracing import traced


def read(cache: Cache, slots: Tensor, *, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor | None]:
    """The keys and values that attention sees at these slots, decoded from any format.

    Args:
        cache: Of any kind.
        slots: `[tokens]`, as `append` takes them. -1 gives zeros.
        dtype: float32, float16 or bfloat16.

    Returns:
        New tensors `[tokens, kv_heads, dim]` and `[tokens, kv_heads, v_dim]`. The second is None for a latent cache.
    """
    check_slots(cache, slots)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype={dtype!r}: pass {' or '.join(map(str, FLOAT_DTYPES))}")
    validate.no_gradient(**cache._given)
    is_traced, (key_dim, value_dim) = traced(cache._k, cache._v, slots), cache._pool.widths()
    places = slots.shape[0], cache._k.shape[-2]
    k = slots.new_empty((*places, key_dim), dtype=dtype)
    v = None if cache._pool.latent else slots.new_empty((*places, value_dim), dtype=dtype)
    call = ReadCall(cache._pool_for(is_traced), slots, k, v)
    (_operator if is_traced else dispatch.run)(call)
    return k, v


def check_slots(cache: Cache, slots: Tensor) -> None:
    validate.instance("cache", cache, Cache)
    validate.tensor("slots", slots, INDEX_DTYPES, ("tokens",))
    validate.on_device("slots", slots, cache._k.device, "the cache")


def _run(call: ReadCall, layouts: Hashable) -> None:
    bound_once(layouts, dispatch.bind, call)(call)


_operator = operator.define("read", _run)
