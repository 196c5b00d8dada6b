"""Writing new tokens into a cache."""

import itertools
from collections.abc import Hashable
from typing import Any, cast

from torch import Tensor, is_grad_enabled

from pagefold._backends import dispatch
from pagefold._backends.choice import forced_choice
from pagefold._contract.calls import AppendCall, quick
from pagefold._contract.formats import FORMATS
from pagefold._contract.geometry import Pool
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.memo import UNREADABLE, bound_once, checked_calls
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch import operator
from pagefold._torch.gate import mark_written, rows_guard_of
from pagefold._torch.overlap import overlap, reach, require_separate
from pagefold._torch.placement import byte_range, moved_into
from pagefold._torch.tracing import traced

_TOKEN_SCALES = Pool._fields.index("k_token_scales"), Pool._fields.index("v_token_scales")
_PARTS = ("k", "v", "k_scales", "v_scales")  # of a `PlacedPool`


def append(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    """Writes each token to its slot. Codes are rounded to nearest and saturated, and written with their scales.

    Args:
        cache: Paged or ragged.
        k: `[tokens, kv_heads, dim]` in the cache's dtype; float32, float16 or bfloat16 if both sides are quantised.
        v: `[tokens, kv_heads, v_dim]`, likewise, or None for a latent cache. Both may be views of the cache, to move
            tokens within it.
        slots: `[tokens]`, each `page * page_size + offset` (the row, in a ragged cache). -1 writes nothing.
            Tokens may share a slot, as padding does in some engines: each code and scale then comes from one of them.
    """
    if type(cache) is not Cache:
        validate.instance("cache", cache, Cache)
    if traced(cache._k, cache._v, k, k if v is None else v, slots):
        _check(cache, k, v, slots)
        _operator(AppendCall(cache._pool_for(True), k, v, slots))
        return
    if v is k:
        v = k.detach()  # a guard takes each tensor once
    signature, call = _signature(cache, k, v), quick(AppendCall, (cache._pool, k, v, slots))
    bound = checked_calls.get(signature)
    if bound is None or not bound.takes(k, v, slots):
        _check(cache, k, v, slots)
        checked_calls.remember(signature, bound := _Bound(call))
    if not cache._known_writable:
        _check_writable(cache._pool)
        object.__setattr__(cache, "_known_writable", True)
    bound.run(call)


def _signature(cache: Cache, k: Tensor, v: Tensor | None) -> Hashable:
    """All that `_check` and `_Bound` read, but for the new tensors' layouts, which the latter compares."""
    cache_layout = (cache._watch or cache._new_watch()).signature()
    try:
        tokens, strides = k.shape[0], k.stride()  # the strides keep a model's kinds of layer apart
    except (*UNREADABLE, IndexError):
        return None
    return "append", cache_layout, tokens if tokens < 2 else 2, strides, v is None, is_grad_enabled(), forced_choice()


def _check(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    format, device = cache._pool.format, cache._k.device
    validate.tensor("slots", slots, INDEX_DTYPES, ("tokens",))
    validate.tensor("k", k, validate.dtypes_beside(format))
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
    if not format.is_uniform:
        validate.no_gradient(**cache._given)


def _check_writable(pool: Pool) -> None:
    require_separate("cache.k", pool.k, pool.scales() | ({} if pool.latent else {"cache.v": pool.v}))
    require_separate("cache.v", pool.v, pool.scales())
    for name, scales in pool.token_scales().items():
        require_separate(name, scales, pool.scales() | {name: None})


class _Bound:
    """For calls that differ from a checked one only in addresses, values and token count. It keeps no tensor."""

    def __init__(self, call: AppendCall) -> None:
        pool: Any
        pool, k, v, slots = call
        read = (k, slots) if v is None else (k, slots, v)
        self._copies = k.stride(-1) != 1 or (v is not None and v.stride(-1) != 1)
        self._guard, self._reaches = rows_guard_of(*read), (reach(pool.k), reach(pool.v))
        self._scale_reaches = [(place, reach(pool[place])) for place in _TOKEN_SCALES if pool[place] is not None]
        self._sizes = []  # each one's bytes for an element; and it reaches `base + tokens * step`
        for each in read:
            step = each.stride(0) * each.itemsize
            self._sizes.append((each.itemsize, reach(each) - each.shape[0] * step, step))
        self._launch = dispatch.bind(_with_unit_strides(call) if self._copies else call)

    def takes(self, k: Tensor, v: Tensor | None, slots: Tensor) -> bool:
        """Whether they have these layouts, for as many tokens each, and would be admitted."""
        read, tokens = (k, slots) if v is None else (k, slots, v), k.shape[0]
        try:
            for each, (item, base, step) in zip(read, self._sizes):  # noqa: B905 (`strict` takes time)
                needed = each.storage_offset() * item + base + tokens * step
                if each.is_nested or each.untyped_storage().nbytes() < needed or each.shape[0] != tokens:
                    return False
        except (RuntimeError, IndexError):  # sparse, or without axes
            return False
        return self._guard(*read)

    def run(self, call: AppendCall) -> None:
        pool: Any
        (pool, k, v, slots), (keys_bytes, values_bytes) = call, self._reaches
        keys, values, tokens, moves = pool.k.data_ptr(), pool.v.data_ptr(), k.shape[0], False
        read: Any
        for read, (_, base, step) in zip((k, slots, v), self._sizes):  # noqa: B905
            begin, size = read.data_ptr(), base + tokens * step
            if -size < begin - keys < keys_bytes or -size < begin - values < values_bytes:
                moves = moves or overlap(read, pool.k) or overlap(read, pool.v)
            for place, scale_bytes in self._scale_reaches:
                if -size < begin - pool[place].data_ptr() < scale_bytes:
                    moves = moves or overlap(read, pool[place])
        mark_written((pool.k, pool.v))
        if self._scale_reaches:
            mark_written([pool[place] for place, _ in self._scale_reaches])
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
    format = FORMATS[whole["pool_format"]]
    if not format.is_uniform:
        whole = _in_fewest_memories(whole)
    sides = [[whole[f"pool_{side}_memory"], whole[f"pool_{side}_scales_memory"]] for side in "kv"]
    for side, (codes, scales) in zip("kv", sides, strict=True):
        _require_apart(side, codes, scales)
    if not any(operator.are_distinct_aliases(a, b) for a in sides[0] for b in sides[1]):
        return [whole]

    def alone(side: str, coding: str) -> operator.Arguments:
        parts = ("memory", "view", "scales_memory", "scales_view", "scale")
        own = {f"pool_k_{part}": whole[f"pool_{side}_{part}"] for part in parts}
        absent = {f"pool_v_{part}": value for part, value in zip(parts, (None, (1,), None, ()), strict=False)}
        return (
            whole
            | own
            | absent
            | {"pool_v_scale": own["pool_k_scale"], "pool_format": coding, "k": whole[side], "v": None}
        )

    return [alone("k", format.k.name), alone("v", format.v.name)]


def _in_fewest_memories(whole: operator.Arguments) -> operator.Arguments:
    whole = {**whole}
    for host, part in itertools.permutations(_PARTS, 2):
        outer, memory, view = whole[f"pool_{host}_memory"], f"pool_{part}_memory", f"pool_{part}_view"
        if operator.are_distinct_aliases(outer, whole[memory]):
            whole[memory], whole[view] = moved_into(outer, whole[memory], whole[view]) or (whole[memory], whole[view])
    return whole


def _require_apart(side: str, codes: Any, scales: Any) -> None:
    """One kernel writes both. torch would write each back whole, the later over the earlier."""
    if operator.are_distinct_aliases(codes, scales):
        (begin, end), (scales_begin, scales_end) = byte_range(codes), byte_range(scales)
        if begin < scales_end and scales_begin < end:
            raise ValueError(
                f"cache.{side} and its scales were cut from one pool in a way that torch.compile loses track of: make "
                f"the Cache outside the compiled function, or view the whole pool as {codes.dtype} before slicing it"
            )


_operator = operator.define("append", _run, apart=_sides_apart)
