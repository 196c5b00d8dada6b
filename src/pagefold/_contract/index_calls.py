"""The calls that the index builders hand to a back end. Shapes and dtypes are checked, and outputs overlap nothing.

A builder takes a few microseconds, so each tensor is asked for its layout once and then travels as a tuple of ints.
The structs of csrc/indices/builders.h have the same fields in the same order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.schedule import Step

MAX_INDEX = 2**31 - 1
BAD_REQUEST = -2  # from `NewEntries` on a GPU, for every row of a request that has a bad value

# Address, bytes of an element (1 for bool), stride, size, and the tensor's place among the call's `Operand`s.
Vector = tuple[int, int, int, int, int]
# The first row as a `Vector`, then the row stride and the number of rows.
Matrix = tuple[int, int, int, int, int, int, int]

NO_VECTOR: Vector = (0, 0, 0, 0, 0)
NO_MATRIX: Matrix = (0, 0, 0, 0, 0, 0, 0)

# What the caller calls a tensor, the tensor, and the addresses at which it begins and ends.
Operand = tuple[str, Tensor, int, int]
# Where a call runs, and the names of its operands.
Site = tuple[torch.device, tuple[str, ...]]


class Pages(NamedTuple):
    """Writes `indptr`, `indices`, `last_page_len` and `kv_lens`, whose requests beyond `seq_lens` become padding."""

    query_offsets: Vector
    seq_lens: Vector
    table: Matrix
    indptr: Vector
    indices: Vector
    last_page_len: Vector
    kv_lens: Vector
    page_size: int
    back: int  # as in `Rule`
    windowed_requests: int
    shared_prefix: int


class WindowSlots(NamedTuple):
    """Writes all of `slots` and `lens`, which are int32 and contiguous, from the planner's rows for `step`."""

    table: Matrix  # that of the step; none if ragged
    slots: Matrix
    lens: Vector
    page_size: int  # 0 if ragged
    step: Step


class NewPositions(NamedTuple):
    """Writes all of `out`. A token without a key of its own, such as padding, gets 0."""

    query_offsets: Vector
    seq_lens: Vector
    tree: Vector
    tree_offsets: Vector  # as in `Step`
    out: Vector


class NewSlots(NamedTuple):
    """Writes all of `out`. A token without a key of its own in this shard gets -1, as on a GPU does a bad one."""

    query_offsets: Vector
    seq_lens: Vector
    table: Matrix  # none if ragged
    out: Vector
    page_size: int  # 0 if ragged
    rank: int
    world: int


class Ancestors(NamedTuple):
    """Writes all of `out`: a tree word for each of `parents`."""

    query_offsets: Vector
    parents: Vector
    out: Vector


class Slices(NamedTuple):
    """Slice `b < batch` is `lens[b]` positions of `table[rows[b]]` from `starts[b]`; none if the length is below 1.

    With `offsets`, its slots go to `out[0, offsets[b]:]`. Without, the pages of its slots go to `out[b]`.
    Messages to users call it a segment.
    """

    table: Matrix
    rows: Vector
    starts: Vector
    lens: Vector
    offsets: Vector
    mapping: Vector  # with offsets: slot s becomes mapping[s], or -1 if it is negative
    out: Matrix
    batch: int
    expand: int = 1  # with offsets: the table holds pages of this size
    sample: int = 1  # without offsets: the page size of `out`, a power of 2
    max_count: int = MAX_INDEX  # a slice's later values are left out


