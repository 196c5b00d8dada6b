"""Lets Triton 3.6's interpreter run with NumPy 2.4 and later."""

from typing import Any

import triton


def mend() -> None:
    """It keeps a scalar as an array of one element, which `int` no longer takes: any loop to a run-time bound fails."""
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter  # which imports NumPy

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too
