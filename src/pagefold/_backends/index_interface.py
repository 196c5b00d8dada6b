"""What the index builders hand to a back end, and what it provides. Shapes and dtypes are already checked."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pagefold._backends.interface import Step


class PageList(NamedTuple):
    """Request `r` has the pages `indices[indptr[r]:indptr[r + 1]]`, which hold `kv_lens[r]` keys. All are int32."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor
    kv_lens: Tensor


class Segments(NamedTuple):
    """Segment `b < batch` is `lens[b]` positions of `table[rows[b]]` from `starts[b]`; none if the length is below 1.

    With `offsets`, its slots go to `out[offsets[b]:]`. Without, the pages of its slots go to `out[b]`.
    """

    batch: int
    table: Tensor  # [rows, width]
    rows: Tensor
    starts: Tensor | None
    lens: Tensor
    offsets: Tensor | None
    out: Tensor
    expand: int = 1  # with offsets: the table holds pages of this size
    mapping: Tensor | None = None  # with offsets: slot s becomes mapping[s], or -1 if it is negative
    sample: int = 1  # without offsets: the page size of `out`, a power of 2
    max_count: int = 2**31  # a segment's later values are left out


class SegmentNames(NamedTuple):
    """What the caller calls the tensors of `Segments`, for errors."""

    table: str
    rows: str
    starts: str
    lens: str
    offsets: str
    mapping: str
    out: str


class IndexBuilder(Protocol):
    """The functions of a back end's `indices` module. Tensors have any strides, and outputs overlap nothing."""

    def list_pages(self, step: Step, page_size: int, windowed_requests: int, shared_prefix: int, out: PageList) -> None:
        """The window is `step.rule.back`. Requests of `out` beyond the step's become padding."""

    def list_window_slots(self, step: Step, page_size: int | None, slots: Tensor, lens: Tensor) -> None:
        """Writes all of `slots [tokens, width]` and `lens [tokens]`, which are int32 and contiguous."""

    def copy_segments(self, segments: Segments, names: SegmentNames) -> None:
        """Writes only the segments' own elements."""
