"""A cache as back ends see it, and what the layers that share a plan have in common."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.formats import KvFormat


class Geometry(NamedTuple):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    q_dtype: torch.dtype
    format: KvFormat
    page_size: int | None  # None if ragged
    latent: bool = False  # see `Pool`


class Pool(NamedTuple):
    """`k` and `v` are 4-D if paged and 3-D if ragged, with a last stride of 1.

    Their last axis counts the tensor's elements, so for 4-bit codes it is half the width. A packed cache is latent, and
    both are uint8 `[pages, page_size, 1, bytes]`.
    """

    k: Tensor
    v: Tensor
    k_scale: Tensor | None  # float32 [kv_heads] with any stride, 0 included, if the side's coding has such a scale
    v_scale: Tensor | None
    format: KvFormat
    latent: bool = False  # one KV head, `v` is `k[..., :value_dim]`, and the two scales are one
    # Like `k` with `Coding.groups` as its last axis, if the coding has token scales. Any strides, but groups lie
    # together. They may lie between the codes, hold NaN wherever those may, and are not checked.
    k_token_scales: Tensor | None = None
    v_token_scales: Tensor | None = None

    def geometry(self, q: Tensor) -> Geometry:
        k = self.k.shape
        page_size = k[1] if len(k) == 4 else None
        return Geometry(q.shape[1], k[-2], *self.widths(), q.dtype, self.format, page_size, self.latent)

    def widths(self) -> tuple[int, int]:
        """The elements of a key and of a value."""
        _, k, v = self.format
        return (k.width(self.k), v.width(self.v)) if k.packing is None else (k.packing.key_dim, k.packing.value_dim)

    def stored(self) -> dict[str, Tensor]:
        """What `append` writes, by the names in messages: K, V unless latent, and then any token scales."""
        if self.latent:
            return {"cache.k": self.k}
        return {"cache.k": self.k, "cache.v": self.v, **({} if self.format.is_uniform else self.token_scales())}

    def scales(self) -> dict[str, Tensor | None]:
        """Of both kinds, by their names in messages."""
        return {"cache.k_scale": self.k_scale, "cache.v_scale": self.v_scale, **self.token_scales()}

    def token_scales(self) -> dict[str, Tensor]:
        """Those that it has, likewise."""
        sides = ("k", self.format.k, self.k_token_scales), ("v", self.format.v, self.v_token_scales)
        return {f"cache.{coding.scales_name(side)}": scales for side, coding, scales in sides if scales is not None}
