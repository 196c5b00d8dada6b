"""Writing new tokens into a cache."""

from collections.abc import Hashable
from typing import Any, cast

from torch import Tensor, is_grad_enabled

from pagefold._backends.choice import forced_choice
from pagefold._contract.calls import AppendCall, RotaryCall, quick
from pagefold._core import validate
from pagefold._core.append_run import BoundAppend, BoundRotary, check_writable
from pagefold._core.cache import Cache
from pagefold._core.compiled_append import TracedRotary, append_operator, rotary_operator
from pagefold._core.memo import UNREADABLE, checked_calls
from pagefold._core.rotary import Rotary, check_rotary
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch.tracing import traced


def append(
    cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor, *, rotary: Rotary | None = None, q: Tensor | None = None
) -> None:
    """Writes each token to its slot. Codes are rounded to nearest and saturated, and written with their scales.

    Args:
        cache: Paged or ragged.
        k: `[tokens, kv_heads, dim]` in the cache's dtype; float32, float16 or bfloat16 if both sides are quantised.
        v: `[tokens, kv_heads, v_dim]`, likewise, or None for a latent cache. Both may be views of the cache, to move
            tokens within it.
        slots: `[tokens]`, each `page * page_size + offset` (the row, in a ragged cache). -1 writes nothing.
            Tokens may share a slot, as padding does in some engines: each code and scale then comes from one of them.
        rotary: Rotates the keys as they are written, and leaves `k` as it is.
        q: `[tokens, heads, dim]` in the dtype of `k`, which `rotary` rotates in place, whatever a token's slot.
            With `rotary.last` it may have another width than `k`, as MLA's queries do before they are absorbed.
    """
    if type(cache) is not Cache:
        validate.instance("cache", cache, Cache)
    if rotary is not None or q is not None:
        _append_rotated(cache, k, v, slots, rotary, q)
        return
    if traced(cache._k, cache._v, k, k if v is None else v, slots):
        _check(cache, k, v, slots)
        append_operator(AppendCall(cache._pool_for(True), k, v, slots))
        return
    if v is k:
        v = k.detach()  # a guard takes each tensor once
    signature, call = _signature(cache, k, v), quick(AppendCall, (cache._pool, k, v, slots))
    bound = checked_calls.get(signature)
    if bound is None or not bound.takes(k, v, slots):
        _check(cache, k, v, slots)
        checked_calls.remember(signature, bound := BoundAppend(call))
    if not cache._known_writable:
        check_writable(cache._pool)
        object.__setattr__(cache, "_known_writable", True)
    bound.run(call)


def _signature(cache: Cache, k: Tensor, v: Tensor | None) -> Hashable:
    """All that `_check` and `BoundAppend` read, but for the new tensors' layouts, which the latter compares."""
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


def _append_rotated(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor, rotary: Any, q: Tensor | None) -> None:
    if rotary is None:
        raise ValueError("q is given without rotary, and would stay as it is: pass a pagefold.Rotary, or leave q out")
    validate.instance("rotary", rotary, Rotary)
    cos_sin, positions, interleaved, last = rotary.cos_sin, rotary.positions, rotary.interleaved, rotary.last
    given = [each for each in (k, v, slots, cos_sin, positions, q) if each is not None]
    if traced(cache._k, cache._v, *given):
        _check_rotated(cache, k, v, slots, rotary, q)
        rotary_operator(TracedRotary(cache._pool_for(True), k, v, slots, cos_sin, positions, interleaved, last, q))
        return
    signature = _signature(cache, k, v)
    signature = signature and (signature, interleaved, last, q is None, cos_sin.shape)
    call = RotaryCall(AppendCall(cache._pool, k, v, slots), cos_sin, positions, interleaved, last, q)
    if (bound := checked_calls.get(signature)) is None or not bound.takes((k, v, slots, cos_sin, positions, q)):
        _check_rotated(cache, k, v, slots, rotary, q)
        checked_calls.remember(signature, bound := BoundRotary(call))
    if not cache._known_writable:
        check_writable(cache._pool)
        object.__setattr__(cache, "_known_writable", True)
    bound.run(call)


def _check_rotated(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor, rotary: Rotary, q: Tensor | None) -> None:
    _check(cache, k, v, slots)
    check_rotary(rotary, "k", k)
    if q is not None:
        validate.tensor("q", q, (k.dtype,), ("tokens", "heads", "dim"))
        width, meaning = (q.shape[2], "the tokens of k") if rotary.last else (k.shape[2], "the tokens and width of k")
        validate.shape("q", q, (k.shape[0], q.shape[1], width), meaning)
        validate.on_device("q", q, k.device, "the cache")
        check_rotary(rotary, "q", q)
        validate.unit_stride("q", q)
        validate.no_gradient(q=q)
