"""The Triton back end's kernels for compressed entries. A page that does not exist reads as zeros."""

from pagefold._backends.triton.entries.compressor import compress
from pagefold._backends.triton.entries.scores import score_entries

__all__ = ["compress", "score_entries"]
