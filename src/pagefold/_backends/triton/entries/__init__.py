"""The Triton back end's kernels for compressed entries. The index builder that runs before them reports bad values."""

from pagefold._backends.triton.entries.compressor import compress
from pagefold._backends.triton.entries.scores import score_entries

__all__ = ["compress", "score_entries"]
