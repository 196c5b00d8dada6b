"""Quantised blocks that are decoded where the tensor cores take them: in registers, a warp's own share, and once.

Only 16-bit elements move cheaply from shared memory into a product's layout. So a block is loaded as halves of words,
each with two or four codes, and *plane* `p` is the operand that code `p` of every half makes: with two planes, the even
columns or the odd ones. Each plane has a product of its own, with the same columns of the queries or of the sums.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import codings, formats


@triton.jit
def split(x: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    """The columns of `x` that meet each plane."""
    if PLANES == 1:
        parts: tl.tuple = (x,)
    else:
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        if PLANES == 2:
            parts = (even, odd)
        else:
            evens, odds = split(even, 2), split(odd, 2)
            parts = (evens[0], odds[0], evens[1], odds[1])
    return parts


@triton.jit
def joined(parts: tl.tuple) -> tl.tensor:
    """Undoes `split`."""
    if len(parts) == 1:
        whole = parts[0]
    elif len(parts) == 2:
        whole = tl.interleave(parts[0], parts[1])
    else:
        whole = tl.interleave(tl.interleave(parts[0], parts[2]), tl.interleave(parts[1], parts[3]))
    return whole


@triton.jit
def load(
    head: tl.tuple,
    place: tl.tuple,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
    KEYS_LAST: tl.constexpr,
    IS_KEY: tl.constexpr,
) -> tl.tuple:
    """What `codings.load` gives, as its planes: each `[keys, WIDTH / planes]`, or the transpose of that.

    If the planes were transposed after loading, the compiler would not swizzle the block in shared memory.
    """
    row, readable = codings.rows_at(head, place, C, S).to(tl.pointer_type(tl.uint16)), place[2]
    column = FIRST // C.planes + tl.arange(0, WIDTH // C.planes)
    if KEYS_LAST:
        row, readable, column = row[None, :], readable[None, :], column[:, None]
    else:
        row, readable, column = row[:, None], readable[:, None], column[None, :]
    if FIRST + WIDTH > DIM:
        readable = readable & (column < DIM // C.planes)
    if C.block:  # first, since ptxas may put off a trip's last copy if its address is costly
        words, high, low = _scales(head, place, FIRST, WIDTH, DIM, S, KEYS_LAST)
        factors = formats.fp4_factors(words, high, low, DTYPE, S.native_fp8, IS_KEY)
    halves = tl.load(row + column, mask=readable, other=0)
    parts: tl.tuple = ()
    for plane in tl.static_range(C.planes):
        if C.block:
            parts += (formats.fp4_plane(halves, factors, plane, DTYPE),)
        else:
            parts += (formats.byte_plane(halves, plane, C.fp8, DTYPE, S.native_fp8),)
    return parts


@triton.jit
def _scales(
    head: tl.tuple,
    place: tl.tuple,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    S: tl.constexpr,
    KEYS_LAST: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For each half of e2m1 codes: the word that holds its scale, and the two bits of that byte's number.

    A word serves sixteen halves. Loads of bytes would change the layout.
    """
    row = codings.scales_at(head, place).to(tl.pointer_type(tl.uint32))
    word, readable, bit = tl.arange(FIRST // 64, (FIRST + WIDTH) // 64), place[2], head[4]
    if KEYS_LAST:
        words = tl.load(row[None, :] + word[:, None], mask=readable[None, :] & (word[:, None] < DIM // 64), other=0)
        words, high, low = words[:, None, None, None], bit[None, :, None, None, None], bit[None, None, :, None, None]
    else:
        words = tl.load(row[:, None] + word[None, :], mask=readable[:, None] & (word[None, :] < DIM // 64), other=0)
        words, high, low = words[:, :, None, None, None], bit[None, None, :, None, None], bit[None, None, None, :, None]
    AXES: tl.constexpr = [WIDTH // 64, 2, 2, 4, S.keys] if KEYS_LAST else [S.keys, WIDTH // 64, 2, 2, 4]
    SHAPE: tl.constexpr = [WIDTH // 4, S.keys] if KEYS_LAST else [S.keys, WIDTH // 4]
    return _spread(words, AXES, SHAPE), _spread(high, AXES, SHAPE), _spread(low, AXES, SHAPE)


@triton.jit
def _spread(x: tl.tensor, AXES: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x, AXES), SHAPE)


@triton.jit
def prepared(head: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """For e2m1, with the numbers 0 and 1. They come from a load that reads nothing: grids have one axis.

    The compiler decodes a block in its product's layout only if all that goes into it is loaded or constant.
    """
    if C.planes == 4:
        bit = tl.arange(0, 2).to(tl.uint16)
        head += (tl.load(head[0].to(tl.pointer_type(tl.uint16)) + bit, mask=bit < tl.program_id(2), other=bit),)
    return head
