"""How kernels read a plan's rows: which keys a token sees, and where those stand. See `Row`."""

import triton
import triton.language as tl

from pagefold._backends.triton import formats
from pagefold._backends.triton.records import MAX_LENGTH, ROW


@triton.jit
def load_bounds(row: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        tl.load(row + ROW.LO, mask=live, other=0),
        tl.load(row + ROW.HI, mask=live, other=0),
        tl.load(row + ROW.SINK_LO, mask=live, other=0),
        tl.load(row + ROW.SINK_HI, mask=live, other=0),
        tl.load(row + ROW.TREE_START, mask=live, other=0),
        tl.load((row + ROW.TREE_LOW).to(tl.pointer_type(tl.int64)), mask=live, other=0),
    )


@triton.jit
def sees(key: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """Of keys and bounds that broadcast."""
    lo, hi, sink_lo, sink_hi, tree_start, tree = bounds
    bit = key - tree_start
    is_ancestor = (tl.where(bit < 32, tree.to(tl.int32), (tree >> 32).to(tl.int32)) >> (bit & 31)) & 1 != 0
    return ((sink_lo <= key) & (key < sink_hi)) | ((lo <= key) & (key < hi) & ((bit < 0) | is_ancestor))


@triton.jit
def meets(first: tl.tensor, end: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """Whether a range of keys overlaps either range of the `bounds`."""
    return ((first < bounds[1]) & (end > bounds[0])) | ((first < bounds[3]) & (end > bounds[2]))


@triton.jit
def hull(lo: tl.tensor, hi: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of ranges that may be empty."""
    end = tl.max(tl.where(lo < hi, hi, 0))
    return tl.minimum(tl.min(tl.where(lo < hi, lo, MAX_LENGTH)), end), end


@triton.jit
def drafts_of(rows: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """What `position_of` needs of a token's request."""
    row = rows + token * ROW.WIDTH
    return rows, token - tl.load(row + ROW.INDEX), tl.load(row + ROW.TREE_START), tokens


@triton.jit
def places_of(rows: tl.tensor, tile_rows: tl.tuple, first_token: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The positions of a tile's rows, and its `drafts_of`."""
    position = tl.load(rows + tile_rows[0] * ROW.WIDTH + ROW.POSITION, mask=tile_rows[2], other=0)
    return position, drafts_of(rows, first_token, tokens)


@triton.jit
def position_of(key: tl.tensor, drafts: tl.tuple) -> tl.tensor:
    """A key's position is its index, except that a draft token stands at its depth."""
    rows, first_token, tree_start, tokens = drafts
    token = first_token + key - tree_start
    is_draft = (key >= tree_start) & (token < tokens)
    return formats.load_index(rows + token * ROW.WIDTH + ROW.POSITION, is_draft, key)


@triton.jit
def source_of(row: tl.tensor, table: tl.tensor, table_width: tl.tensor) -> tl.tensor:
    """Where the row of the table begins that holds a token's pages, or its ragged keys."""
    if table is None:
        source = tl.load(row + ROW.KEY_OFFSET).to(tl.int64)
    else:
        source = table + tl.load(row + ROW.REQUEST).to(tl.int64) * table_width
    return source
