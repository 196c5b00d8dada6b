"""The kernel behind `copy_slots`.

A *column* is the same few bytes of every slot of one tensor. One program reads a column for all pairs, and then writes
it, so no program waits for another. Addresses travel as arguments: a table would need a copy to the device, and memory
that lasts as long as any graph that captured it.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from pagefold._backends import faults
from pagefold._backends.triton import tuning
from pagefold._backends.triton.faults import report
from pagefold._backends.triton.launch import ANY_OFFSET, kernel, on_device_of
from pagefold._backends.triton.records import FAULT
from pagefold._contract.calls import CopyCall, Launch
from pagefold._contract.slot_bytes import SlotBytes, common_slots, parts_of
from pagefold._torch.allocate import empty

_COLUMN_BYTES = tl.constexpr(128)
_ACCESSES_AT_ONCE = tl.constexpr(512)  # of a program, each of up to 16 bytes
_PROGRAMS = 4  # for each processor
_MOST_PARTS, _MOST_LAYOUTS = 384, 8  # of a launch, whose arguments must fit 4 KiB

_Group = tuple[SlotBytes, list[tuple[int, int]]]  # a layout, and the place and offset of each part that has it


def bind(like: CopyCall) -> Launch[CopyCall]:
    groups = defaultdict(list)
    for place, offset, layout in parts_of(like.stored, like.codings):
        groups[layout].append((place, offset))
    launches = [_bind_launch(like, each) for each in _in_launches([*groups.items()])]

    def launch(call: CopyCall) -> None:
        if call.source.numel():
            with on_device_of(call.source):
                for each in launches:
                    each(call)

    return launch


def _in_launches(groups: list[_Group]) -> Iterator[list[_Group]]:
    launch: list[_Group] = []
    for layout, parts in groups:
        while parts:
            room = _MOST_PARTS - sum(len(taken) for _, taken in launch)
            if not room or len(launch) == _MOST_LAYOUTS:
                yield launch
                launch, room = [], _MOST_PARTS
            launch.append((layout, parts[:room]))
            parts = parts[room:]
    yield launch


def _bind_launch(like: CopyCall, groups: list[_Group]) -> Launch[CopyCall]:
    parts: list[tuple[int, int]] = []
    layouts, columns, device = [], 0, like.source.device
    for layout, own in groups:
        layouts.append((columns, len(parts), *layout))
        columns += len(own) * -(-layout.heads * layout.width // _COLUMN_BYTES.value)
        parts += own
    programs, index = min(columns, _PROGRAMS * tuning.gpu_of(device).processors), like.source.get_device()
    fixed = faults.word_for(device), columns, tuple(layouts)
    capacity = common_slots(like.stored)
    with on_device_of(like.source):  # for addresses, strides and counts of any size
        pairs = like.source, ANY_OFFSET, like.target, ANY_OFFSET, ANY_OFFSET, capacity
        copy = _copy.variant((empty((0,), (1,), torch.int32, index), pairs, *fixed, (ANY_OFFSET,) * len(parts)), {})

    def launch(call: CopyCall) -> None:
        stored, _, source, target = call
        count = source.shape[0]
        scratch = empty((programs * count * _COLUMN_BYTES.value // 4,), (1,), torch.int32, index)
        addresses = tuple([stored[place].data_ptr() + offset for place, offset in parts])
        pairs = source, source.stride(0), target, target.stride(0), count, capacity
        copy((programs, 1, 1), (scratch, pairs, *fixed, addresses))

    return launch


@kernel("scratch")
def _copy(
    scratch: tl.tensor,
    pairs: tl.tuple,  # source and target, each with its stride; their count; and the slots that every cache has
    fault_word: tl.tensor,
    columns: tl.tensor,
    layouts: tl.tuple,  # each one's first column, its first part, and then a `SlotBytes`
    addresses: tl.tuple,  # of the parts
) -> None:
    if tl.program_id(0) == 0:
        _report_bad_pairs(pairs, fault_word)
    own = scratch + tl.program_id(0).to(tl.int64) * pairs[4] * (_COLUMN_BYTES // 4)
    for column in range(tl.program_id(0), columns, tl.num_programs(0)):
        page_size, page_step = _field(layouts, column, 2), _field(layouts, column, 3)
        slot_step, heads = _field(layouts, column, 4), _field(layouts, column, 5)
        head_step, width = _field(layouts, column, 6), _field(layouts, column, 7)
        number, of_part = column - _field(layouts, column, 0), tl.cdiv(heads * width, _COLUMN_BYTES)
        part, address = (_field(layouts, column, 1) + number // of_part).to(tl.int32), tl.cast(addresses[0], tl.int64)
        for index in tl.static_range(1, len(addresses)):
            address = tl.where(part == index, tl.cast(addresses[index], tl.int64), address)
        place = address, page_size, page_step, slot_step, heads, head_step, width, number % of_part * _COLUMN_BYTES
        ends = address | page_step | slot_step | head_step | width
        if ends % 16 == 0:
            _copy_column(own, pairs, place, tl.int32, 4)
        elif ends % 4 == 0:
            _copy_column(own, pairs, place, tl.int32, 1)
        else:
            _copy_column(own, pairs, place, tl.int8, 1)
        tl.debug_barrier()  # the next column takes the same scratch memory


@triton.jit
def _field(layouts: tl.tuple, column: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Of the column's layout."""
    value = tl.cast(layouts[0][FIELD], tl.int64)
    for index in tl.static_range(1, len(layouts)):
        value = tl.where(column >= layouts[index][0], tl.cast(layouts[index][FIELD], tl.int64), value)
    return value


