"""How kernels are launched: no recompiling for a length, wide loads where strides allow, and the right device."""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefold._backends.triton import interpreter, lines
from pagefold._torch.private import cuda_device, cuda_stream

INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:
    interpreter.mend()
# Triton marks a kernel as loaded before it is, so a second thread could launch one that is not there.
_LOADING = threading.RLock()
# Triton reads a parameter's type and alignment from a sample. These say int32 and int64, and nothing more.
ANY_NUMBER, ANY_OFFSET = 3, 2**40 + 3
_HERE = contextlib.nullcontext()

Arguments = tuple[Any, ...]
Variant = Callable[[tuple[int, ...], Arguments], None]  # launches on a grid of three axes
Repeat = Callable[..., None]  # see `Variants.repeating`


@dataclass(frozen=True, eq=False)
class Fixed:
    """A record of constants, which a kernel takes as one `tl.constexpr` and which is compared by identity."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (INTERPRETED and isinstance(value, Fixed)):  # only the compiler finds a wrapped record's fields
                vars(self)[name] = tl.constexpr(value)


@functools.cache
@dataclass(eq=False)
class _Pointer:
    """A tensor's sample."""

    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 16 if self.is_aligned else 1


class Kernel:
    """Compiled for its constants, its arguments' types and the alignment of the `aligned` pointers, and nothing else.

    Triton would compile anew whenever a length or an index tensor's offset became a multiple of 16, or 1. So it sees
    only samples. Constants come last and have upper-case names. A tuple's members have its name, or their fields'.
    """

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...] = ()) -> None:
        self.jitted, self._aligned = triton.jit(function), aligned
        self._names = [name for name in inspect.signature(function).parameters if not name.isupper()]
        self._variants: dict[Hashable, tuple[Variant, Callable[..., None], Arguments]] = {}

    def launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """On the current device. `options` are Triton's, and constants by name."""
        self.variant(arguments, options)((*grid, 1, 1)[:3], arguments)

    def bind(self, device: int, numbers: Arguments, **options: Any) -> Callable[..., None]:
        """The quickest `launch(grid, *tensors)`, on that GPU, of a kernel that takes pointers and then `numbers`.

        The `aligned` pointers come first. Every launch has the same dtypes, and FP8 is shown as bytes.
        """
        loaded: dict[Hashable, Any] = {}  # by which of those are aligned, or True if all are, as usual
        count = sum(name in self._aligned for name in self._names)  # and not the fields of tuples

        def launch(grid: tuple[int, int, int], *tensors: Any) -> Any:
            addresses = [0 if each is None else each.data_ptr() for each in tensors]  # None is a constant, never read
            kind = math.gcd(16, *addresses[:count]) == 16 or tuple([each % 16 == 0 for each in addresses[:count]])
            is_here = not INTERPRETED and cuda_device() == device
            if not is_here or (known := loaded.get(kind)) is None:
                arguments = *(each if each is None else as_bytes(each) for each in tensors), *numbers
                if not is_here:
                    with on_device_of(tensors[0]):
                        return self.launch(grid, *arguments, **options)
                known = loaded[kind] = self.load(self.samples(arguments), options)
            return known[0](*grid, cuda_stream(device), *known[1], *addresses, *numbers)

        return launch

    def variant(self, like: Arguments, options: dict[str, Any]) -> Variant:
        """For the current device, and all arguments with the same samples."""
        if INTERPRETED:
            return functools.partial(self.interpret, **options)
        return self._loaded(like, options)[0]

    def repeater(self, like: Arguments, options: dict[str, Any]) -> Callable[[tuple[int, ...], int, list[int]], None]:
        """`launch(grid, stream, addresses)`, which puts those in the places of the tensors of `like`, in order."""
        _, run, head = self._loaded(like, options)
        refill = _refilling((*head, *like))
        return lambda grid, stream, addresses: run(*grid, stream, *refill(addresses))

    def _loaded(self, like: Arguments, options: dict[str, Any]) -> tuple[Variant, Callable[..., None], Arguments]:
        device, samples = cuda_device(), self.samples(like)
        key = device, samples, *options.items()
        if key not in self._variants:
            (run, head), addresses = self.load(samples, options), _addressing(like[: len(self._names)])
            unread = (None,) * (len(self.jitted.params) - len(like))  # in the places of constants that came by name

            def launch(grid: tuple[int, ...], given: Arguments) -> None:
                run(*grid, cuda_stream(device), *head, *addresses(given), *unread)

            self._variants[key] = launch, run, head
        return self._variants[key]

    def load(self, samples: Arguments, options: dict[str, Any]) -> tuple[Callable[..., None], Arguments]:
        """`run` and `head`, for the current device. `run(*grid, stream, *head, *arguments)` inspects no address."""
        with _LOADING:
            compiled = self.compile(samples, options)
            # Asking for `run` loads the kernel, and so comes before `function`.
            return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)  # no hooks

    def compile(self, samples: Arguments, options: dict[str, Any]) -> Any:
        with _LOADING, lines.hinting():
            return self.jitted.warmup(*samples, grid=(1,), **options)

    def interpret(self, grid: tuple[int, ...], arguments: Arguments, **options: Any) -> None:
        with _LOADING:  # the interpreter has one grid for all threads
            self.jitted[grid](*arguments, **options)

    def samples(self, arguments: Arguments) -> Arguments:
        return *self._samples(self._names, arguments), *arguments[len(self._names) :]

    def _samples(self, names: Iterable[str], values: Arguments) -> list[Any]:
        samples = []
        for name, value in zip(names, values):  # noqa: B905 (`values` may go on with constants)
            if value is None or value is True or value is False:
                sample: Any = value
            elif isinstance(value, int):
                sample = ANY_NUMBER if -(2**31) <= value < 2**31 else ANY_OFFSET
            elif type(value) is tuple:
                sample = tuple(self._samples(itertools.repeat(name), value))
            elif isinstance(value, Tensor):
                sample = _Pointer(value.dtype, name in self._aligned and value.data_ptr() % 16 == 0)
            else:
                sample = 0.5 if isinstance(value, float) else value._make(self._samples(value._fields, value))
            samples.append(sample)
        return samples


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    return functools.partial(Kernel, aligned=aligned)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [each for member in value for each in _tensors_in(member)]
    return [value] if isinstance(value, Tensor) else []


