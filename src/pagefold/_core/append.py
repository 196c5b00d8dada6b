"""Writing new tokens into a cache."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

from torch import Tensor, is_grad_enabled

from pagefold._backends import dispatch
from pagefold._backends.choice import forced_choice
from pagefold._contract.calls import AppendCall, RotaryCall, quick
from pagefold._contract.formats import FORMATS
from pagefold._contract.geometry import Pool
from pagefold._contract.marks import Written
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.memo import UNREADABLE, bound_once, checked_calls, layout_of
from pagefold._core.rotary import Rotary, check_rotary
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch import operator
from pagefold._torch.gate import admit, mark_written, rows_guard_of
from pagefold._torch.overlap import overlap, reach, require_separate
from pagefold._torch.placement import byte_range, moved_into
from pagefold._torch.tracing import traced

_TOKEN_SCALES = Pool._fields.index("k_token_scales"), Pool._fields.index("v_token_scales")
_PARTS = ("k", "v", "k_scales", "v_scales")  # of a `PlacedPool`
_GIVEN = ("k", "v", "slots", "rotary.cos_sin", "rotary.positions", "q")  # in a call with rotary
_Q = _GIVEN.index("q")
_WRITTEN = (_Q, *(len(_GIVEN) + place for place in (0, 1, 4, 5)))  # and the cache's codes and token scales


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
        rotary: Rotates the keys as they are written, and leaves `k` as it is. It turns the first elements in any cache,
            a latent one too.
        q: `[tokens, heads, dim]` in the dtype of `k`, which `rotary` rotates in place, whatever a token's slot.
    """
    if type(cache) is not Cache:
        validate.instance("cache", cache, Cache)
    if rotary is not None or q is not None:
        _append_rotated(cache, k, v, slots, rotary, q)
        return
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


def _append_rotated(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor, rotary: Any, q: Tensor | None) -> None:
    if rotary is None:
        raise ValueError("q is given without rotary, and would stay as it is: pass a pagefold.Rotary, or leave q out")
    validate.instance("rotary", rotary, Rotary)
    cos_sin, positions, interleaved = rotary.cos_sin, rotary.positions, rotary.interleaved
    given = [each for each in (k, v, slots, cos_sin, positions, q) if each is not None]
    if traced(cache._k, cache._v, *given):
        _check_rotated(cache, k, v, slots, rotary, q)
        _rotary_operator(_TracedRotary(cache._pool_for(True), k, v, slots, cos_sin, positions, interleaved, q))
        return
    options = interleaved, v is None, q is None, is_grad_enabled(), forced_choice()
    try:
        signature = "append with rotary", cache._signature(), *options, *map(layout_of, given)
    except UNREADABLE:
        signature = None
    call = RotaryCall(AppendCall(cache._pool, k, v, slots), cos_sin, positions, interleaved, q)
    if (bound := checked_calls.get(signature)) is None:
        _check_rotated(cache, k, v, slots, rotary, q)
        checked_calls.remember(signature, bound := _RotaryBound(call))
    if not cache._known_writable:
        _check_writable(cache._pool)
        object.__setattr__(cache, "_known_writable", True)
    bound.run(call)


def _check_rotated(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor, rotary: Rotary, q: Tensor | None) -> None:
    _check(cache, k, v, slots)
    check_rotary(rotary, "k", k)
    if q is not None:
        validate.tensor("q", q, (k.dtype,), ("tokens", "heads", "dim"))
        validate.shape("q", q, (k.shape[0], q.shape[1], k.shape[2]), "the tokens and the width of k")
        validate.on_device("q", q, k.device, "the cache")
        validate.unit_stride("q", q)
        validate.no_gradient(q=q)


