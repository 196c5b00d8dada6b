"""Kernels, and the choice between them. A back end imports `interface` and no other back end."""
