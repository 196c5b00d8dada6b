"""Attention over a paged KV cache, on GPU and CPU."""

from pagefold import compat, engines, indices, reference
from pagefold._append import append
from pagefold._attention import attention
from pagefold._batch import Batch
from pagefold._cache import Cache
from pagefold._mask import Mask
from pagefold._merge import merge
from pagefold._plan import Plan, plan

__all__ = [
    "Batch",
    "Cache",
    "Mask",
    "Plan",
    "append",
    "attention",
    "compat",
    "engines",
    "indices",
    "merge",
    "plan",
    "reference",
]
