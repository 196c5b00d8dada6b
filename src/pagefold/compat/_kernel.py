"""Triton's calling convention, `name[grid](...)`, for plain functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from pagefold import _eager, _validate

_GridArgument = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]


class Grid(NamedTuple):
    x: int
    y: int = 1
    z: int = 1


class Kernel:
    """Wraps a function whose first argument is the `Grid`."""

    def __init__(self, function: Callable[..., None]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __getitem__(self, grid: _GridArgument) -> Callable[..., None]:
        return functools.partial(_launch, self._function, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._function.__name__} has no grid: call it as {self._function.__name__}[grid](...)")


@_eager.outside_graphs
def _launch(
    function: Callable[..., None],
    grid: _GridArgument,
    /,
    *args: Any,
    num_warps: int | None = None,  # these two tune a GPU launch, and never change its result
    num_stages: int | None = None,
    **kwargs: Any,
) -> None:
    if callable(grid):
        bound = inspect.signature(functools.partial(function, None)).bind(*args, **kwargs)
        bound.apply_defaults()
        grid = grid(dict(bound.arguments))
    if not isinstance(grid, (tuple, list)) or not 1 <= len(grid) <= 3:
        raise TypeError(f"grid={grid!r}: pass a tuple of one to three ints")
    function(Grid(*(_validate.integer("grid", size, 0, 2**31 - 1) for size in grid)), *args, **kwargs)
