"""Where the bytes of a cache's slots lie, whatever they mean."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pagefold._contract.formats import Coding


class SlotBytes(NamedTuple):
    """`heads` rows of `width` bytes for each slot. Steps are in bytes, and a ragged cache has pages of one slot."""

    page_size: int
    page_step: int
    slot_step: int
    heads: int
    head_step: int
    width: int


def parts_of(stored: Sequence[Tensor], codings: Sequence[Coding]) -> list[tuple[int, int, SlotBytes]]:
    """For a `CopyCall`: each part's tensor by its place, the bytes from that one's address to its own, and its rows."""
    parts = []
    for place, (tensor, coding) in enumerate(zip(stored, codings, strict=True)):
        pages = tensor if tensor.ndim == 4 else tensor.unsqueeze(1)
        (_, page_size, heads, width), item = pages.shape, tensor.itemsize
        steps = (stride * item * (size > 1) for size, stride in zip(pages.shape, pages.stride(), strict=True))
        page_step, slot_step, head_step, _ = steps
        if (packing := coding.packing) is not None and packing.split:
            data_step, first_scale, scale_step = packing.places(pages)
            parts.append((place, 0, SlotBytes(page_size, page_step, data_step, 1, 0, packing.data_bytes)))
            parts.append((place, first_scale, SlotBytes(page_size, page_step, scale_step, 1, 0, packing.scale_bytes)))
        elif head_step == width * item:
            parts.append((place, 0, SlotBytes(page_size, page_step, slot_step, 1, 0, heads * head_step)))
        else:
            parts.append((place, 0, SlotBytes(page_size, page_step, slot_step, heads, head_step, width * item)))
    return parts


def common_slots(stored: Sequence[Tensor]) -> int:
    """How many the smallest has."""
    return min(each.shape[:-2].numel() for each in stored)
