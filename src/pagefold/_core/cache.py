"""One layer's keys and values, in the caller's memory."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold._contract.formats import FORMATS, PACKINGS, PLAIN
from pagefold._contract.geometry import Pool
from pagefold._contract.limits import MAX_KEY_DIM, MAX_PAGES, MAX_VALUE_DIM
from pagefold._core import validate
from pagefold._core.memo import Watch
from pagefold._core.validate import FLOAT_DTYPES, FP8_DTYPES
from pagefold._torch.graph_inputs import note_cache
from pagefold._torch.placement import PlacedPool, Placement, in_graph, locate, require_placed


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Cache:
    """Views of the caller's memory, never copies.

    Args:
        k: `[pages, page_size, kv_heads, dim]`, or `[tokens, kv_heads, dim]` if ragged. Any strides but the last,
            which is 1. float32, float16, bfloat16, float8_e4m3fn or float8_e5m2.
        v: The same, with a width of its own.
        k_scale: For FP8, where a key is its code times this: a float, or a tensor of one or `kv_heads` elements that
            is read at each call. The default is 1.
        v_scale: The same for values.
    """

    k: Tensor
    v: Tensor
    _: KW_ONLY
    k_scale: float | Tensor | None = None
    v_scale: float | Tensor | None = None
    _k: Tensor = field(init=False)  # behind the properties `k` and `v`, which follow the class
    _v: Tensor = field(init=False)
    _pool: Pool = field(init=False)
    _placements: tuple[Placement, ...] = field(init=False)  # k, and v unless latent, as a compiled graph takes them
    _given: dict[str, Tensor] = field(init=False)  # the tensors that the caller can reach, by name
    _watch: Watch | None = field(init=False, default=None)  # over those; None while they are a tracer's
    _known_writable: bool = field(init=False, default=False)  # set by the first `append`: no two elements overlap

    def __init__(
        self, k: Tensor, v: Tensor, *, k_scale: float | Tensor | None = None, v_scale: float | Tensor | None = None
    ) -> None:
        validate.layout("k", k, FLOAT_DTYPES + FP8_DTYPES)
        validate.layout("v", v, (k.dtype,))
        if k.ndim not in (3, 4) or 0 in k.shape[1:]:
            raise ValueError(
                f"k has shape {list(k.shape)}: pass [pages, page_size, kv_heads, dim], or [tokens, kv_heads, dim] "
                "for a ragged cache, with no empty axis but the first"
            )
        if v.shape[:-1] != k.shape[:-1]:
            raise ValueError(f"v has shape {list(v.shape)} but k has {list(k.shape)}: only the last axis may differ")
        validate.on_device("v", v, k.device, "k")
        for name, side, widest in (("k", k, MAX_KEY_DIM), ("v", v, MAX_VALUE_DIM)):
            if not 1 <= side.shape[-1] <= widest:
                raise ValueError(f"{name} has head size {side.shape[-1]}: pass heads of 1 to {widest} elements")
            validate.unit_stride(name, side)
        object.__setattr__(self, "k_scale", k_scale)
        object.__setattr__(self, "v_scale", v_scale)
        pool = Pool(k, v, _scale("k_scale", k_scale, k), _scale("v_scale", v_scale, k), PLAIN[k.dtype])
        self._derive(pool, k_scale=k_scale, v_scale=v_scale)

    def _derive(self, pool: Pool, **others: float | Tensor | None) -> None:
        k, v = pool.k, pool.v
        if k.shape[0] > MAX_PAGES:
            unit = "pages" if k.ndim == 4 else "rows"
            raise ValueError(f"the cache has {k.shape[0]} {unit}: pass at most {MAX_PAGES}, or use larger pages")
        given = {name: value for name, value in {**others, "k": k, "v": v}.items() if isinstance(value, Tensor)}
        object.__setattr__(self, "_k", k)
        object.__setattr__(self, "_v", v)
        object.__setattr__(self, "_pool", pool)
        object.__setattr__(self, "_placements", (locate(k),) if pool.latent else (locate(k), locate(v)))
        object.__setattr__(self, "_given", given)
        if not torch.compiler.is_compiling() and type(k) is type(v) is Tensor:
            object.__setattr__(self, "_watch", Watch(given, pool.format))

    def _signature(self) -> Hashable:
        """For eager calls: see `Watch.signature`."""
        return (self._watch or self._new_watch()).signature()

    def _new_watch(self) -> Watch:
        object.__setattr__(self, "_watch", watch := Watch(self._given, self._pool.format))
        return watch

    def _pool_for(self, traced: bool) -> Any:
        """For a call's record: the `Pool`, or what stands in for it in an operator. Refuses a changed cache."""
        if not traced:
            self._signature()
            return self._pool
        pool, placements = self._pool, self._traced_placements()
        values: Any = (None, (pool.v.shape[-1],)) if pool.latent else placements[1]
        return PlacedPool(*placements[0], values[0], values[1], pool.k_scale, pool.v_scale, pool.format)

    def _traced_placements(self) -> tuple[Placement, ...]:
        """Checked now, and by torch.compile's function at each later call."""
        if is_dynamo_compiling():
            note_cache(self)
        else:
            self._check_placements()
        return self._placements

    def _check_placements(self) -> None:
        """Raises unless they still stand for K and V."""
        if type(self._k) is type(self._v) is Tensor:
            self._signature()
            require_placed("k", self._k, self._placements[0])
            require_placed("v", self._v, self._placements[-1])

    @classmethod
    def latent(cls, kv: Tensor, v_dim: int, *, kv_scale: float | Tensor | None = None) -> Self:
        """The cache of absorbed MLA: one KV head, whose value is the first `v_dim` elements of its key.

        Args:
            kv: `[pages, page_size, dim]`, or `[tokens, dim]` if ragged, with the strides and dtypes of any cache.
            v_dim: The model's `kv_lora_rank`.
            kv_scale: For FP8, where an element is its code times this: a float, or a tensor of one element.
        """
        validate.tensor("kv", kv, FLOAT_DTYPES + FP8_DTYPES)
        if kv.ndim not in (2, 3) or 0 in kv.shape[1:] or kv.shape[-1] > MAX_KEY_DIM:
            raise ValueError(
                f"kv has shape {list(kv.shape)}: pass [pages, page_size, dim], or [tokens, dim] for a ragged cache, "
                f"with no empty axis but the first and a dim of at most {MAX_KEY_DIM}"
            )
        validate.unit_stride("kv", kv)
        k = kv.unsqueeze(-2)
        v = k[..., : validate.integer("v_dim", v_dim, 1, min(kv.shape[-1], MAX_VALUE_DIM))]
        scale = _scale("kv_scale", kv_scale, k)
        cache = object.__new__(cls)
        object.__setattr__(cache, "k_scale", kv_scale)
        object.__setattr__(cache, "v_scale", kv_scale)
        cache._derive(Pool(k, v, scale, scale, PLAIN[kv.dtype], latent=True), kv=kv, kv_scale=kv_scale)
        return cache

    @classmethod
    def packed(cls, raw: Tensor, format: str) -> Self:
        """A quantised latent cache in one of DeepSeek's formats, which kernels decode as they read and `append` writes.

        Args:
            raw: uint8 `[pages, page_size, bytes]`. Pages may lie any multiple of 4 bytes apart.
            format: `"fp8_656"` has keys of 576, whose first 512 elements are the value. `"fp8_584"`, `"fp8_528"`,
                `"fp8_528_interleaved"`, `"fp8_528_group128"`, `"nvfp4_288"` and `"nvfp4_288_interleaved"` have keys
                of 512. `"fp8_132"` and `"mxfp4_68"` hold an indexer's keys of 128. The number after the kind of code
                is `bytes`.
        """
        _check_packed(raw, format)
        k = raw.unsqueeze(-2)
        cache = object.__new__(cls)
        cache._derive(Pool(k, k, None, None, FORMATS[format], latent=True), raw=raw)
        return cache

    # Pickling parts a view from its base, so what was derived from the arguments is derived anew.
    def __reduce__(self) -> tuple[object, ...]:
        if self._pool.format.packing:
            return Cache.packed, (self.k.squeeze(-2), self._pool.format.name)
        return _rebuild, (self.k, self.v.shape[-1] if self._pool.latent else self.v, self.k_scale, self.v_scale)

    def __repr__(self) -> str:
        if self._pool.format.packing:
            raw = list(self.k.squeeze(-2).shape)
            return f"Cache.packed(raw={raw}, format={self._pool.format.name!r}, device={self.k.device})"
        if self._pool.latent:
            sizes = f"kv={list(self.k.squeeze(-2).shape)}, v_dim={self.v.shape[-1]}"
            return f"Cache.latent({sizes}, dtype={self.k.dtype}, device={self.k.device})"
        return f"Cache(k={list(self.k.shape)}, v={list(self.v.shape)}, dtype={self.k.dtype}, device={self.k.device})"


