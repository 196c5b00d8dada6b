"""Attention over a paged KV cache, on GPU and CPU."""

from pagefold import compat, distributed, engines, indexer, indices, mla, reference, tile_kernels
from pagefold._core.append import append
from pagefold._core.attention import attention
from pagefold._core.batch import Batch
from pagefold._core.bias import Bias
from pagefold._core.blocks import Blocks
from pagefold._core.cache import Cache
from pagefold._core.copy_slots import copy_slots
from pagefold._core.key_mass import key_mass
from pagefold._core.mask import Mask
from pagefold._core.merge import merge
from pagefold._core.plan import Plan, plan
from pagefold._core.read import read
from pagefold._core.rotary import Rotary
from pagefold._core.selection import Selection
from pagefold._core.sparse import sparse_attention
from pagefold._core.warm_up import warm_up
from pagefold._sliced.attention import sliced_attention
from pagefold._sliced.slicing import Slicing
from pagefold.indexer._compress import compress

__all__ = [
    "Batch",
    "Bias",
    "Blocks",
    "Cache",
    "Mask",
    "Plan",
    "Rotary",
    "Selection",
    "Slicing",
    "append",
    "attention",
    "compat",
    "compress",
    "copy_slots",
    "distributed",
    "engines",
    "indexer",
    "indices",
    "key_mass",
    "merge",
    "mla",
    "plan",
    "read",
    "reference",
    "sliced_attention",
    "sparse_attention",
    "tile_kernels",
    "warm_up",
]
