"""Mends the interpreters of older Tritons."""

from typing import Any

import triton
import triton.language as tl


def mend() -> None:
    tl.condition.__bool__ = lambda self: bool(self.condition)  # or in 3.6 a loop that has one never ends
    if triton.__version__.startswith("3.6."):
        _mend_indices()


def _mend_indices() -> None:
    """A scalar is an array of one element, which NumPy 2.4's `int` refuses: any loop to a run-time bound fails."""
    from triton.runtime import interpreter  # which imports NumPy

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too
