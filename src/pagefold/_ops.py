"""The step from checked arguments to a back end: direct in eager code, through a torch operator when traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from pagefold import _validate
from pagefold._backends import dispatch, packed
from pagefold._backends.allocate import allocator
from pagefold._backends.interface import Pool, Schedule, Scoring
from pagefold._cache import Cache
from pagefold._gate import admit, mark_written, readmitter
from pagefold._graph_inputs import note_writes
from pagefold._overlap import overlap, reach, require_separate
from pagefold._placement import cut, rebase


class BoundAttention:
    """Runs eager calls that differ from a checked one only in addresses and values. It keeps none of its tensors."""

    def __init__(
        self, schedule: Schedule, q: Tensor, pool: Pool, scoring: Scoring, shape: tuple[int, ...], out: Tensor | None
    ) -> None:
        self._scoring = Scoring(scoring.scale, scoring.softcap, None, None)
        self.takes = readmitter(q, out)  # whether a later call's have the layouts that were checked, and their memory
        self._new_out = allocator(shape, q.dtype, q.device)
        self._new_lse = allocator(shape[:2], torch.float32, q.device)
        given, q = q, _validate.with_unit_stride(q)
        self._copies_q = q is not given
        self._reaches = reach(out), reach(given), reach(pool.k), reach(pool.v)
        if out is not None:
            _check_out(out, q, pool, scoring)
        self._launch = dispatch.bind(schedule, q, pool, scoring, self._new_out() if out is None else out)

    def run(
        self,
        schedule: Schedule,
        q: Tensor,
        pool: Pool,
        sink_logits: Tensor | None,
        alibi_slopes: Tensor | None,
        out: Tensor | None,
        return_lse: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        scoring, per_head = self._scoring, sink_logits is not None or alibi_slopes is not None
        if per_head:
            scoring = Scoring(*scoring[:2], weight("sink_logits", sink_logits), weight("alibi_slopes", alibi_slopes))
        if self._copies_q:
            q = q.contiguous()
        if out is None:
            out = self._new_out()
        else:
            begin, (out_bytes, q_bytes, k_bytes, v_bytes) = out.data_ptr(), self._reaches
            if (  # the check can fail only where ranges of addresses meet
                -q_bytes < q.data_ptr() - begin < out_bytes
                or -k_bytes < pool.k.data_ptr() - begin < out_bytes
                or -v_bytes < pool.v.data_ptr() - begin < out_bytes
                or (per_head and _meets_any(out, scoring[2:]))
                or (pool.k_scale is not None and _meets_any(out, pool[2:4]))
            ):
                _check_out(out, q, pool, scoring)
            mark_written((out,))
        lse = self._new_lse() if return_lse else None
        dispatch.attend(schedule, q, pool, scoring, out, lse, self._launch)
        return out if lse is None else (out, lse)


def _meets_any(out: Tensor, others: Sequence[Any]) -> bool:
    return any(each is not None and overlap(out, each) for each in others)


class BoundAppend:
    """Likewise. The cache has passed `check_writable`."""

    def __init__(self, pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        self._copies = k.stride(-1) != 1 or (v is not None and v.stride(-1) != 1)
        self._reaches = reach(pool.k), reach(pool.v), reach(k), reach(v), reach(slots)
        self._writer = dispatch.bind_append(pool, *_with_unit_strides(k, v), slots)

    def run(self, pool: Pool, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        writer, (keys_bytes, values_bytes, k_bytes, v_bytes, slots_bytes) = self._writer, self._reaches
        keys, values, moves = pool.k.data_ptr(), pool.v.data_ptr(), False
        for name, read, size in (("k", k, k_bytes), ("v", v, v_bytes), ("slots", slots, slots_bytes)):
            if read is not None:
                admit(name, read, size)
                begin = read.data_ptr()
                if -size < begin - keys < keys_bytes or -size < begin - values < values_bytes:
                    moves = moves or overlap(read, pool.k) or overlap(read, pool.v)
        if self._copies:
            k, v = _with_unit_strides(k, v)
        if moves:  # tokens that move within the cache are copied first, or one could be overwritten before it is read
            k, v, slots = k.clone(), None if v is None else v.clone(), slots.clone()
            writer = dispatch.bind_append(pool, k, v, slots)
        mark_written((pool.k, pool.v))
        dispatch.append(pool, k, v, slots, writer)


def _with_unit_strides(k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return _validate.with_unit_stride(k), None if v is None else _validate.with_unit_stride(v)


def weight(name: str, value: Tensor | None) -> Tensor | None:
    """An optional weight as kernels read it."""
    if value is None:
        return None
    admit(name, value)
    return value if value.dtype is torch.float32 and value.is_contiguous() else _validate.as_float32(value)


def trace_attend(
    schedule: Schedule, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None
) -> None:
    torch.ops.pagefold.attend(*schedule, q, *cache_arguments(cache), *scoring, out, (), lse)


def trace_append(cache: Cache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    torch.ops.pagefold.append(*cache_arguments(cache), *_with_unit_strides(k, v), slots)


def merge(outs: list[Tensor], lses: list[Tensor], sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    run = torch.ops.pagefold.merge if traced(out, *outs) else _merge
    run(outs, lses, sink_logits, out, (), lse)


def refuse_transforms() -> None:
    """These cannot see a kernel: they would record an unwritten result, drop a tangent or pass it a null pointer."""
    if _is_tracing():
        raise ValueError("torch.jit.trace cannot record pagefold's kernels: use torch.compile or torch.export")
    if forward_ad._current_level >= 0:
        raise ValueError(
            "forward-mode AD is on, but pagefold computes no gradients: call it outside dual_level and jvp"
        )
    if _are_functorch_transforms_active():
        raise ValueError("torch.func transforms, such as vmap and grad, cannot run pagefold: call it outside them")


def traced(*tensors: Tensor) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass needs to see the call."""
    if is_compiling():
        return True
    if _is_tracing() or forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        refuse_transforms()
    if _len_torch_dispatch_stack():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator would double the cost)
        if type(tensor) is not Tensor:
            return True
    return False