@triton.jit
def _copy_column(scratch: tl.tensor, pairs: tl.tuple, place: tl.tuple, WORD: tl.constexpr, WORDS: tl.constexpr) -> None:
    """Through scratch memory, in tiles `[pairs * accesses, WORDS]`.

    With an axis each, Triton 3.6 would deal a warp's threads to different pairs, and no access would coalesce.
    """
    address, page_size, page_step, slot_step, heads, head_step, width, first_byte = place
    ACCESS: tl.constexpr = WORDS * WORD.primitive_bitwidth // 8  # in bytes
    ACCESSES: tl.constexpr = _COLUMN_BYTES // ACCESS
    PAIRS: tl.constexpr = _ACCESSES_AT_ONCE // ACCESSES
    access, word = tl.arange(0, _ACCESSES_AT_ONCE)[:, None], tl.arange(0, WORDS)[None, :]
    access, row = access % ACCESSES, (access // ACCESSES).to(tl.int64)
    byte = first_byte + access * ACCESS
    rows = address + byte // width * head_step + byte % width, page_size, page_step, slot_step
    exists, waiting = byte < heads * width, scratch.to(tl.pointer_type(WORD)) + access * WORDS + word
    for first in range(0, pairs[4], PAIRS):
        source, _target, live = _slots(pairs, first + row)
        data = tl.load(_at(rows, source, WORD, ACCESS) + word, mask=live & exists)
        tl.store(waiting + (first + row) * (ACCESSES * WORDS), data, mask=live & exists)
    tl.debug_barrier()
    for first in range(0, pairs[4], PAIRS):
        _source, target, live = _slots(pairs, first + row)
        data = tl.load(waiting + (first + row) * (ACCESSES * WORDS), mask=live & exists)
        tl.store(_at(rows, target, WORD, ACCESS) + word, data, mask=live & exists)


@triton.jit
def _slots(pairs: tl.tuple, pair: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each pair's source and target, and whether it is copied."""
    sources, source_stride, targets, target_stride, count, capacity = pairs
    source = tl.load(sources + pair * source_stride, mask=pair < count, other=-1).to(tl.int64)
    target = tl.load(targets + pair * target_stride, mask=pair < count, other=-1).to(tl.int64)
    return source, target, (source >= 0) & (source < capacity) & (target >= 0) & (target < capacity)


@triton.jit
def _report_bad_pairs(pairs: tl.tuple, fault_word: tl.tensor) -> None:
    for first in range(0, pairs[4], _ACCESSES_AT_ONCE):
        pair = first + tl.arange(0, _ACCESSES_AT_ONCE).to(tl.int64)
        source, target, live = _slots(pairs, pair)
        fault = tl.where((source < 0) | (source >= pairs[5]), FAULT.SOURCE, FAULT.TARGET)
        report(fault_word, fault, pair, (source != -1) & (target != -1) & ~live)


@triton.jit
def _at(rows: tl.tuple, slot: tl.tensor, WORD: tl.constexpr, ACCESS: tl.constexpr) -> tl.tensor:
    of_slot_0, page_size, page_step, slot_step = rows
    address = of_slot_0 + (slot // page_size * page_step + slot % page_size * slot_step)
    return tl.multiple_of(address.to(tl.pointer_type(WORD)), [ACCESS, ACCESS])
