"""Bad index values on a GPU, where reading them back would take a sync.

A kernel that meets one stores a code in a word of host memory that devices can write. Every later call on a GPU reads
that word first, and the first to find it set raises. The word's low half is the code, and its high half an index.
"""

import ctypes
import threading
from contextvars import ContextVar
from enum import IntEnum

import torch
from torch import Tensor

BAD_TREE = (
    "tree is bad for request {index}: pass a word for each of its at most 64 drafts, which count in seq_lens, with "
    "the token's own bit set and none past the last; or 0 throughout an ordinary request. Any tree_offsets must rise "
    "within tree, and cover a tree's new tokens"
)

Wording = tuple[tuple[int, int], ...]  # codes, and those whose messages are raised in their place

_messages = [""]
_words: dict[tuple[str, Wording], Tensor] = {}  # by type of device too: the interpreter's need no CUDA
_views: list[tuple[ctypes.c_int64, Wording]] = []  # of the same
_spare: dict[str, list[Tensor]] = {}  # so that a capture, which cannot pin memory, may be the first of its wording
_wording: ContextVar[Wording] = ContextVar("wording", default=())
_lock = threading.Lock()


def code_of(message: str) -> int:
    """What a kernel stores to have `message` raised. That names the argument and the remedy, and may hold `{index}`."""
    with _lock:
        if message not in _messages:
            _messages.append(message)
        return _messages.index(message)


def _scale(name: str) -> int:
    return code_of(f"{name}[{{index}}] is not finite and positive: pass such a scale")


def _pair(name: str) -> int:
    return code_of(f"{name}[{{index}}] is outside a cache: name a slot that all have, or pass -1 to skip the pair")


class Fault(IntEnum):
    """The codes that kernels are compiled with. The index is a request's, but for scales, blocks and tokens."""

    QUERY_OFFSETS = code_of("query_offsets is bad: start at 0, never fall, and end within the rows of q, or tokens")
    SEQ_LENS = code_of(
        "seq_lens[{index}] is negative, or more than page_table's columns hold: widen the table, or correct the length"
    )
    FIRST_KEY = code_of("first_key[{index}] is negative: pass at least 0, which hides no key")
    SPANS = code_of("spans[{index}] holds a bad span: pass 0 <= start <= end, or start == end for padding")
    TREE = code_of(BAD_TREE)
    PAGE_TABLE = code_of("page_table[{index}] names a page outside the cache: name one inside wherever a key is seen")
    RAGGED = code_of(
        "seq_lens[{index}] takes the keys past the ragged cache's end: correct the lengths, or pass the whole cache"
    )
    Q_ROWS = code_of("q lacks rows that the plan's query_offsets give request {index}: pass a row for every token")
    K_SCALE, V_SCALE, KV_SCALE = _scale("k_scale"), _scale("v_scale"), _scale("kv_scale")
    SLOTS = code_of("slots[{index}] is outside the cache: name one of its slots, or pass -1 to write nothing")
    SINK_TOKENS = code_of("sink_tokens[{index}] is negative: pass at least 0, which keeps no key")
    BLOCK_IDS = code_of("blocks.ids[{index}] holds an id below -1: name a block, or pass -1 to skip the column")
    POSITIONS = code_of("rotary.positions[{index}] is outside cos_sin: name one of its rows, such as 0 for padding")
    SOURCE, TARGET = _pair("source"), _pair("target")
    KEY_OFFSETS = code_of("key_offsets is bad: start at 0 or later, and never fall")


def selection_codes(index: int, lenient: bool) -> tuple[int, int]:
    """For the slots and the lengths of `selections[index]`. The first is 0 where a bad slot is to be skipped."""
    name = f"selections[{index}]"
    slots = f"{name}.slots[{{index}}] names a slot outside the cache: name one inside, or pass -1 to skip the column"
    lens = f"{name}.lens[{{index}}] is negative, or more than slots has columns: pass a length from 0 to that"
    return 0 if lenient else code_of(slots), code_of(lens)


class worded:
    """Kernels that are bound or launched within report to a word of their own, which has an adapter's messages.

    Nothing that is bound within may be remembered for other callers.
    """

    def __init__(self, wording: Wording) -> None:
        self._wording = wording

    def __enter__(self) -> None:
        self._outer = _wording.set(self._wording)

    def __exit__(self, *_: object) -> None:
        _wording.reset(self._outer)


def word_for(device: torch.device) -> Tensor:
    """int64 `[1]`, on the host, at an address that stays and that kernels on `device` can write."""
    return word_on(device.type)


def word_on(device_type: str) -> Tensor:
    if (word := _words.get(key := (device_type, _wording.get()))) is not None:
        return word
    with _lock:
        if key not in _words:
            if not _spare.get(device_type):
                with torch.inference_mode(False):
                    words = torch.zeros(32, dtype=torch.int64, device="cpu", pin_memory=device_type == "cuda")
                    _spare[device_type] = list(words.split(1))
            word = _spare[device_type].pop()
            _views.append((ctypes.c_int64.from_address(word.data_ptr()), key[1]))
            _words[key] = word
        return _words[key]


def raise_pending() -> None:
    for view, wording in _views:
        if view.value:
            _raise(view, wording)


def _raise(view: ctypes.c_int64, wording: Wording) -> None:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()  # or the step's other layers would report the same fault again
    index, code = divmod(view.value, 2**32)
    view.value, code = 0, dict(wording).get(code, code)
    if code:  # unless another thread has just raised it
        raise ValueError(
            f"{_messages[code].format(index=index)}. A kernel of an earlier call met this, and its results for that "
            "value are NaN or missing. With PAGEFOLD_CHECK=1 the faulty call itself raises"
        )