def _refilling(like: Arguments) -> Callable[[list[int]], Arguments]:
    """From the addresses of its tensors. Each tuple that holds one is picked from a list, and then joins that list."""
    kept: list[Any] = []
    tuples: list[list[tuple[int, int]]] = []  # each member's part of the list, and its index there
    addresses = itertools.count()

    def place_of(value: Any) -> tuple[int, int]:
        if isinstance(value, Tensor):
            return 1, next(addresses)
        if _has_tensor(value):
            tuples.append([*map(place_of, value)])
            return 2, len(tuples) - 1
        kept.append(value)
        return 0, len(kept) - 1

    place_of(like)
    starts = 0, len(kept), len(kept) + next(addresses)
    places = [[starts[part] + index for part, index in members] for members in tuples]
    picks = [operator.itemgetter(*own) if own[1:] else lambda values, at=own[0]: (values[at],) for own in places]

    def refill(addresses: list[int]) -> Arguments:
        values = kept + addresses
        for pick in picks:
            values.append(pick(values))
        return values[-1]

    return refill


def _has_tensor(value: Any) -> bool:
    return any(map(_has_tensor, value)) if isinstance(value, tuple) else isinstance(value, Tensor)


def _addressing(like: Arguments) -> Callable[[Arguments], Arguments]:
    """Puts addresses in the places where `like` has tensors."""
    steps = [
        (place, _addressing(value) if isinstance(value, tuple) else Tensor.data_ptr)
        for place, value in enumerate(like)
        if _has_tensor(value)
    ]

    def addresses(arguments: Arguments) -> Arguments:
        values = [*arguments]
        for place, step in steps:
            values[place] = step(values[place])
        return tuple(values)

    return addresses


class Variants(dict[Hashable, Variant]):
    """A kernel's variants under keys of the caller's own, which are quicker to make than samples."""

    def __init__(self, kernel: Kernel, **options: Any) -> None:
        self._kernel, self._options = kernel, options

    def launch(self, key: Hashable, grid: tuple[int, int, int], *arguments: Any) -> None:
        """Calls with one `key` have the same current device, constants, types and alignments."""
        if (variant := self.get(key)) is None:
            variant = self[key] = self._kernel.variant(arguments, self._options)
        variant(grid, arguments)

    def repeating(self, device: int, grid: tuple[int, int, int], arguments_of: Callable[..., Arguments]) -> Repeat:
        """The quickest `launch(stream, tensors, *given)`, for calls whose arguments differ only in addresses.

        `tensors` are those of `arguments_of(*given)`, in order, and any Nones. That runs once for each alignment.
        """
        known: dict[Hashable, Any] = {}

        def launch(stream: int, tensors: tuple[Tensor | None, ...], *given: Any) -> None:
            addresses = [each.data_ptr() for each in tensors if each is not None]
            kind = math.gcd(16, *addresses) == 16 or tuple([each % 16 for each in addresses])
            if (repeat := known.get(kind)) is None:
                arguments = arguments_of(*given)
                assert addresses == [each.data_ptr() for each in _tensors_in(arguments)]
                if device < 0 or INTERPRETED:
                    return self.launch(kind, grid, *arguments)
                with torch.cuda.device(device):
                    repeat = known[kind] = self._kernel.repeater(arguments, self._options)
            if cuda_device() == device:
                repeat(grid, stream, addresses)
            else:
                with torch.cuda.device(device):
                    repeat(grid, stream, addresses)
            return None

        return launch


def alignments(*pointers: Tensor) -> tuple[int, ...]:
    """For a key of `Variants`."""
    return tuple([pointer.data_ptr() % 16 for pointer in pointers])


def with_stride(scales: Tensor | None) -> tuple[Tensor | None, int]:
    return scales, 0 if scales is None else scales.stride(0)


def outer_strides(*views: Tensor) -> tuple[int, list[tuple[int, ...]]]:
    """A unit of up to 16 bytes, in elements, and each view's strides but the last as multiples of it.

    A kernel takes the unit as a constant, which shows the compiler how wide its loads may be.
    """
    strides = [
        [stride if size > 1 else 0 for size, stride in zip(view.shape[:-1], view.stride(), strict=False)]
        for view in views
    ]
    unit = math.gcd(16 // min(view.itemsize for view in views), *(stride for outer in strides for stride in outer))
    return unit, [tuple([stride // unit for stride in outer]) for outer in strides]


def as_bytes(side: Tensor) -> Tensor:
    """Kernels take FP8 as bytes, which every GPU can load."""
    return side.view(torch.uint8) if side.element_size() == 1 else side


def as_pages(side: Tensor) -> Tensor:
    """K or V as kernels address it: a ragged cache has pages of one slot."""
    return as_bytes(side if side.ndim == 4 else side.unsqueeze(1))


def padded(width: int) -> int:
    """The power of two that holds `width`, and that is wide enough for a matrix product."""
    return max(16, 1 << (width - 1).bit_length())


def on_device_of(value: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream."""
    elsewhere = value.is_cuda and value.get_device() != cuda_device()
    return torch.cuda.device(value.device) if elsewhere else _HERE
