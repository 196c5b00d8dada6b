"""Plans for an adapter that must plan at each call, although a model's layers have the same lengths.

Such a plan stays in memory between calls, with a note of its step. Where the next step has the same lengths, the
planner finds that out on the device, and takes the snapshot again only of pages that differ: see cuda/plan/notes.cuh.

A stream has a few places for such plans, which it hands round. A capture gets places of its own, since graphs replay on
any stream, and its first call always plans. None lies in a pool that a graph owns, whose owner may count its tensors.
"""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from pagefold._backends import scratch
from pagefold._backends.hopper import plan, structs
from pagefold._backends.turns import turns_of
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Schedule, Step
from pagefold._torch.private import cuda_stream

_PLACES = 4  # of a stream: a model has few kinds of layer
_MOST_PLAN_WORDS, _RESERVE_WORDS, _MOST_WORDS = 2 << 20, 4 << 20, 64 << 20  # the last of a device, in all
_LINE_WORDS = 64
_INPUTS = "offsets", "seq_lens", "key_offsets", "table.values"
_OFFSETS, _SEQ_LENS, _KEY_OFFSETS, _TABLE = (structs.STEP_FIELDS.index(f"{name}.address") for name in _INPUTS)
_ARRIVALS, _LAST_NOTE, _NOTE = map(structs.STEP_FIELDS.index, ("arrivals", "last_note", "note"))


class _Place:
    """Hold `lock` from a fill until the attention that reads it is launched."""

    schedule: Schedule
    fields: list[int]  # of the planner's argument
    notes: tuple[int, int]  # the addresses of the next, and of the one after
    launch: Callable[[int, bytes], None]

    def __init__(self, memory: Tensor) -> None:
        self.memory, self.lock = memory, threading.Lock()
        self.is_held = False  # by the plan that claimed it


class _Memory:
    """A device's. What captures take is never given back: nothing tells when a graph dies."""

    def __init__(self, device: int) -> None:
        self._device, self._left = device, _MOST_WORDS
        self._places: dict[int, list[_Place]] = {}  # by stream, the longest held first
        self._reserves: list[Tensor] = []  # for captures, which cannot allocate
        self._reserved = 0  # the words that the last of those has left

    def for_stream(self, stream: int, words: int) -> _Place | None:
        if self._reserved < _RESERVE_WORDS // 2 and (reserve := self._new(_RESERVE_WORDS)) is not None:
            self._reserves.append(reserve)
            self._reserved = _RESERVE_WORDS
        places = self._places.setdefault(stream, [])
        if len(places) == _PLACES:
            oldest = places.pop(0)
            with oldest.lock:
                memory, oldest.is_held = oldest.memory, False
                del oldest.memory, oldest.schedule
            if len(memory) >= words:
                places.append(_Place(memory))
                return places[-1]
            self._left += len(memory)
        if (larger := self._new(1 << (words - 1).bit_length())) is None:
            return None
        places.append(_Place(larger))
        return places[-1]

    def for_capture(self, words: int) -> _Place | None:
        if words > self._reserved:
            return None
        self._reserved -= words
        return _Place(self._reserves[-1][self._reserved : self._reserved + words])

    def _new(self, words: int) -> Tensor | None:
        if words > self._left:
            return None
        self._left -= words
        return scratch.lasting(self._device, lambda: torch.empty(words, dtype=torch.int32, device=self._device))


_memories: dict[int, _Memory] = {}
_lock = threading.Lock()


def serves(step: Step) -> bool:
    """Whether a note holds all that a plan of it depends on."""
    others = step.spans, step.first_key, step.tree, step.causal, step.sink_tokens, step.token_ranges
    return all(each is None for each in others) and not step.rule.sink_tokens and step.shard == (0, 1)


class Refills:
    """For steps that differ from this one only in addresses and values. It keeps none of their tensors."""

    def __init__(self, like: Schedule, geometry: Geometry, step: Step) -> None:
        self._geometry, self._device, self._kernel = geometry, like.rows.get_device(), like[:3]
        note_words = 2 * (1 + 3 * len(step.query_offsets))
        self._shapes = [*(each.shape for each in like.tensors()), (2, note_words)]
        self._sizes = [-(-math.prod(shape) // _LINE_WORDS) * _LINE_WORDS for shape in self._shapes]
        self._places: dict[Hashable, _Place] = {}  # by stream, and any capture

    def lend(self, step: Step, read: Callable[[Schedule], object]) -> bool:
        """Fills a plan, and has it `read` on the current stream. False, and does neither, if there is no room."""
        device = self._device
        stream = cuda_stream(device)
        capture = stream and scratch.is_capturing(device) and scratch.capture_on(torch.device("cuda", device))
        place = self._places.get((stream, capture))
        if (place is None or not place.is_held) and (place := self._claim(stream, capture, step)) is None:
            return False
        with place.lock:
            if not place.is_held:  # another thread has just handed it on
                return False
            counters, fields, (note, later) = scratch.for_launch(device, stream, 1, 0), place.fields, place.notes
            fields[_OFFSETS], fields[_SEQ_LENS] = step.query_offsets.data_ptr(), step.seq_lens.data_ptr()
            fields[_ARRIVALS], fields[_NOTE] = counters.addresses[0], note
            if step.page_table is not None:
                fields[_TABLE] = step.page_table.data_ptr()
            if step.key_offsets is not None:
                fields[_KEY_OFFSETS] = step.key_offsets.data_ptr()
            packed = structs.STEP.pack(*fields)
            fields[_LAST_NOTE] = 0  # in case the launches are interrupted
            place.launch(stream, packed)
            place.notes = later, note
            fields[_LAST_NOTE] = note
            read(place.schedule)
        return True

    def _claim(self, stream: int, capture: int, step: Step) -> _Place | None:
        if (words := sum(self._sizes)) > _MOST_PLAN_WORDS or capture < 0:
            return None
        with _lock:
            memory = _memories.get(self._device) or _memories.setdefault(self._device, _Memory(self._device))
            if (place := memory.for_capture(words) if capture else memory.for_stream(stream, words)) is None:
                return None
            parts: Any = zip(place.memory[:words].split(self._sizes), self._shapes, strict=True)
            rows, buffer, *table, notes = (part[: math.prod(shape)].view(shape) for part, shape in parts)
            place.schedule = schedule = Schedule(*self._kernel, rows, (buffer,), *table or [None])
            turns_of(schedule).before_filling(schedule)
            place.fields, place.launch = plan.bind(schedule, self._geometry, step, None)
            place.notes, place.is_held = (notes[0].data_ptr(), notes[1].data_ptr()), True
            self._places[stream, capture] = place
        return place
