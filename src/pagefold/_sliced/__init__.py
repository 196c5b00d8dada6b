"""A long request in tiles, for kernels with a size limit."""