def cache_arguments(cache: Cache) -> tuple[Any, ...]:
    """A latent cache has no memory for V. In place of its view stands a value's width, or a packed format's number."""
    pool, placements = cache._pool, cache._traced_placements()
    if pool.format is not None:
        values: tuple[Any, ...] = None, (packed.NUMBERS[pool.format.name],)
    else:
        values = (None, (pool.v.shape[-1],)) if pool.latent else placements[1]
    return *placements[0], *values, pool.k_scale, pool.v_scale


def pool_of(
    k_memory: Tensor,
    k_view: Sequence[int],
    v_memory: Tensor | None,
    v_view: Sequence[int],
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> Pool:
    """The inverse of `cache_arguments`."""
    k = cut(k_memory, k_view)
    if k.dtype == torch.uint8:
        if k.data_ptr() % 4:  # which `Cache.packed` cannot tell while it is compiled
            raise ValueError(f"raw starts at byte {k.storage_offset()}: place each token at a multiple of 4 bytes")
        return Pool(k, k, None, None, latent=True, format=packed.FORMATS[v_view[0]])
    if v_memory is None:
        return Pool(k, k[..., : v_view[0]], k_scale, v_scale, latent=True)
    return Pool(k, cut(v_memory, v_view), k_scale, v_scale)


def _check_out(out: Tensor, q: Tensor, pool: Pool, scoring: Scoring) -> None:
    per_head = {"sink_logits": scoring.sink_logits, "alibi_slopes": scoring.alibi_slopes}
    require_separate("out", out, {"q": q, "cache.k": pool.k, "cache.v": pool.v, **scales_of(pool), **per_head})


def scales_of(pool: Pool) -> dict[str, Tensor | None]:
    return {"cache.k_scale": pool.k_scale, "cache.v_scale": pool.v_scale}


def check_writable(pool: Pool) -> None:
    require_separate("cache.k", pool.k, scales_of(pool) | ({} if pool.latent else {"cache.v": pool.v}))
    require_separate("cache.v", pool.v, scales_of(pool))


library = torch.library.Library("pagefold", "DEF")

# Parts of schemas: for `cache_arguments`, and for an output that may be a view, which `cut` restores.
CACHE = "Tensor k_memory, SymInt[] k_view, Tensor? v_memory, SymInt[] v_view, Tensor? k_scale, Tensor? v_scale"
RESULTS = "Tensor(a!) out_memory, SymInt[] out_view, Tensor(b!)? lse"
_USERS_NAMES = {"k_memory": "cache.k", "v_memory": "cache.v", "out_memory": "out", "present": "a selection's tensor"}


def operator(name: str, arguments: str, *tags: torch.Tag) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers an operator that writes into the arguments marked `!` and returns nothing."""
    # Exact strides keep a compiler from laying an argument out anew, which for a cache would be a copy.
    tags = (*tags, torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)

    def register(function: Callable[..., None]) -> Callable[..., None]:
        library.define(f"{name}({arguments}) -> ()", tags=tags)
        schema = getattr(torch.ops.pagefold, name).default._schema
        library.impl(name, _behind_gate(function, schema), "CompositeExplicitAutograd")
        torch.library.register_fake(f"pagefold::{name}", lambda *fakes: note_writes(schema, fakes), lib=library)
        if arguments.endswith(RESULTS):
            torch.library.register_torch_dispatch(schema.name, FunctionalTensorMode, _functionalize_out, lib=library)
        return function

    return register


def _behind_gate(function: Callable[..., None], schema: torch.FunctionSchema) -> Callable[..., None]:
    """A graph has checked its layouts as it was traced, but knows nothing of the memory behind them."""
    gated = [
        (place, _USERS_NAMES.get(each.name, each.name), each.alias_info is not None and each.alias_info.is_write)
        for place, each in enumerate(schema.arguments)
        if "Tensor" in str(each.type)
    ]

    def run(*arguments: Any) -> None:
        written = []
        for place, name, is_written in gated:
            given = arguments[place]
            for tensor in given if type(given) is list else () if given is None else (given,):
                admit(name, tensor)
                if is_written:
                    written.append(tensor)
        mark_written(written)
        function(*arguments)

    return run


# Functionalisation is where a compiler learns what an operator writes. Each written view is shown to it as its base.
def _functionalize_out(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    *inputs, out_memory, out_view, lse = args
    mode.__torch_dispatch__(op, types, (*inputs, *rebase(out_memory, out_view), lse), kwargs)


@operator(
    "attend",
    "str backend, int[] variant, Tensor rows, Tensor[] buffers, Tensor? page_table, Tensor q, "
    f"{CACHE}, float scale, float? softcap, Tensor? sink_logits, Tensor? alibi_slopes, {RESULTS}",
)
def _attend(
    backend: str,
    variant: list[int],
    rows: Tensor,
    buffers: list[Tensor],
    page_table: Tensor | None,
    q: Tensor,
    k_memory: Tensor,
    k_view: Sequence[int],
    v_memory: Tensor | None,
    v_view: Sequence[int],
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    scale: float,
    softcap: float | None,
    sink_logits: Tensor | None,
    alibi_slopes: Tensor | None,
    out_memory: Tensor,
    out_view: Sequence[int],
    lse: Tensor | None,
) -> None:
    out = cut(out_memory, out_view)
    schedule = Schedule(backend, tuple(variant), rows, tuple(buffers), page_table)
    pool = pool_of(k_memory, k_view, v_memory, v_view, k_scale, v_scale)
    scoring = Scoring(scale, softcap, weight("sink_logits", sink_logits), weight("alibi_slopes", alibi_slopes))
    _check_out(out, q, pool, scoring)
    dispatch.attend(schedule, q, pool, scoring, out, lse, dispatch.bind(schedule, q, pool, scoring, out))


@operator(
    "append",
    "Tensor(a!) k_memory, SymInt[] k_view, Tensor(b!)? v_memory, SymInt[] v_view, Tensor? k_scale, Tensor? v_scale, "
    "Tensor k, Tensor? v, Tensor slots",
)
def _append(
    k_memory: Tensor,
    k_view: Sequence[int],
    v_memory: Tensor | None,
    v_view: Sequence[int],
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor,
) -> None:
    pool = pool_of(k_memory, k_view, v_memory, v_view, k_scale, v_scale)
    check_writable(pool)
    BoundAppend(pool, k, v, slots).run(pool, k, v, slots)


@operator("merge", f"Tensor[] outs, Tensor[] lses, Tensor? sink_logits, {RESULTS}")
def _merge(
    outs: list[Tensor],
    lses: list[Tensor],
    sink_logits: Tensor | None,
    out_memory: Tensor,
    out_view: Sequence[int],
    lse: Tensor,
) -> None:
    out = cut(out_memory, out_view)
    # Each element is read before it is written, so `out` may be exactly one of the parts.
    place = (out.data_ptr(), out.stride())
    others = {f"outs[{index}]": part for index, part in enumerate(outs) if (part.data_ptr(), part.stride()) != place}
    others |= {f"lses[{index}]": part for index, part in enumerate(lses)}
    require_separate("out", out, {**others, "sink_logits": sink_logits})
    mark_written((out,))
    dispatch.merge(outs, lses, weight("sink_logits", sink_logits), out, lse)


@torch.library.register_torch_dispatch("pagefold::append", FunctionalTensorMode, lib=library)
def _functionalize_append(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    k_memory, k_view, v_memory, v_view, k_scale, v_scale, k, v, slots = args
    keys, values = rebase(k_memory, k_view), rebase(v_memory, v_view)
    calls: list[tuple[Any, ...]] = [(*keys, *values, k_scale, v_scale, k, v, slots)]
    if _distinct_aliases(keys.memory, values.memory):  # one operator that wrote both would get a copy of the second
        sides = (keys, k_scale, k), (values, v_scale, v)  # each is written alone, as a latent cache is
        calls = [(*side, None, (1,), scale, scale, new, None, slots) for side, scale, new in sides]
    for call in calls:
        mode.__torch_dispatch__(op, types, call, kwargs)


def _distinct_aliases(a: Any, b: Any) -> bool:
    """Whether two inputs of a graph are parts of one storage."""
    if a is b or not isinstance(a, FunctionalTensor) or not isinstance(b, FunctionalTensor):
        return False
    return a.from_functional().untyped_storage()._cdata == b.from_functional().untyped_storage()._cdata
