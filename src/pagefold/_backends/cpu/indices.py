"""The CPU's index builders. Fields follow the structs of csrc/indices/builders.h."""

import ctypes
import functools

from torch import Tensor

from pagefold._backends.cpu import arguments, library
from pagefold._backends.cpu.arguments import block, optional_view, view
from pagefold._backends.index_interface import PageList, SegmentNames, Segments
from pagefold._backends.interface import MAX_LENGTH, Step


def list_pages(step: Step, page_size: int, windowed_requests: int, shared_prefix: int, out: PageList) -> None:
    core = library.load()
    call = block(
        *core.threads(),
        *arguments.step(step, MAX_LENGTH, page_size),
        *optional_view(step.page_table, 2),
        windowed_requests,
        shared_prefix,
        out.kv_lens.shape[0],
        out.indices.shape[0],
        *view(out.indptr),
        *view(out.indices),
        *view(out.last_page_len),
        *view(out.kv_lens),
    )
    core.raise_for(core.list_pages(call))


def list_window_slots(step: Step, page_size: int | None, slots: Tensor, lens: Tensor) -> None:
    core, (tokens, width) = library.load(), slots.shape
    source = (*arguments.step(step, tokens, page_size), *optional_view(step.page_table, 2))
    core.raise_for(core.list_window_slots(block(*core.threads(), *source, width, slots.data_ptr(), lens.data_ptr())))


def copy_segments(segments: Segments, names: SegmentNames) -> None:
    core, out, mapping = library.load(), segments.out, segments.mapping
    call = block(
        *core.threads(),
        segments.batch,
        *segments.table.shape,
        *view(segments.table),
        *view(segments.rows),
        *optional_view(segments.starts, 1),
        *view(segments.lens),
        *optional_view(segments.offsets, 1),
        segments.expand,
        segments.sample,
        segments.max_count,
        0 if mapping is None else mapping.shape[0],
        *optional_view(mapping, 1),
        out.shape[-1],
        out.data_ptr(),
        out.itemsize,
        out.stride(0),
        out.stride(-1),
    )
    core.raise_for(core.copy_segments(call, _c_strings(names)))


@functools.cache
def _c_strings(names: SegmentNames) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(names))(*(name.encode() for name in names))
