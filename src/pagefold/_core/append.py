"""Writing new tokens into a cache."""

from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._backends.choice import forced_choice
from pagefold._contract.calls import AppendCall, quick
from pagefold._contract.geometry import Pool
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.memo import UNREADABLE, bound_once, checked_calls, layout_of
from pagefold._core.validate import FLOAT_DTYPES, INDEX_DTYPES, QUANTISED_DTYPES
from pagefold._torch import operator
from pagefold._torch.gate import admit, mark_written
from pagefold._torch.overlap import overlap, reach, require_separate
from pagefold._torch.tracing import traced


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
        validate.instance("cache", cache, Cache)
    if traced(cache._k, cache._v, k, slots):
        _check(cache, k, v, slots)
        _operator(AppendCall(cache._pool_for(True), k, v, slots))
        return
    signature, call = _signature(cache, k, v, slots), quick(AppendCall, (cache._pool, k, v, slots))
    bound = checked_calls.get(signature)
    if bound is None:
        _check(cache, k, v, slots)
        checked_calls.remember(signature, bound := _Bound(call))
    if not cache._known_writable:
        _check_writable(cache._pool)
        object.__setattr__(cache, "_known_writable", True)
    bound.run(call)


def _signature(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> Hashable:
    """All that `_check` and `_Bound` read."""
    cache_layout = cache._signature()
    try:
        new = layout_of(k), v is None or layout_of(v), layout_of(slots)
    except UNREADABLE:
        return None
    return "append", cache_layout, new, torch.is_grad_enabled(), forced_choice()


def _check(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    dtype, device = cache._k.dtype, cache._k.device
    validate.tensor("slots", slots, INDEX_DTYPES, ("tokens",))
    validate.tensor("k", k, FLOAT_DTYPES if dtype in QUANTISED_DTYPES else (dtype,))
    kv_heads, (key_dim, value_dim) = cache._k.shape[-2], cache._pool.widths()
    sides = [("k", k, key_dim)]
    if not cache._pool.latent:
        validate.tensor("v", v, (k.dtype,))
        sides.append(("v", cast(Tensor, v), value_dim))
    elif v is not None:
        raise ValueError(f"v is a {type(v).__name__} but a latent cache's values are part of its keys: pass v=None")
    for name, new, dim in sides:
        validate.shape(name, new, (slots.shape[0], kv_heads, dim), "the cache's [kv_heads, dim] for each of slots")
        validate.on_device(name, new, device, "the cache")
    validate.on_device("slots", slots, device, "the cache")
    validate.no_gradient(k=k, v=v, cache=cache._k if cache._k.requires_grad else cache._v)


def _check_writable(pool: Pool) -> None:
    require_separate("cache.k", pool.k, pool.scales() | ({} if pool.latent else {"cache.v": pool.v}))
    require_separate("cache.v", pool.v, pool.scales())


class _Bound:
    """For calls that differ from a checked one only in addresses and values. It keeps none of its tensors."""

    def __init__(self, call: AppendCall) -> None:
        pool, k, v, slots = call
        self._copies = k.stride(-1) != 1 or (v is not None and v.stride(-1) != 1)
        self._reaches = reach(pool.k), reach(pool.v), reach(k), reach(v), reach(slots)
        self._launch = dispatch.bind(_with_unit_strides(call) if self._copies else call)

    def run(self, call: AppendCall) -> None:
        (pool, k, v, slots), (keys_bytes, values_bytes, k_bytes, v_bytes, slots_bytes) = call, self._reaches
        keys, values, moves = pool.k.data_ptr(), pool.v.data_ptr(), False
        for name, read, size in (("k", k, k_bytes), ("v", v, v_bytes), ("slots", slots, slots_bytes)):
            if read is not None:
                admit(name, read, size)
                begin = read.data_ptr()
                if -size < begin - keys < keys_bytes or -size < begin - values < values_bytes:
                    moves = moves or overlap(read, pool.k) or overlap(read, pool.v)
        mark_written((pool.k, pool.v))
        if moves:  # tokens that move within the cache are copied first, or one could be overwritten before it is read
            dispatch.run(_with_unit_strides(AppendCall(pool, k.clone(), v if v is None else v.clone(), slots.clone())))
        else:
            self._launch(_with_unit_strides(call) if self._copies else call)


def _with_unit_strides(call: AppendCall) -> AppendCall:
    pool, k, v, slots = call
    return AppendCall(pool, validate.with_unit_stride(k), v if v is None else validate.with_unit_stride(v), slots)


def _run(call: AppendCall, layouts: Hashable) -> None:
    _check_writable(call.pool)
    bound_once(layouts, _Bound, call).run(call)


def _sides_apart(whole: operator.Arguments) -> list[operator.Arguments]:
    """An operator that wrote two inputs of one storage would get a copy of the second. Each then goes as a latent."""
    if not operator.are_distinct_aliases(whole["pool_k_memory"], whole["pool_v_memory"]):
        return [whole]
    keys = whole | {"pool_v_memory": None, "pool_v_view": (1,), "pool_v_scale": whole["pool_k_scale"], "v": None}
    values = {f"pool_k_{part}": whole[f"pool_v_{part}"] for part in ("memory", "view", "scale")}
    return [keys, keys | values | {"pool_v_scale": whole["pool_v_scale"], "k": whole["v"]}]


_operator = operator.define("append", _run, apart=_sides_apart)
