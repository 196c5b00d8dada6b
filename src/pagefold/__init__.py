"""Attention over a paged KV cache, on GPU and CPU."""

from pagefold import compat, distributed, engines, indices, mla, reference, tile_kernels
from pagefold._append import append
from pagefold._attention import attention
from pagefold._batch import Batch
from pagefold._cache import Cache
from pagefold._mask import Mask
from pagefold._merge import merge
from pagefold._plan import Plan, plan
from pagefold._sliced import sliced_attention
from pagefold._slicing import Slicing

__all__ = [
    "Batch",
    "Cache",
    "Mask",
    "Plan",
    "Slicing",
    "append",
    "attention",
    "compat",
    "distributed",
    "engines",
    "indices",
    "merge",
    "mla",
    "plan",
    "reference",
    "sliced_attention",
    "tile_kernels",
]
