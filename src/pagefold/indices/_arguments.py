"""The tensors of one call to an index builder: checked, and turned into the views that back ends take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.index_calls import NO_VECTOR, Call, Launch, Matrix, Operand, Vector, site_of
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._torch import tracing
from pagefold._torch.allocate import empty
from pagefold._torch.gate import admit, mark_written
from pagefold._torch.overlap import require_separate

Dtypes = Mapping[torch.dtype, int]  # with the bytes of each
_View = TypeVar("_View", Vector, Matrix)

INDICES: Dtypes = {torch.int32: 4, torch.int64: 8}
INT32: Dtypes = {torch.int32: 4}
INT64: Dtypes = {torch.int64: 8}
BOOL: Dtypes = {torch.bool: 1}
FLOAT32: Dtypes = {torch.float32: 4}
FLAGS: Dtypes = {**BOOL, **INDICES}


def checked_page_size(page_size: int | None, page_table: Tensor | None) -> int:
    """0 for a ragged cache."""
    if page_table is not None:
        return validate.integer("page_size", page_size, 1, MAX_LENGTH)
    if page_size is not None:
        raise ValueError(f"page_size={page_size} but page_table is None: give the Batch a table, or pass None")
    return 0


class Ran(NamedTuple):
    """Calls that have run."""

    results: dict[int, Tensor]  # the new tensors, by their places among the operands
    calls: Sequence[Call]
    launches: Sequence[Launch]
    device: torch.device
    operands: Sequence[Operand]
    written: Sequence[Tensor]  # the caller's


class Arguments:
    """Each method asks a tensor only what the view needs. The slower checks run when something is amiss, to word it."""

    __slots__ = ("_call", "_index", "_operands", "_owner", "_results", "_written", "device")

    def __init__(self, call: str, owner: str, tensor: Tensor) -> None:
        """`call` runs on the device of `tensor`, which is its argument `owner`."""
        if not isinstance(tensor, Tensor):
            validate.tensor(owner, tensor, ())
        tracing.refuse_tracers(call, {})
        self._call, self._owner, self.device = call, owner, tensor.device
        self._index = tensor.get_device() if tensor.is_cuda else -1  # `run` refuses any device but these two kinds
        self._operands: list[Operand] = []
        self._results: dict[int, Tensor] = {}
        self._written: list[Tensor] = []

    def vector(self, name: str, value: Tensor, least: int = 0, dtypes: Dtypes = INDICES) -> Vector:
        """`value` has at least `least` elements."""
        if type(value) is not Tensor or value.device != self.device:
            self._inspect(name, value, dtypes, ("length",))
        try:
            item, (stride,), size, address = dtypes[value.dtype], value.stride(), value.numel(), value.data_ptr()
        except (KeyError, ValueError, RuntimeError):
            self._inspect(name, value, dtypes, ("length",))
            raise
        if size < least:
            raise ValueError(f"{name} has shape [{size}]: pass at least {least} entries")
        operands, reach = self._operands, size and ((size - 1) * stride + 1) * item
        admit(name, value, None if value.is_neg() else reach)
        operands.append((name, value, address, address + reach))
        return address, item, stride, size, len(operands) - 1

    def optional(self, name: str, value: Tensor | None, least: int = 0, dtypes: Dtypes = INDICES) -> Vector:
        return NO_VECTOR if value is None else self.vector(name, value, least, dtypes)

    def matrix(self, name: str, value: Tensor, least: int = 0, dtypes: Dtypes = INDICES) -> Matrix:
        """`value` has at least `least` rows."""
        if type(value) is not Tensor or value.device != self.device:
            self._inspect(name, value, dtypes, ("rows", "columns"))
        try:
            item, address = dtypes[value.dtype], value.data_ptr()
            (row_stride, stride), (rows, size) = value.stride(), value.shape
        except (KeyError, ValueError, RuntimeError):
            self._inspect(name, value, dtypes, ("rows", "columns"))
            raise
        if rows < least:
            raise ValueError(f"{name} has shape [{rows}, {size}]: pass at least {least} rows")
        operands, reach = self._operands, rows and size and ((rows - 1) * row_stride + (size - 1) * stride + 1) * item
        admit(name, value, None if value.is_neg() else reach)
        operands.append((name, value, address, address + reach))
        return address, item, stride, size, len(operands) - 1, row_stride, rows

    def pointer(
        self, name: str, value: Tensor, stride_name: str, stride: int, least: int = 0, dtypes: Dtypes = INDICES
    ) -> Matrix:
        """The matrix that a kernel means by a pointer and a row stride: `value`, or a flat buffer's whole rows."""
        stride = validate.integer(stride_name, stride, 0)
        if isinstance(value, Tensor) and value.ndim == 1 and stride:
            address, item, step, size, label = self.vector(name, value, least * stride, dtypes)
            return address, item, step, stride, label, stride * step, size // stride
        view = self.matrix(name, value, least, dtypes)
        if stride != view[5] and view[6] > 1 and view[3]:
            raise ValueError(f"{stride_name}={stride} but {name} has strides {value.stride()}: pass {view[5]}")
        return view

    def written(self, view: _View) -> _View:
        """Refuses an output that shares memory with itself or with a tensor that was read before it."""
        name, value, begin, end = self._operands[view[4]]
        near = {}
        for other, tensor, low, high in self._operands[: view[4]]:
            if low < end and begin < high:
                near[other] = tensor
        if near or not value.is_contiguous():
            require_separate(name, value, near)
        self._written.append(value)
        return view

    def new_vector(self, name: str, size: int, dtype: torch.dtype = torch.int32) -> Vector:
        """An unwritten result, which `run` returns."""
        address, label = self._new(name, (size,), (1,), dtype)
        return address, dtype.itemsize, 1, size, label

    def int64_result(self, name: str, size: int, given: Tensor | None) -> Vector:
        """New, unless a compiled graph has `given` it."""
        if given is None:
            return self.new_vector(name, size, torch.int64)
        return self.written(self.vector(name, given, size, INT64))

    def new_matrix(self, name: str, rows: int, columns: int) -> Matrix:
        address, label = self._new(name, (rows, columns), (columns, 1), torch.int32)
        return address, 4, 1, columns, label, columns, rows

    def bind(self, call: Call) -> Launch:
        """For a call on the results of one that has run, which checked all that it reads."""
        return dispatch.bind_builder(call, site_of(self.device, self._operands))

    def result(self, view: Vector | Matrix) -> Tensor:
        return self._results[view[4]]

    def run(self, *calls: Call) -> Ran:
        if self._written:
            mark_written(self._written)
        launches = dispatch.run_builders(calls, self.device, self._operands)
        return Ran(self._results, calls, launches, self.device, self._operands, self._written)

    def _new(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> tuple[int, int]:
        result = empty(shape, strides, dtype, self._index)
        address, label = result.data_ptr(), len(self._operands)
        self._operands.append((name, result, address, address + result.nbytes))
        self._results[label] = result
        return address, label

    def _inspect(self, name: str, value: Tensor, dtypes: Dtypes, axes: tuple[str, ...]) -> None:
        validate.tensor(name, value, tuple(dtypes), axes)
        tracing.refuse_tracers(self._call, {name: value})
        validate.on_device(name, value, self.device, self._owner)
