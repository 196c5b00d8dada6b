"""One layer's keys and values, in the caller's memory."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagefold._contract.formats import FORMATS, PACKINGS, PLAIN, name_of
from pagefold._contract.geometry import Pool
from pagefold._contract.limits import MAX_KEY_DIM, MAX_PAGES, MAX_VALUE_DIM
from pagefold._core import sides, validate
from pagefold._core.memo import Watch
from pagefold._core.sides import Scale
from pagefold._core.validate import FLOAT_DTYPES, FP8_DTYPES
from pagefold._torch.graph_inputs import note_cache
from pagefold._torch.placement import PlacedPool, Placement, in_graph, locate_all, require_placed


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Cache:
    """Views of the caller's memory, never copies.

    Args:
        k: `[pages, page_size, kv_heads, dim]`, or `[tokens, kv_heads, dim]` if ragged. Any strides but the last,
            which is 1. float32, float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8.
        v: The same, with a width of its own. Its dtype may differ if either side is quantised.
        k_scale: A key is its code times this. For int8 or FP8, float32 `[pages, page_size, kv_heads]` with any
            strides, which `append` writes. Or for FP8 a float, or a tensor of one or `kv_heads` elements that is read
            at each call. The default for FP8 is 1.
        v_scale: The same for values.
    """

    k: Tensor
    v: Tensor
    _: KW_ONLY
    k_scale: float | Tensor | None = None
    v_scale: float | Tensor | None = None
    _k: Tensor = field(init=False)  # these four lie behind properties, which follow the class
    _v: Tensor = field(init=False)
    _k_scale: Scale = field(init=False, default=None)
    _v_scale: Scale = field(init=False, default=None)
    _pool: Pool = field(init=False)
    _placements: tuple[Placement, ...] = field(init=False)  # of `Pool.stored`, as a compiled graph takes them
    _placed: tuple[tuple[str, Tensor, Tensor, torch.dtype], ...] = field(init=False)  # for `require_placed`
    _given: dict[str, Tensor] = field(init=False)  # the tensors that the caller can reach, by name
    _watch: Watch | None = field(init=False, default=None)  # over those; None while they are a tracer's
    _known_writable: bool = field(init=False, default=False)  # set by the first `append`: no two elements overlap

    def __init__(
        self, k: Tensor, v: Tensor, *, k_scale: float | Tensor | None = None, v_scale: float | Tensor | None = None
    ) -> None:
        self._declare(k, v, k_scale, v_scale, None, None)

    def _declare(
        self, k: Tensor, v: Tensor, k_scale: Scale, v_scale: Scale, k_blocks: Tensor | None, v_blocks: Tensor | None
    ) -> None:
        sides.check_codes("k", k, k_scale, k_blocks)
        sides.check_codes("v", v, v_scale, v_blocks)
        if k.dtype in FLOAT_DTYPES and v.dtype in FLOAT_DTYPES:
            validate.layout("v", v, (k.dtype,))
        if k.ndim not in (3, 4) or 0 in k.shape[1:]:
            raise ValueError(
                f"k has shape {list(k.shape)}: pass [pages, page_size, kv_heads, dim], or [tokens, kv_heads, dim] "
                "for a ragged cache, with no empty axis but the first"
            )
        if v.shape[:-1] != k.shape[:-1]:
            raise ValueError(f"v has shape {list(v.shape)} but k has {list(k.shape)}: only the last axis may differ")
        validate.on_device("v", v, k.device, "k")
        keys, values = sides.side_of("k", k, k_scale, k_blocks), sides.side_of("v", v, v_scale, v_blocks)
        object.__setattr__(self, "_k_scale", k_scale)
        object.__setattr__(self, "_v_scale", v_scale)
        format = FORMATS[name_of(keys.coding, values.coding)]
        pool = Pool(k, v, keys.head_scale, values.head_scale, format, False, keys.token_scales, values.token_scales)
        self._derive(pool, k_scale=k_scale, v_scale=v_scale, k_block_scales=k_blocks, v_block_scales=v_blocks)

    def _derive(self, pool: Pool, **others: Scale) -> None:
        k, v = pool.k, pool.v
        if k.shape[0] > MAX_PAGES:
            unit = "pages" if k.ndim == 4 else "rows"
            raise ValueError(f"the cache has {k.shape[0]} {unit}: pass at most {MAX_PAGES}, or use larger pages")
        given = {name: value for name, value in {**others, "k": k, "v": v}.items() if isinstance(value, Tensor)}
        object.__setattr__(self, "_k", k)
        object.__setattr__(self, "_v", v)
        object.__setattr__(self, "_pool", pool)
        stored = pool.stored()
        placements = locate_all([*stored.values()])
        memories = zip(stored.items(), placements, strict=True)
        object.__setattr__(self, "_placements", placements)
        object.__setattr__(self, "_placed", tuple([(*named, each, each.dtype) for named, (each, _) in memories]))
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
        k_scales: Any = (None, ()) if pool.format.k.token_scales is None else placements[2]
        v_scales: Any = (None, ()) if pool.format.v.token_scales is None else placements[-1]
        fields: Any = *placements[0], *values, *k_scales, *v_scales, pool.k_scale, pool.v_scale, pool.format
        return PlacedPool(*fields)

    def _traced_placements(self) -> tuple[Placement, ...]:
        """Checked now, and by torch.compile's function at each later call."""
        if is_dynamo_compiling():
            note_cache(self)
        else:
            self._check_placements()
        return self._placements

    def _check_placements(self) -> None:
        """Raises unless they still stand for the cache's tensors."""
        if type(self._k) is type(self._v) is Tensor:
            self._signature()
            for each in self._placed:
                require_placed(*each)

    def _token_scales(self, side: str) -> Any:
        """As the `Pool` has them. In a compiled function they are cut from the operators' memory: see `_codes`."""
        if not is_dynamo_compiling():
            return getattr(self._pool, f"{side}_token_scales")
        dtype = getattr(self._pool.format, side).token_scales
        return in_graph(self._traced_placements()[2 if side == "k" else -1], dtype)

    @property
    def k_block_scales(self) -> Tensor | None:
        """Of NVFP4 keys."""
        return self._token_scales("k") if self._pool.format.k.scale_group else None

    @property
    def v_block_scales(self) -> Tensor | None:
        """Of NVFP4 values."""
        return self._token_scales("v") if self._pool.format.v.scale_group else None

    @property
    def nbytes(self) -> int:
        """Of the codes and of the scales that lie with each token, without any gaps between them."""
        pool = self._pool
        (_, k, v), (key_dim, value_dim) = pool.format, pool.widths()
        key_bytes = k.packing.token_bytes if k.packing else k.head_bytes(key_dim)
        return pool.k.numel() // pool.k.shape[-1] * (key_bytes + (0 if pool.latent else v.head_bytes(value_dim)))

    @classmethod
    def nvfp4(
        cls,
        k: Tensor,
        v: Tensor,
        k_block_scales: Tensor | None,
        v_block_scales: Tensor | None,
        *,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
    ) -> Self:
        """A cache of 4-bit codes. A value is its code times its block's scale times the side's scale.

        Args:
            k: uint8 `[pages, page_size, kv_heads, dim / 2]`, or `[tokens, kv_heads, dim / 2]` if ragged: two e2m1 codes
                in each byte, the even element in the low half. `dim` is a multiple of 16.
            v: The same, with a width of its own.
            k_block_scales: float8_e4m3fn `[..., dim / 16]`, which `append` writes. Any strides but the last, which is
                1. With None, `k` and `k_scale` are of another format, as `Cache` takes them.
            v_block_scales: The same for values.
            k_scale: A float, or a tensor of one or `kv_heads` elements that is read at each call. The default is 1.
            v_scale: The same for values.
        """
        if k_block_scales is None and v_block_scales is None:
            raise TypeError("k_block_scales and v_block_scales are None: pass those of each side that is NVFP4")
        cache = object.__new__(cls)
        cache._declare(k, v, k_scale, v_scale, k_block_scales, v_block_scales)
        return cache

    @classmethod
    def zeros(
        cls,
        shape: Sequence[int],
        format: torch.dtype | str | Sequence[torch.dtype | str],
        *,
        v_dim: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> Self:
        """Allocates a cache that reads as zeros. Its tensors' strides suit the device, and may change with a release.

        Args:
            shape: `(pages, page_size, kv_heads, dim)`, or `(tokens, kv_heads, dim)` if ragged.
            format: A float or FP8 dtype, `"int8_per_token"`, `"fp8_per_token"` (e4m3), `"fp8_e5m2_per_token"` or
                `"nvfp4"`. Or a pair of them, for K and V.
            v_dim: The default is `dim`.
            device: The default is torch's.
        """
        if not isinstance(shape, (tuple, list)) or len(shape) not in (3, 4):
            raise ValueError(f"shape={shape!r}: pass (pages, page_size, kv_heads, dim), or (tokens, kv_heads, dim)")
        *places, dim = [validate.integer(f"shape[{axis}]", size, min(axis, 1)) for axis, size in enumerate(shape)]
        k_coding, v_coding = sides.codings_of(format)
        width, of_keys = dim if v_dim is None else validate.integer("v_dim", v_dim, 1), f"shape has head size {dim}"
        sides.check_width("k", of_keys, dim, k_coding)
        sides.check_width("v", f"{of_keys}, for values too" if v_dim is None else f"v_dim={v_dim}", width, v_coding)
        k, k_scale, k_blocks = sides.zeros(places, dim, k_coding, device)
        v, v_scale, v_blocks = sides.zeros(places, width, v_coding, device)
        cache = object.__new__(cls)
        cache._declare(k, v, k_scale, v_scale, k_blocks, v_blocks)
        return cache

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
        scale = sides.head_scale("kv_scale", kv_scale, k, PLAIN[kv.dtype].k)
        cache = object.__new__(cls)
        object.__setattr__(cache, "_k_scale", kv_scale)
        object.__setattr__(cache, "_v_scale", kv_scale)
        cache._derive(Pool(k, v, scale, scale, PLAIN[kv.dtype], latent=True), kv=kv, kv_scale=kv_scale)
        return cache

    @classmethod
    def packed(cls, raw: Tensor, format: str) -> Self:
        """A quantised latent cache in one of DeepSeek's formats, which kernels decode as they read and `append` writes.

        Args:
            raw: uint8 `[pages, page_size, bytes]`. Pages may lie any multiple of 4 bytes apart.
            format: `"fp8_656"` and `"nvfp4_352"` have keys of 576, whose first 512 elements are the value. `"fp8_584"`,
                `"fp8_528"`, `"fp8_528_interleaved"`, `"fp8_528_group128"`, `"nvfp4_288"` and `"nvfp4_288_interleaved"`
                have keys of 512. `"fp8_132"` and `"mxfp4_68"` hold an indexer's keys of 128. The number after the kind
                of code is `bytes`.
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
        v = self.v.shape[-1] if self._pool.latent else self.v
        return _rebuild, (self.k, v, self.k_scale, self.v_scale, self.k_block_scales, self.v_block_scales)

    def __repr__(self) -> str:
        if self._pool.format.packing:
            raw = list(self.k.squeeze(-2).shape)
            return f"Cache.packed(raw={raw}, format={self._pool.format.name!r}, device={self.k.device})"
        if self._pool.latent:
            sizes = f"kv={list(self.k.squeeze(-2).shape)}, v_dim={self.v.shape[-1]}"
            return f"Cache.latent({sizes}, dtype={self.k.dtype}, device={self.k.device})"
        format = self._pool.format
        kind = f"dtype={format.dtype}" if format.is_uniform else f"format={format}"
        return f"Cache(k={list(self.k.shape)}, v={list(self.v.shape)}, {kind}, device={self.k.device})"


def _codes(side: str) -> property:
    """In a compiled function, K and V are cut from the memory that the operators take.

    As inputs of their own they would overlap it, and torch would keep their offsets for the next layer's cache.
    """
    name = f"_{side}"

    def get(cache: Cache) -> Tensor:
        if not is_dynamo_compiling():
            return getattr(cache, name)
        latent, dtype = cache._pool.latent, getattr(cache._pool.format, side).dtype
        codes = in_graph(cache._traced_placements()[0 if side == "k" or latent else 1], dtype)
        return codes[..., : cache._v.shape[-1]] if side == "v" and latent else codes

    return property(get)


def _scale(side: str) -> property:
    """As the caller gave it. Scales for each token are cut as `_codes` are."""
    name = f"_{side}_scale"

    def get(cache: Cache) -> Scale:
        if is_dynamo_compiling() and getattr(cache._pool.format, side).token_scales == torch.float32:
            return cache._token_scales(side)[..., 0]
        return getattr(cache, name)

    return property(get)


Cache.k, Cache.v = _codes("k"), _codes("v")  # type: ignore[assignment, misc]
Cache.k_scale, Cache.v_scale = _scale("k"), _scale("v")  # type: ignore[assignment, misc]


def _rebuild(
    k: Tensor,
    v: Tensor | int,
    k_scale: Scale,
    v_scale: Scale,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
) -> Cache:
    """`v` is the `v_dim` of a latent cache."""
    if isinstance(v, int):
        return Cache.latent(k.squeeze(-2), v, kv_scale=k_scale)
    cache = object.__new__(Cache)
    cache._declare(k, v, k_scale, v_scale, k_block_scales, v_block_scales)
    return cache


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