class TokenFacts(NamedTuple):
    """Writes whichever outputs are given, for the tokens `[first_token, end_token)`, each at the token's own index."""

    query_offsets: Vector
    seq_lens: Vector
    end_token: int
    first_token: int = 0
    requests: Vector = NO_VECTOR  # each token's; without them `query_offsets` are searched
    own_slots: Vector = NO_VECTOR  # a token is padding if its slot is negative or missing
    out_requests: Vector = NO_VECTOR  # 0 past the last request
    out_valid: Vector = NO_VECTOR

    first_prefill: int = 0
    first_prefill_token: int = 0

    # How far a prefill's token sees to each side in the last of its request's spans that holds it. Ends are inclusive.
    span_offsets: Vector = NO_VECTOR
    span_starts: Vector = NO_VECTOR
    span_ends: Vector = NO_VECTOR
    span_tree: Vector = NO_VECTOR  # a GPU's back end puts its scratch memory here
    out_left: Vector = NO_VECTOR
    out_right: Vector = NO_VECTOR
    span_reach: int = 0  # to the right; one less to the left

    # The slot of the compressed entry that a token completes, or -1. Ranks take `interleave` positions in turn.
    entry_table: Matrix = NO_MATRIX
    out_entry_slots: Vector = NO_VECTOR
    page_size: int = 1
    ratio: int = 1
    ranks: int = 1
    interleave: int = 1

    # For each prefill, not each token: the keys that its new tokens' windows cover.
    first_key: Vector = NO_VECTOR
    out_covered: Vector = NO_VECTOR
    window: int = 1

    # What the host went by, which is checked: a copy of the offsets, and upper bounds of the prefills' `seq_lens`.
    host_offsets: Vector = NO_VECTOR
    host_lens: Vector = NO_VECTOR


class SlotRows(NamedTuple):
    """Row `i < rows` of `out` serves token `first_token + i`: its window's slots, then its picks' slots, then -1.

    A pick is the number of a compressed entry. A slot is `page * pitch + offset`. `out` is int32 with a stride of 1.
    """

    out: Matrix
    lens: Vector
    rows: int
    requests: Vector
    query_offsets: Vector = NO_VECTOR
    seq_lens: Vector = NO_VECTOR

    pick_table: Matrix = NO_MATRIX  # with it, a length counts all `window_columns` and the picks; else the keys
    pick_page_size: int = 1
    pick_pitch: int = 1

    # The first `given` rows come from lists that exist already, and take all their picks.
    given: int = 0
    given_picks: Matrix = NO_MATRIX
    given_valid: Vector = NO_VECTOR  # without it the picks are slots, and are only copied
    given_lens: Vector = NO_VECTOR  # of copied picks; by default all
    given_window: Matrix = NO_MATRIX
    given_blocks: bool = False  # they are draft blocks: what a causal window would not hold moves to column `window`

    # The other rows come from their tokens' positions.
    window_table: Matrix = NO_MATRIX
    window_page_size: int = 1
    window_pitch: int = 1
    window: int = 1
    window_columns: int = 0
    most_keys: int = 0  # at most `window_columns`
    first_token: int = 0
    valid: Vector = NO_VECTOR  # by default, tokens past the last request are the padding
    first_key: Vector = NO_VECTOR
    left: Vector = NO_VECTOR
    right: Vector = NO_VECTOR
    blocks: bool = False  # every token sees `window` cached keys and all new ones
    picks: Matrix = NO_MATRIX  # row 0 serves row `given`
    ratio: int = 0  # position p takes its first min((p + 1) // ratio, topk) picks; none if the ratio is 0
    topk: int = 0


class WorkspaceRows(NamedTuple):
    """Writes all of `out` and `lens`: a token's picks, then its window, then -1, as rows of a gathered workspace.

    Request `r` has `request_rows` rows there. Its last `covered[r]` keys begin at row `window_row` among them. Tokens
    count from `query_offsets[0]`. The other fields are those of `SlotRows`.
    """

    out: Matrix
    lens: Vector
    query_offsets: Vector
    seq_lens: Vector
    covered: Vector
    left: Vector
    right: Vector
    picks: Matrix
    window: int
    most_keys: int
    ratio: int
    topk: int
    request_rows: int
    window_row: int


