"""Stand-ins for the dense tensors of eager attention, which are made only if a model computes with them."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagefold._torch.private import version_of


class Watched:
    """A tensor that can tell whether it was changed in place."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        if torch.compiler.is_compiling():
            self.tensor, self._version = make(), None
        else:
            with torch.inference_mode(False), torch.no_grad():  # an inference tensor counts no versions
                made = make()
                self.tensor = made.clone() if made.is_inference() else made
            self._version = version_of(self.tensor)

    def changed(self) -> bool:
        return self._version is None or version_of(self.tensor) != self._version


class Lazy(abc.ABC):
    """Its shape, dtype and device cost nothing. Any other use of it is a use of `tensor()`."""

    ndim = 4
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    _made: Watched | None = None

    @abc.abstractmethod
    def _make(self) -> Tensor: ...

    def tensor(self) -> Tensor:
        if self._made is None:
            self._made = Watched(self._make)
        return self._made.tensor

    def changed(self) -> bool:
        """If so, only `tensor()` stands for it."""
        return self._made is not None and self._made.changed()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Lazy":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        stays = (like.dtype, like.device) == (self.dtype, self.device) and not kwargs.get("copy")
        return self if stays else self.tensor().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*made(args), **{name: made(value) for name, value in (kwargs or {}).items()})


def made(value: Any) -> Any:
    """With tensors in place of stand-ins."""
    if type(value) in (list, tuple):
        return type(value)(map(made, value))
    return value.tensor() if isinstance(value, Lazy) else value


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*made(others))


# Python looks these up on the class.
_ARITHMETIC = [side + name for name in ("add", "sub", "mul", "truediv", "matmul", "pow") for side in ("", "r")]
for _name in (*_ARITHMETIC, "getitem", "setitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Lazy, f"__{_name}__", _operator(f"__{_name}__"))
