"""A serving engine with its own attention against the same on pagefold, on whole jobs."""
