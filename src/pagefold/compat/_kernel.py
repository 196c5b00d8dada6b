"""Triton's calling convention, `name[grid](...)`, for plain functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pagefold import _eager, _validate
from pagefold._backends.index_interface import MAX_INDEX

_GridArgument = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
Grid = tuple[int, int]  # programs along the first two axes; (0, 0) if none would run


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
    for size in grid:
        if type(size) is not int or not 0 <= size <= MAX_INDEX:
            grid = [_validate.integer("grid", size, 0, MAX_INDEX) for size in grid]
            break
    function((0, 0) if 0 in grid else (grid[0], grid[1] if len(grid) > 1 else 1), *args, **kwargs)