def _side(name: str) -> property:
    """In a compiled function, K and V are cut from the memory that the operators take.

    As inputs of their own they would overlap it, and torch would keep their offsets for the next layer's cache.
    """

    def get(cache: Cache) -> Tensor:
        if not is_dynamo_compiling():
            return getattr(cache, name)
        side = in_graph(cache._traced_placements()[0 if name == "_k" else -1])
        return side[..., : cache._v.shape[-1]] if name == "_v" and cache._pool.latent else side

    return property(get)


Cache.k, Cache.v = _side("_k"), _side("_v")  # type: ignore[assignment, misc]


def _rebuild(k: Tensor, v: Tensor | int, k_scale: float | Tensor | None, v_scale: float | Tensor | None) -> Cache:
    """`v` is the `v_dim` of a latent cache."""
    if isinstance(v, int):
        return Cache.latent(k.squeeze(-2), v, kv_scale=k_scale)
    return Cache(k, v, k_scale=k_scale, v_scale=v_scale)


def _check_packed(raw: Tensor, name: str) -> None:
    if not isinstance(name, str) or name not in PACKINGS:
        raise ValueError(f"format={name!r}: pass one of {', '.join(map(repr, PACKINGS))}")
    format = PACKINGS[name]
    validate.tensor("raw", raw, (torch.uint8,), ("pages", "page_size", "bytes"))
    (pages, page_size, width), (page_stride, slot_stride, _) = raw.shape, raw.stride()
    if width != format.token_bytes or not page_size:
        raise ValueError(
            f"raw has shape {list(raw.shape)} but format={name!r} takes {format.token_bytes} bytes a token: "
            f"pass [pages, page_size, {format.token_bytes}] with a page_size of at least 1, or name the right format"
        )
    validate.unit_stride("raw", raw)
    if format.split and pages and page_size > 1 and slot_stride != width:
        raise ValueError(
            f"raw has strides {raw.stride()}: a page of {name} is one run of bytes, so make the second {width}"
        )
    # Kernels read scales and bfloat16 elements whole. A compiler cannot tell the offset, so its operator checks that.
    offset = 0 if torch.compiler.is_compiling() else raw.storage_offset()
    if offset % 4 or (pages > 1 and page_stride % 4) or (page_size > 1 and slot_stride % 4):
        raise ValueError(
            f"raw has strides {raw.stride()} and starts at byte {offset}: place each token at a multiple of 4 bytes"
        )


def _scale(name: str, scale: float | Tensor | None, k: Tensor) -> Tensor | None:
    """float32 `[kv_heads]`. A tensor stays a view, so that the caller's later writes to it are seen."""
    kv_heads = k.shape[-2]
    if not PLAIN[k.dtype].has_head_scales:
        if scale is not None:
            raise ValueError(f"{name}={scale} with a {k.dtype} cache: only FP8 caches have scales, so leave it out")
        return None
    if not isinstance(scale, Tensor):
        value = 1.0 if scale is None else validate.real(name, scale, positive=True)
        return torch.full((kv_heads,), value, dtype=torch.float32, device=k.device)
    validate.tensor(name, scale, (torch.float32,))
    validate.on_device(name, scale, k.device, "k")
    if scale.ndim > 1 or scale.numel() not in (1, kv_heads):
        raise ValueError(f"{name} has shape {list(scale.shape)}: pass one element, or [{kv_heads}] for one a KV head")
    return scale.expand(kv_heads)
