"""Scores of few rows over a wide latent, for which each warp takes a *slice* of the columns. `S` is a `Constants`.

A warp then reads only its share of a block from shared memory, and its share of the queries fits its registers. The
compiler gives each warp one index of a product's leading axis, so operands are `[warps, ..., columns of a slice]`.
"""

import triton
import triton.language as tl


@triton.jit
def of_queries(query: tl.tensor, PIECE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """A warp's slice of each piece, side by side. Only a product's sums stay in registers for the whole loop."""
    WIDTH: tl.constexpr = query.shape[1]
    own = tl.permute(tl.reshape(query, [S.rows, WIDTH // PIECE, S.slices, PIECE // S.slices]), 2, 0, 1, 3)
    own = tl.reshape(own, [S.slices, S.rows, WIDTH // S.slices])
    return own if S.parks else _as_sums(own)


@triton.jit
def of_columns(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of a piece of keys, values or sums."""
    return tl.permute(tl.reshape(x, [x.shape[0], S.slices, x.shape[1] // S.slices]), 1, 0, 2)


@triton.jit
def joined(sums: tl.tensor) -> tl.tensor:
    """Undoes `of_columns`."""
    return tl.reshape(tl.permute(sums, 1, 0, 2), [sums.shape[1], sums.shape[0] * sums.shape[2]])


@triton.jit
def total(products: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[rows, keys]`, from `[warps, keys, rows]`.

    The products change their layout once, so that a warp has whole rows and a thread all slices of its scores. Each
    thread's four numbers of an instruction, of two rows and two keys, travel together.
    """
    WARPS: tl.constexpr = S.slices
    PAIRS: tl.constexpr = S.rows // WARPS // 2  # of rows, in a warp
    TILES: tl.constexpr = S.slices * PAIRS * S.keys // 64  # of 16 by 8, in a warp
    x = tl.permute(tl.reshape(products, [S.slices, S.keys // 16, 16, WARPS, PAIRS, 2]), 3, 0, 1, 4, 2, 5)
    x = tl.permute(tl.reshape(x, [WARPS, TILES, 4, 16, 2]), 0, 1, 3, 2, 4)
    x = _as_sums(tl.reshape(x, [WARPS, TILES * 16, 8]))
    x = tl.permute(tl.reshape(x, [WARPS, TILES, 16, 4, 2]), 0, 1, 3, 2, 4)
    x = tl.permute(tl.reshape(x, [WARPS, S.slices, S.keys // 16, PAIRS, 16, 2]), 1, 0, 3, 5, 2, 4)
    return tl.sum(tl.reshape(x, [S.slices, S.rows, S.keys]), 0)


@triton.jit
def _as_sums(x: tl.tensor) -> tl.tensor:
    """`x` plus a product of zeros, which is the only way to ask for a layout: that of a product's sums."""
    left, right = tl.zeros([x.shape[0], x.shape[1], 16], tl.float16), tl.zeros([x.shape[0], 16, x.shape[2]], tl.float16)
    return tl.dot(left, right, x.to(tl.float32)).to(x.dtype)
