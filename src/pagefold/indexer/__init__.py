"""Indexers: a cheap score for each cached entry or block, by which a token picks those that it attends to."""

from pagefold.indexer._bounds import update_bounds
from pagefold.indexer._calls import Picks, all_entries, scores, top_blocks, top_k

__all__ = ["Picks", "all_entries", "scores", "top_blocks", "top_k", "update_bounds"]
