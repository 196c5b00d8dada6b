"""The specification: attention in float64, written from predicates. It shares no index arithmetic with the planner."""

from pagefold.reference._attention import attention, key_mass, sparse_attention
from pagefold.reference._caches import copy_slots, read
from pagefold.reference._indices import positions, slots, tree
from pagefold.reference._rotary import rotate
from pagefold.reference._top_blocks import top_blocks

__all__ = [
    "attention",
    "copy_slots",
    "key_mass",
    "positions",
    "read",
    "rotate",
    "slots",
    "sparse_attention",
    "top_blocks",
    "tree",
]
