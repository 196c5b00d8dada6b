"""From transformers' mask functions to a description of a layer's mask. No dense mask is ever built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import masking_utils

import pagefold as pf

_JOINS = {"and_masks": " & ", "or_masks": " | "}
_BLOCKS_PASS_WINDOW = "((causal_mask_function & sliding_window_overlay) | blockwise_overlay)"
_SERVED = {
    "causal_mask_function",
    "(causal_mask_function & sliding_window_overlay)",
    "(causal_mask_function & chunked_overlay)",
    "(blockwise_overlay | causal_mask_function)",
    "((blockwise_overlay | causal_mask_function) & sliding_window_overlay)",
    _BLOCKS_PASS_WINDOW,
}


class _DenseUseError(ValueError, AttributeError):
    """An `AttributeError` too, for `hasattr`."""


def _refuse_dense_use(*_: Any, **__: Any) -> NoReturn:
    raise _DenseUseError(
        "this model computes with a dense attention mask, which pagefold does not build: keep its own attention"
    )


@dataclass(frozen=True, eq=False)
class LayerMask:
    """What a model hands its layers in place of a dense mask. It counts in columns.

    It is checked only once a layer uses it: some models describe masks that none does.
    """

    padding: Tensor | None  # the 2-D mask
    formula: str = "causal_mask_function"
    window: int | None = None
    chunk: int | None = None
    blocks: Tensor | None = None  # [rows, columns]: tokens with the same number see each other, unless it is -1

    ndim = 4  # a wrapper may hand it to its decoder as a finished mask
    __getattr__ = __getitem__ = _refuse_dense_use
    __torch_function__ = classmethod(_refuse_dense_use)

    def contiguous(self) -> Self:
        return self

    def rule(self) -> pf.Mask:
        """With the blocks as a batch's spans."""
        if self.formula not in _SERVED:
            raise ValueError(
                f"the mask is {self.formula}, but pagefold serves causal masks with a window, chunks or images here: "
                'leave out packed position_ids, is_causal=False and overlays, or use "sdpa" attention'
            )
        back = None if self.formula == _BLOCKS_PASS_WINDOW else 0
        return pf.Mask(window=self.window, chunk=self.chunk, span_reach=(back, None))


@torch.compiler.disable
def describe_mask(*, mask_function: Callable[..., Any], attention_mask: Any = None, **_: Any) -> LayerMask:
    """transformers calls this once a step for each kind of layer."""
    if isinstance(attention_mask, LayerMask):
        return attention_mask
    found: dict[str, Any] = {}
    formula = _formula(mask_function, found)
    return LayerMask(attention_mask, formula, *map(found.get, ("sliding_window", "chunk_size", "block_sequence_ids")))


def _formula(function: Any, found: dict[str, Any]) -> str:
    """Spells out how transformers' closures were joined, and adds the values that they captured to `found`."""
    name = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return f"the model's own {name}"
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if name in _JOINS:
        return f"({_JOINS[name].join(sorted(_formula(part, found) for part in cells[0]))})"
    found.update(zip(function.__code__.co_freevars, cells, strict=True))
    return name