class SeenEntries(NamedTuple):
    """Writes each token's request, and how many compressed entries it sees. Padding has request 0, and sees none.

    On a GPU, the tokens of a request with a bad value see none, have any request, and get NaN in `out_scores`.
    """

    query_offsets: Vector
    seq_lens: Vector
    table: Matrix
    scale: Vector  # float32, of an FP8 cache's keys. It is only checked
    out_requests: Vector
    out_counts: Vector
    out_blocks: Vector  # how many blocks of `block_size` tokens it sees any token of
    out_scores: Matrix  # float32
    page_size: int
    pages: int  # of the cache, but no more than have slots that fit int32
    ratio: int
    most: int  # more seen entries are a bad value
    block_size: int


class NewEntries(NamedTuple):
    """Writes the request, first position and slot of each entry that a step completes, or -1, 0 and -1.

    Request `r` has the rows from `query_offsets[r] // ratio + r` on, which takes no running sum of counts.
    """

    query_offsets: Vector
    seq_lens: Vector
    first_key: Vector  # an entry that needs an earlier token is left out
    state_table: Matrix
    entry_table: Matrix
    out_requests: Vector
    out_positions: Vector
    out_slots: Vector
    tokens: int
    state_page_size: int
    state_pages: int
    page_size: int
    ratio: int
    lead: int  # an entry also needs this many tokens before its own


class BestEntries(NamedTuple):
    """Fills the rows from `first_token` on with the best candidates, in their order, then -1.

    Of equal scores the earlier wins, and NaN beats every number. A token with no more candidates than `out` has columns
    keeps all, and its scores are not read. `requests` and `counts` are from `SeenEntries`. A GPU reports a number
    below -1 in `within`, which on the host is checked before. `scores` and `out` have `groups` rows for each token.
    """

    scores: Matrix  # float32, a column for each candidate, contiguous and padded to 32s. Row 0 serves `first_token`
    spare: Matrix  # int32 like `scores`, for a GPU to work in
    requests: Vector
    counts: Vector
    within: Matrix  # with it, the candidates are the seen entries of these blocks
    table: Matrix
    out: Matrix
    out_slots: Matrix
    out_lens: Vector
    first_token: int
    rows: int
    page_size: int
    block_size: int = 1
    whole_blocks: bool = False  # the candidates are blocks, each as good as its best entry
    groups: int = 1
    first: int = 0  # so many of the first and last candidates win, whatever their scores hold
    last: int = 0


# What each back end calls the function that serves a call.
BUILDERS: dict[type, str] = {
    Pages: "list_pages",
    WindowSlots: "list_window_slots",
    NewPositions: "list_positions",
    NewSlots: "list_slots",
    Ancestors: "list_ancestors",
    Slices: "copy_slices",
    TokenFacts: "describe_tokens",
    SlotRows: "list_slot_rows",
    WorkspaceRows: "list_workspace_rows",
    SeenEntries: "count_seen_entries",
    NewEntries: "list_new_entries",
    BestEntries: "pick_best_entries",
}
Call = (
    Pages
    | WindowSlots
    | NewPositions
    | NewSlots
    | Ancestors
    | Slices
    | TokenFacts
    | SlotRows
    | WorkspaceRows
    | SeenEntries
    | NewEntries
    | BestEntries
)
# What `bind(call, site)` of a back end's `indices` returns. It runs the call on whatever its addresses then hold, and
# keeps no tensor but a `Step`'s. The CPU's raises ValueError for a bad value, and others report it as a fault.
Launch = Callable[[], None]


def site_of(device: torch.device, operands: Sequence[Operand]) -> Site:
    return device, tuple([operand[0] for operand in operands])


def relocated(call: Call, addresses: Mapping[int, int]) -> Call:
    """The call with other addresses for some operands, by their places."""
    fields: list[Any] = [*call]
    for index, field in enumerate(fields):
        if type(field) is tuple and field[1] and field[4] in addresses:
            fields[index] = (addresses[field[4]], *field[1:])
    return type(call)(*fields)
