"""Triton's calling convention, `name[grid](...)`, for plain functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling

from pagefold._contract.index_calls import MAX_INDEX
from pagefold._core import validate
from pagefold.indices._arguments import Ran
from pagefold.indices._remembered import remembered

_GridArgument = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
Grid = tuple[int, int]  # programs along the first two axes; (0, 0) if none would run


class Kernel:
    """Wraps a function whose first argument is the `Grid`, and that ends in `Arguments.run`."""

    def __init__(self, function: Callable[..., Ran]) -> None:
        functools.update_wrapper(self, function)
        self._name = function.__name__
        run = remembered(self._name)(functools.partial(_run, function))

        def launch(*args: Any, **kwargs: Any) -> None:
            (torch.compiler.disable(run) if is_compiling() else run)(*args, **kwargs)

        self._launch = launch

    def __getitem__(self, grid: _GridArgument) -> Callable[..., None]:
        # Calls are remembered by plain values, so a tuple goes as its length and its items.
        if type(grid) is tuple:
            return functools.partial(self._launch, len(grid), *grid)
        return functools.partial(self._launch, None, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} has no grid: call it as {self._name}[grid](...)")


def _run(
    function: Callable[..., Ran],
    axes: int | None,
    /,
    *args: Any,
    num_warps: int | None = None,  # these two tune a GPU launch, and never change its result
    num_stages: int | None = None,
    **kwargs: Any,
) -> Ran:
    grid, args = (args[0], args[1:]) if axes is None else (args[:axes], args[axes:])
    if callable(grid):
        bound = inspect.signature(functools.partial(function, None)).bind(*args, **kwargs)
        bound.apply_defaults()
        grid = grid(dict(bound.arguments))
    if not isinstance(grid, (tuple, list)) or not 1 <= len(grid) <= 3:
        raise TypeError(f"grid={grid!r}: pass a tuple of one to three ints")
    sizes = [validate.integer("grid", size, 0, MAX_INDEX) for size in grid]
    return function((0, 0) if 0 in sizes else (sizes[0], sizes[1] if len(sizes) > 1 else 1), *args, **kwargs)
