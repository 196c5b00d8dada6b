"""DeepSeek's indexer: a cheap score for each cached entry, by which a token picks those that it attends to."""

from pagefold.indexer._calls import Picks, all_entries, scores, top_k

__all__ = ["Picks", "all_entries", "scores", "top_k"]
