"""The keys that each token sees, as rows of slots."""

from torch import Tensor

from pagefold._contract.index_calls import NO_MATRIX, WindowSlots
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.batch import Batch, review
from pagefold._core.mask import Mask
from pagefold._core.plan import step_of
from pagefold._torch import tracing
from pagefold.indices._arguments import Arguments, checked_page_size

_PLAIN = {Tensor, type(None)}


@tracing.outside_graphs
def window_slots(batch: Batch, mask: Mask, page_size: int | None, *, tokens: int, width: int) -> tuple[Tensor, Tensor]:
    """`(slots [tokens, width], lens [tokens])`, int32: each token's visible slots in key order, then -1.

    They come from the planner's bounds, so every option of `batch` and `mask` means what it does in `attention`.

    Args:
        batch: The requests.
        mask: The visibility rule.
        page_size: Slots in a page. None for a batch without a table, whose slots are the rows of a ragged cache.
        tokens: Rows of the result. Those past `query_offsets[-1]` are empty.
        width: Columns of the result: at least as many as any token sees keys.
    """
    review(batch)
    validate.instance("mask", mask, Mask)
    page_size = checked_page_size(page_size, batch.page_table)
    tokens = validate.integer("tokens", tokens, 0, MAX_LENGTH)
    width = validate.integer("width", width, 0, MAX_LENGTH)
    step = step_of(batch, mask)
    if not _PLAIN.issuperset(map(type, step[:-2])):
        tracing.refuse_tracers("window_slots", vars(batch))

    arguments = Arguments("window_slots", "the batch", batch.seq_lens)
    table = NO_MATRIX if batch.page_table is None else arguments.matrix("page_table", batch.page_table)
    out = arguments.new_matrix("slots", tokens, width), arguments.new_vector("lens", tokens)
    slots, lens = arguments.run(WindowSlots(table, *out, page_size, step)).results.values()
    return slots, lens
