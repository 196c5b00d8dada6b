"""From transformers' mask functions to the kind of a layer. No dense mask is ever built."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn, Self

import torch
from transformers import masking_utils


@dataclass(frozen=True)
class LayerMask:
    """What a model hands its layers in place of a dense mask."""

    window: int | None  # checked only once a layer uses it: some models describe a window of 0 that none does

    def contiguous(self) -> Self:
        """`generate` calls this for a static cache, which the forward call then refuses by name."""
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this model reads .{name} of a dense attention mask, which pagefold does not build: keep its own attention"
        )


@torch.compiler.disable
def describe_mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> LayerMask:
    """transformers calls this once a step for each kind of layer. Padding is the step's business."""
    if mask_function is masking_utils.causal_mask_function:
        return LayerMask(None)
    if local_size is not None and _same(mask_function, masking_utils.sliding_window_causal_mask_function(local_size)):
        return LayerMask(local_size)
    raise ValueError(
        f"the mask is made of {', '.join(_ingredients(mask_function))}, but pagefold serves only causal and "
        "sliding-window masks here: leave out packed position_ids, is_causal=False and overlays, "
        'or use "sdpa" attention'
    )


def _captured(function: FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _same(a: Any, b: Any) -> bool:
    """Mask functions are closures made anew for each call: two are equal if their code and captured values are."""
    if type(a) is not type(b):
        return False
    if isinstance(a, FunctionType):
        return a.__code__ is b.__code__ and _same(_captured(a), _captured(b))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b)


def _ingredients(function: Any) -> list[str]:
    """The names of the mask functions that `and_masks` and `or_masks` joined."""
    name = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    if name not in ("and_masks", "or_masks"):
        return [name]
    return [leaf for parts in _captured(function) for part in parts for leaf in _ingredients(part)]
