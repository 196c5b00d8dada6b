"""Segments of a table's rows, copied into a caller's buffer: the builder under other libraries' signatures."""

from torch import Tensor

from pagefold import _eager, _validate
from pagefold._backends import index_dispatch
from pagefold._backends.index_interface import SegmentNames, Segments
from pagefold._overlap import require_all_separate
from pagefold._validate import INDEX_DTYPES


def as_rows(name: str, value: Tensor, stride_name: str, stride: int) -> Tensor:
    """The matrix that a kernel means by a pointer and a row stride: `value` itself, or a flat buffer's whole rows."""
    _validate.tensor(name, value, INDEX_DTYPES)
    stride = _validate.integer(stride_name, stride, 0)
    if value.ndim == 1 and stride:
        rows = value.shape[0] // stride
        return value[: rows * stride].view(rows, stride)
    _validate.tensor(name, value, INDEX_DTYPES, ("rows", "columns"))
    if stride != value.stride(0) and value.shape[0] > 1 and value.shape[1]:
        raise ValueError(f"{stride_name}={stride} but {name} has strides {value.stride()}: pass {value.stride(0)}")
    return value


def copy_segments(segments: Segments, names: SegmentNames) -> None:
    """Checks what the host can, under the caller's `names`, and runs the copy. Matrices come from `as_rows`."""
    inputs = {names.table: segments.table}
    for name, value in (
        (names.rows, segments.rows),
        (names.starts, segments.starts),
        (names.lens, segments.lens),
        (names.offsets, segments.offsets),
    ):
        if value is not None:
            _validate.tensor(name, value, INDEX_DTYPES, ("batch",))
            _require_entries(name, value, segments.batch)
            inputs[name] = value
    if segments.mapping is not None:
        _validate.tensor(names.mapping, segments.mapping, INDEX_DTYPES, ("slots",))
        inputs[names.mapping] = segments.mapping
    if segments.offsets is None:
        _require_entries(names.out, segments.out, segments.batch)
    else:
        _validate.tensor(names.out, segments.out, INDEX_DTYPES, ("length",))

    tensors, device = {**inputs, names.out: segments.out}, segments.table.device
    for name, value in tensors.items():
        _validate.on_device(name, value, device, names.table)
    builder = index_dispatch.index_builder(names.table, device)
    _eager.refuse_tracers("an index builder", tensors)
    require_all_separate({names.out: segments.out}, inputs)
    builder.copy_segments(segments, names)


def _require_entries(name: str, value: Tensor, batch: int) -> None:
    if value.shape[0] < batch:
        raise ValueError(f"{name} has shape {list(value.shape)} but the batch has {batch} items: pass one for each")
