"""The benchmark: rows of work, checked against the reference, then timed beside other libraries."""