class _RotaryBound:
    """For calls that differ from a checked one only in addresses and values. It keeps no tensor."""

    def __init__(self, call: RotaryCall) -> None:
        (pool, k, v, _), tensors = call.append, self._tensors(call)
        names = *_GIVEN, "cache.k", "cache.v", "cache.k_scale", "cache.v_scale", *_scale_names(pool)
        present = [place for place, each in enumerate(tensors) if each is not None]
        reaches = {place: reach(tensors[place]) for place in present}
        self._given = [(names[place], place, reaches[place]) for place in present if place < len(_GIVEN)]
        self._written = [place for place in present if place in _WRITTEN]
        # Each written tensor, beside each other but for the cache's own: their places and their reaches.
        self._pairs = [
            (written, other, reaches[written], reaches[other])
            for written in self._written
            for other in present
            if other != written and (written == _Q or other < _Q)
        ]
        self._names, self._apart = names, dict.fromkeys(self._pairs)  # the last distance at which two interleaved
        if call.q is not None:
            require_separate("q", call.q, {})
        self._copies = k.stride(-1) != 1 or (v is not None and v.stride(-1) != 1)
        self._launch = dispatch.bind(call._replace(append=_with_unit_strides(call.append)))

    @staticmethod
    def _tensors(call: RotaryCall) -> tuple[Any, ...]:
        """`_GIVEN`, and then the cache's."""
        (pool, k, v, slots), cos_sin, positions, _, q = call
        return k, v, slots, cos_sin, positions, q, *pool[:4], *pool[6:]

    def run(self, call: RotaryCall) -> None:
        tensors, moves = self._tensors(call), False
        for name, place, size in self._given:
            admit(name, tensors[place], size)
        addresses = [0 if each is None else each.data_ptr() for each in tensors]
        for pair in self._pairs:
            written, other, written_bytes, other_bytes = pair
            distance = addresses[other] - addresses[written]
            if -other_bytes < distance < written_bytes and distance != self._apart[pair]:
                if written == _Q:
                    require_separate("q", tensors[_Q], {self._names[other]: tensors[other]})
                if overlap(tensors[written], tensors[other]):
                    moves = True
                else:
                    self._apart[pair] = distance
        mark_written([tensors[place] for place in self._written])
        if moves:  # as in a plain call
            copies: list[Any] = [each if each is None else each.clone() for each in tensors[:_Q]]
            k, v, slots, cos_sin, positions = copies
            append = _with_unit_strides(AppendCall(call.append.pool, k, v, slots))
            dispatch.run(call._replace(append=append, cos_sin=cos_sin, positions=positions))
        else:
            self._launch(call._replace(append=_with_unit_strides(call.append)) if self._copies else call)


def _scale_names(pool: Pool) -> tuple[str, str]:
    return f"cache.{pool.format.k.scales_name('k')}", f"cache.{pool.format.v.scales_name('v')}"


class _TracedRotary(NamedTuple):
    """A `RotaryCall` with the arguments' names of a plain one. Values that go apart have no table."""

    pool: Written[Pool]
    k: Tensor
    v: Tensor | None
    slots: Tensor
    cos_sin: Tensor | None
    positions: Tensor
    interleaved: bool
    rotated_q: Written[Tensor | None]


def _run_rotary(traced_call: _TracedRotary, layouts: Hashable) -> None:
    pool, k, v, slots, cos_sin, positions, interleaved, q = traced_call
    if cos_sin is None:
        _run(AppendCall(pool, k, v, slots), layouts)
        return
    _check_writable(pool)
    call = RotaryCall(AppendCall(pool, k, v, slots), cos_sin, positions, interleaved, q)
    bound_once(layouts, _RotaryBound, call).run(call)


def _rotary_sides_apart(whole: operator.Arguments) -> list[operator.Arguments]:
    keys, *values = _sides_apart(whole)
    return [keys, *(each | {"cos_sin": None, "rotated_q": None, "rotated_q_view": ()} for each in values)]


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
_rotary_operator = operator.define("append_rotated", _run_rotary, apart=_rotary_sides_apart)
