"""The dimensions of an MLA layer, and what follows from them alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.limits import MAX_KEY_DIM, MAX_VALUE_DIM
from pagefold._core import validate
from pagefold._core.cache import Cache
from pagefold._core.validate import FLOAT_DTYPES, FP8_DTYPES

Weights = tuple[Tensor, Tensor]  # the up-projections: [heads, nope_dim, rank] of keys, [heads, v_dim, rank] of values

_MERGE_SHARE = 1 / 32  # a token that sees none of a chunk still pays this part of it, to plan and merge


class Layer(NamedTuple):
    """What the layers that share a plan have in common."""

    heads: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    rank: int
    page_size: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    @property
    def latent_dim(self) -> int:
        return self.rank + self.rope_dim

    def expanding_is_cheaper(self, queries: int, pairs: float, keys: int, pairs_held: int) -> bool:
        """By one head's multiply-adds for a request, in which `pairs` of a query and a key see each other.

        `keys` would be expanded, and `pairs_held` would share a chunk.
        """
        projection = self.rank * (self.nope_dim + self.v_dim)
        absorbed = pairs * (self.latent_dim + self.rank) + queries * projection
        return max(pairs, pairs_held * _MERGE_SHARE) * (self.key_dim + self.v_dim) + keys * projection < absorbed

    def workspace_bytes(self, keys: int, heads: int) -> int:
        """For the latents of `keys`, their FP8 codes if any, and their keys and values for `heads`."""
        codes = self.latent_dim if self.kv_dtype in FP8_DTYPES else 0
        return keys * (codes + (self.latent_dim + heads * (self.key_dim + self.v_dim)) * self.q_dtype.itemsize)


def layer_of(q: Tensor, cache: Cache, weights: Weights) -> Layer:
    """Checks that the three suit each other, by their shapes and dtypes."""
    validate.instance("cache", cache, Cache)
    if not cache._pool.latent or cache._pool.format.packing or cache._k.ndim != 4:
        raise ValueError(f"cache is {cache}: pass a Cache.latent of [pages, page_size, dim]")
    (_, page_size, _, latent_dim), rank, kv_dtype = cache._k.shape, cache._v.shape[-1], cache._k.dtype
    validate.layout("q", q, FLOAT_DTYPES if kv_dtype in FP8_DTYPES else (kv_dtype,), ("tokens", "heads", "dim"))
    heads, rope_dim = q.shape[1], latent_dim - rank
    if not heads or not rope_dim < q.shape[2] <= MAX_KEY_DIM:
        raise ValueError(
            f"q has shape {list(q.shape)}: pass [tokens, heads, nope_dim + {rope_dim}], the cache's rotated width, "
            f"with at least one head of at most {MAX_KEY_DIM}"
        )
    if not isinstance(weights, (tuple, list)) or len(weights) != 2:
        raise TypeError(
            f"weights is a {type(weights).__name__} that is no pair: pass the up-projections of keys and of values, "
            "such as kv_b_proj.weight.view(heads, -1, rank).split([nope_dim, v_dim], 1)"
        )
    key_up, value_up = weights
    validate.layout("weights[0]", key_up, (q.dtype,))
    validate.layout("weights[1]", value_up, (q.dtype,), ("heads", "v_dim", "rank"))
    nope_dim, v_dim = q.shape[2] - rope_dim, value_up.shape[1]
    validate.shape("weights[0]", key_up, (heads, nope_dim, rank), "which is [heads, nope_dim, rank] for q and cache")
    validate.shape("weights[1]", value_up, (heads, v_dim, rank), "which is [heads, v_dim, rank] for q and cache")
    if not 1 <= v_dim <= MAX_VALUE_DIM:
        raise ValueError(f"weights[1] has shape {list(value_up.shape)}: pass a v_dim of 1 to {MAX_VALUE_DIM}")
    return Layer(heads, nope_dim, rope_dim, v_dim, rank, page_size, q.dtype, kv_dtype)
