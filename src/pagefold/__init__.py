"""Attention over a paged KV cache, on GPU and CPU."""

from pagefold import compat, distributed, engines, indexer, indices, mla, reference, tile_kernels
from pagefold._append import append
from pagefold._attention import attention
from pagefold._batch import Batch
from pagefold._cache import Cache
from pagefold._compress import compress
from pagefold._mask import Mask
from pagefold._merge import merge
from pagefold._plan import Plan, plan
from pagefold._selection import Selection
from pagefold._sliced import sliced_attention
from pagefold._slicing import Slicing
from pagefold._sparse import sparse_attention
from pagefold._warm_up import warm_up

__all__ = [
    "Batch",
    "Cache",
    "Mask",
    "Plan",
    "Selection",
    "Slicing",
    "append",
    "attention",
    "compat",
    "compress",
    "distributed",
    "engines",
    "indexer",
    "indices",
    "merge",
    "mla",
    "plan",
    "reference",
    "sliced_attention",
    "sparse_attention",
    "tile_kernels",
    "warm_up",
]
