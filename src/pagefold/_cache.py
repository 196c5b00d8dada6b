"""One layer's keys and values, in the caller's memory."""

from dataclasses import KW_ONLY, dataclass, field, fields

import torch
from torch import Tensor

from pagefold import _validate
from pagefold._backends.interface import MAX_KEY_DIM, MAX_VALUE_DIM, Pool
from pagefold._placement import Placement, locate
from pagefold._validate import FLOAT_DTYPES, FP8_DTYPES


@dataclass(frozen=True, eq=False, repr=False)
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
    _pool: Pool = field(init=False)
    _placements: tuple[Placement, Placement] = field(init=False)  # k and v, as a compiled graph takes them
    _known_writable: bool = field(init=False, default=False)  # set by the first `append`: no two elements overlap

    def __post_init__(self) -> None:
        k, v = self.k, self.v
        _validate.tensor("k", k, FLOAT_DTYPES + FP8_DTYPES)
        _validate.tensor("v", v, (k.dtype,))
        if k.ndim not in (3, 4) or 0 in k.shape[1:]:
            raise ValueError(
                f"k has shape {list(k.shape)}: pass [pages, page_size, kv_heads, dim], or [tokens, kv_heads, dim] "
                "for a ragged cache, with no empty axis but the first"
            )
        if v.shape[:-1] != k.shape[:-1]:
            raise ValueError(f"v has shape {list(v.shape)} but k has {list(k.shape)}: only the last axis may differ")
        _validate.on_device("v", v, k.device, "k")
        for name, side, widest in (("k", k, MAX_KEY_DIM), ("v", v, MAX_VALUE_DIM)):
            if not 1 <= side.shape[-1] <= widest:
                raise ValueError(f"{name} has head size {side.shape[-1]}: pass heads of 1 to {widest} elements")
            _validate.unit_stride(name, side)
        pool = Pool(k, v, _scale("k_scale", self.k_scale, k), _scale("v_scale", self.v_scale, k))
        object.__setattr__(self, "_pool", pool)
        object.__setattr__(self, "_placements", (locate(k), locate(v)))

    # Pickling parts a view from its base, so what was derived from the arguments is derived anew.
    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __repr__(self) -> str:
        return f"Cache(k={list(self.k.shape)}, v={list(self.v.shape)}, dtype={self.k.dtype}, device={self.k.device})"


def _scale(name: str, scale: float | Tensor | None, k: Tensor) -> Tensor | None:
    """float32 `[kv_heads]`. A tensor stays a view, so that the caller's later writes to it are seen."""
    kv_heads = k.shape[-2]
    if k.dtype not in FP8_DTYPES:
        if scale is not None:
            raise ValueError(f"{name}={scale} with a {k.dtype} cache: only FP8 caches have scales, so leave it out")
        return None
    if not isinstance(scale, Tensor):
        value = 1.0 if scale is None else _validate.real(name, scale, positive=True)
        return torch.full((kv_heads,), value, dtype=torch.float32, device=k.device)
    _validate.tensor(name, scale, (torch.float32,))
    _validate.on_device(name, scale, k.device, "k")
    if scale.ndim > 1 or scale.numel() not in (1, kv_heads):
        raise ValueError(f"{name} has shape {list(scale.shape)}: pass one element, or [{kv_heads}] for one a KV head")
    return scale.expand(kv_heads)
