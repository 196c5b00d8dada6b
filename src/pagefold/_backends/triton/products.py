"""The two products of a block of keys: with the queries, and of its values with their weights. `S` is a `Constants`.

Keys, values, queries and sums are tuples of *parts*, each with a product of its own. Parts are `planes`, or *pieces* of
`S.piece` neighbouring columns. Often there is just one. With `S.turned` the products and the sums are transposed, since
tensor cores take 16 rows at a time but 8 columns. With `S.slices`, warps share out each piece's columns.
"""

import triton
import triton.language as tl

from pagefold._backends.triton import codings, formats, planes, slices


@triton.jit
def sums_in_parts(weighted: tl.tensor, S: tl.constexpr) -> tl.tuple:
    if S.v.unit != 1:
        weighted *= 1 / S.v.unit
    parts = planes.split(weighted, S.v.planes) if S.v.planes > 1 else in_pieces(weighted, S.piece)
    if S.slices_values:
        pieces, parts = parts, ()
        for piece in tl.static_range(len(pieces)):
            parts += (slices.of_columns(pieces[piece], S),)
    return _turn(parts) if S.turned else parts


@triton.jit
def whole_sums(parts: tl.tuple, S: tl.constexpr) -> tl.tensor:
    if S.turned:
        parts = _turn(parts)
    if S.slices_values:
        sliced, parts = parts, ()
        for piece in tl.static_range(len(sliced)):
            parts += (slices.joined(sliced[piece]),)
    weighted = planes.joined(parts) if S.v.planes > 1 else _from_pieces(parts)
    return weighted * S.v.unit if S.v.unit != 1 else weighted


@triton.jit
def load_keys(keys: tl.tuple, place: tl.tuple, DTYPE: tl.constexpr, S: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """The parts of their head and of their tail; see `footprint.Widths`."""
    tail: tl.tuple = ()
    if S.k.planes > 1:
        head = planes.load(keys, place, 0, S.key_head, S.key_dim, DTYPE, S.k, S, not S.turned, True)
        if S.key_tail:
            tail = planes.load(keys, place, S.key_head, S.key_tail, S.key_dim, DTYPE, S.k, S, not S.turned, True)
    else:
        head = _load_pieces(keys, place, S.key_head, S.piece if S.latent else S.key_head, S.key_dim, DTYPE, S.k, S)
        if S.key_tail:
            tail = (codings.load(keys, place, S.key_head, S.key_tail, S.key_dim, DTYPE, S.k, S),)
    return head, tail


@triton.jit
def load_values(values: tl.tuple, place: tl.tuple, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    if S.v.planes > 1:
        parts = planes.load(values, place, 0, S.value_width, S.value_dim, DTYPE, S.v, S, S.turned, False)
    else:
        parts = _load_pieces(values, place, S.value_width, S.piece, S.value_dim, DTYPE, S.v, S)
    return parts


@triton.jit
def of_keys(queries: tl.tuple, key_block: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """`[rows, keys]`.

    If a product feeds another, the compiler shares both out among warps along one axis, and with too few rows two
    groups of warps compute the same scores. A transposition hides the one from the other (`S.unchained`). For
    warpgroups (`S.shares_rows`) it takes a branch.
    """
    products = None
    for end in tl.static_range(2):
        for part in tl.static_range(len(key_block[end])):
            query, key = queries[end][part], key_block[end][part]
            if S.slices > 1:
                products = _dot(slices.of_columns(key, S), tl.permute(query, 0, 2, 1), products)
            elif S.turned or S.transposed:
                products = _dot(key, tl.trans(query), products)
            elif S.k.planes > 1:
                products = _dot(query, key, products)
            elif S.unchained:  # nor does a part wait for the last
                own = tl.trans(_dot(query, tl.trans(key), None))
                products = formats.opaque(own) if products is None else products + own
            elif S.shares_rows and products is not None:  # the compiler would make a sum into a chain
                products = tl.fma(_dot(query, tl.trans(key), None), 1.0, products)
            else:
                products = _dot(query, tl.trans(key), products)
    if S.slices > 1:
        products = slices.total(products, S)
    elif S.turned or S.transposed or S.unchained:
        products = tl.trans(products)
    return products * S.k.unit if S.k.unit != 1 else products


@triton.jit
def add_values(sums: tl.tuple, decay: tl.tensor, weights: tl.tensor, values: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Weights carry any token scale, so that they are rounded once and the codes never.

    float16 lacks the range of such weights, so there each row's largest becomes 2^15 for the product. That depends on
    the row and the block alone, as an invariant plan needs.
    """
    LIFTS: tl.constexpr = S.v.token_scale and values[0].dtype == tl.float16
    COLUMNS: tl.constexpr = 0 if S.turned else 1
    if LIFTS:
        unit = tl.maximum(tl.max(tl.abs(weights), 1), 2.0**-100) * 2.0**-15
        weights *= (1.0 / unit)[:, None]
    weights = weights.to(values[0].dtype)
    if S.slices_values:
        weights = tl.broadcast_to(weights[None, :, :], [S.slices, S.rows, S.keys])
    added: tl.tuple = ()
    for part in tl.static_range(len(sums)):
        total = sums[part]
        if part < len(values):  # the others are padding
            total *= tl.expand_dims(decay, COLUMNS)
            left, right = (values[part], tl.trans(weights)) if S.turned else (weights, values[part])
            if S.slices_values:
                right = slices.of_columns(right, S)
            if LIFTS:
                total += _dot(left, right, None) * tl.expand_dims(unit, COLUMNS)
            else:
                total = _dot(left, right, total)
        added += (total,)
    return added


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, addend, input_precision="ieee")  # the default would round float32 to 10 bits


@triton.jit
def _load_pieces(
    head: tl.tuple,
    place: tl.tuple,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Those of the first `WIDTH` columns that are not all padding."""
    pieces: tl.tuple = ()
    for first in tl.static_range(0, WIDTH if WIDTH < DIM else DIM, PIECE):
        pieces += (codings.load(head, place, first, PIECE, DIM, DTYPE, C, S),)
    return pieces


@triton.jit
def in_pieces(x: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """Along the last of two or three axes."""
    if x.shape[len(x.shape) - 1] <= PIECE:
        pieces: tl.tuple = (x,)
    else:
        if len(x.shape) == 2:
            left, right = tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 0, 2, 1))
        else:
            left, right = tl.split(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1], 2, x.shape[2] // 2]), 0, 1, 3, 2))
        pieces = in_pieces(left, PIECE) + in_pieces(right, PIECE)
    return pieces


@triton.jit
def _from_pieces(pieces: tl.tuple) -> tl.tensor:
    if len(pieces) == 1:
        whole = pieces[0]
    else:
        wider: tl.tuple = ()
        for index in tl.static_range(0, len(pieces), 2):
            pair = tl.permute(tl.join(pieces[index], pieces[index + 1]), 0, 2, 1)
            wider += (tl.reshape(pair, [pair.shape[0], 2 * pair.shape[2]]),)
        whole = _from_pieces(wider)
    return whole


@triton.jit
def _turn(parts: tl.tuple) -> tl.tuple:
    turned: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        turned += (tl.trans(parts[part]),)
    return turned
