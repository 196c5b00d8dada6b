"""Index rows that join a window with compressed entries. Arguments are named as in vLLM; V4's and V4.1's are merged."""

import torch
from torch import Tensor

from pagefold._contract.index_calls import (
    MAX_INDEX,
    NO_MATRIX,
    NO_VECTOR,
    Matrix,
    SlotRows,
    TokenFacts,
    Vector,
    WorkspaceRows,
)
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._torch import tracing
from pagefold.indices._arguments import BOOL, FLAGS, INT32, Arguments, Ran
from pagefold.indices._remembered import remembered

_MAX_COLUMNS = MAX_LENGTH // 4  # of each part of a row, so that the whole row stays below MAX_LENGTH
_WORKSPACE_ALIGNMENT = 128  # columns that FlashMLA's sparse prefill reads at a time
_MIXED_ALIGNMENT = 4  # columns that FlashInfer loads at a time


def as_matrix(rows: Tensor) -> Tensor:
    """Rows may have an axis for the one KV head: `[tokens, 1, width]`."""
    return rows.squeeze(1) if isinstance(rows, Tensor) and rows.ndim == 3 else rows


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@tracing.outside_graphs
def compute_global_topk_indices_and_lens(
    topk_indices: Tensor, token_to_req_indices: Tensor, block_table: Tensor, block_size: int, is_valid_token: Tensor
) -> tuple[Tensor, Tensor]:
    """`(slots, lens)`: each entry's slot in its own column, -1 for a negative one, and how many each token has.

    A padding token gets -1 throughout and a length of 0.
    """
    entries = as_matrix(topk_indices)
    slots, lens = _entry_slots(entries, token_to_req_indices, block_table, block_size, is_valid_token)
    return slots if entries is topk_indices else slots.view(topk_indices.shape), lens


@remembered("compute_global_topk_indices_and_lens")
def _entry_slots(
    topk_indices: Tensor, token_to_req_indices: Tensor, block_table: Tensor, block_size: int, is_valid_token: Tensor
) -> Ran:
    page_size = validate.integer("block_size", block_size, 1, MAX_LENGTH)
    arguments = Arguments("compute_global_topk_indices_and_lens", "topk_indices", topk_indices)
    picks = arguments.matrix("topk_indices", topk_indices)
    tokens = picks[6]
    rows = SlotRows(
        arguments.new_matrix("the result", tokens, picks[3]),
        arguments.new_vector("the result", tokens),
        tokens,
        arguments.vector("token_to_req_indices", token_to_req_indices, tokens),
        pick_table=arguments.matrix("block_table", block_table),
        pick_page_size=page_size,
        pick_pitch=page_size,
        given=tokens,
        given_picks=picks,
        given_valid=arguments.vector("is_valid_token", is_valid_token, tokens, FLAGS),
    )
    return arguments.run(rows)


@tracing.outside_graphs
def get_compressed_slot_mapping(
    num_tokens: int,
    slot_mapping: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    block_size: int,
    compress_ratio: int,
    out: Tensor | None = None,
    dcp_world_size: int = 1,
    cp_interleave: int = 1,
) -> Tensor:
    """`[num_tokens]` int64: the slot of the compressed entry that each token completes, else -1, as for padding.

    `out` is filled with -1 past the tokens. With `dcp_world_size` above 1, ranks take `cp_interleave` positions in
    turn, the table holds this rank's entries, and `slot_mapping` is -1 for the tokens of other ranks.
    """
    batch = (slot_mapping, query_start_loc, seq_lens, block_table)
    new = _completed_slots(num_tokens, *batch, block_size, compress_ratio, out, dcp_world_size, cp_interleave)
    return new[0] if out is None else out[:num_tokens]


@remembered("get_compressed_slot_mapping")
def _completed_slots(
    num_tokens: int,
    slot_mapping: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    block_size: int,
    compress_ratio: int,
    out: Tensor | None,
    dcp_world_size: int,
    cp_interleave: int,
) -> Ran:
    tokens = validate.integer("num_tokens", num_tokens, 0, MAX_LENGTH)
    page_size = validate.integer("block_size", block_size, 1, MAX_LENGTH)
    ratio = validate.integer("compress_ratio", compress_ratio, 1, MAX_LENGTH)
    ranks = validate.integer("dcp_world_size", dcp_world_size, 1, MAX_LENGTH)
    interleave = validate.integer("cp_interleave", cp_interleave, 1, MAX_LENGTH)
    if ranks > 1 and interleave % ratio:
        raise ValueError(f"cp_interleave={interleave} splits an entry: pass a multiple of compress_ratio={ratio}")
    arguments = Arguments("get_compressed_slot_mapping", "seq_lens", seq_lens)
    query_offsets, lengths = batch_views(arguments, query_start_loc, seq_lens)
    address, item, stride, _, label = arguments.vector("slot_mapping", slot_mapping, tokens)
    table = arguments.matrix("block_table", block_table, lengths[3])
    if out is None:
        slots = arguments.new_vector("the result", tokens, torch.int64)
    else:
        slots = arguments.written(arguments.vector("out", out, tokens))
    facts = TokenFacts(
        query_offsets,
        lengths,
        slots[3],
        own_slots=(address, item, stride, tokens, label),
        entry_table=table,
        out_entry_slots=slots,
        page_size=page_size,
        ratio=ratio,
        ranks=ranks,
        interleave=interleave,
    )
    return arguments.run(facts)


@tracing.outside_graphs
def combine_topk_swa_indices(
    topk_indices: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    gather_lens: Tensor,
    window_size: int,
    compress_ratio: int,
    topk: int,
    M: int,
    N: int,
    out: tuple[Tensor, Tensor] | None = None,
    left_visible: Tensor | None = None,
    right_visible: Tensor | None = None,
    max_image_tokens: int = 0,
) -> tuple[Tensor, Tensor]:
    """`(indices, lens)` for one chunk of prefills: each token's entries, then its window, as rows of the workspace.

    Request `b` has `M` rows there: its entries from `b * M`, and its last `gather_lens[b]` keys from `b * M + N`. A
    negative entry stays -1, in its column. `query_start_loc` counts from its first item. `out` is overwritten whole.
    """
    inputs = (topk_indices, query_start_loc, seq_lens, gather_lens, left_visible, right_visible)
    if out is not None and (not isinstance(out, (tuple, list)) or len(out) != 2):
        raise TypeError(f"out is a {type(out).__name__}: pass a pair of tensors (indices, lens)")
    new = _combine(*inputs, window_size, max_image_tokens, compress_ratio, topk, M, N, *out or ())
    indices, lens = new if out is None else out
    return indices, lens


@remembered("combine_topk_swa_indices")
def _combine(
    topk_indices: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    gather_lens: Tensor,
    left_visible: Tensor | None,
    right_visible: Tensor | None,
    window_size: int,
    max_image_tokens: int,
    compress_ratio: int,
    topk: int,
    M: int,
    N: int,
    *out: Tensor,
) -> Ran:
    window = validate.integer("window_size", window_size, 1, _MAX_COLUMNS)
    image = validate.integer("max_image_tokens", max_image_tokens, 0, _MAX_COLUMNS)
    topk = validate.integer("topk", topk, 0, _MAX_COLUMNS)
    ratio = validate.integer("compress_ratio", compress_ratio, 0, MAX_LENGTH)
    arguments = Arguments("combine_topk_swa_indices", "topk_indices", topk_indices)
    picks = arguments.matrix("topk_indices", as_matrix(topk_indices))
    query_offsets, lengths = batch_views(arguments, query_start_loc, seq_lens)
    tokens, requests = picks[6], lengths[3]
    covered = arguments.vector("gather_lens", gather_lens, requests)
    left, right = _visibility(arguments, "", left_visible, right_visible, tokens, image)
    request_rows = validate.integer("M", M, 0, MAX_INDEX // (requests or 1))
    window_row = validate.integer("N", N, 0, request_rows)

    width = topk + window + image
    if not out:
        indices = arguments.new_matrix("the result", tokens, round_up(width, _WORKSPACE_ALIGNMENT))
        lens = arguments.new_vector("the result", tokens)
    else:
        indices, lens = _out_views(arguments, out, tokens, width)
    sizes = (window, window + image, ratio, topk, request_rows, window_row)
    return arguments.run(WorkspaceRows(indices, lens, query_offsets, lengths, covered, left, right, picks, *sizes))


def _out_views(arguments: Arguments, out: tuple[Tensor, ...], tokens: int, width: int) -> tuple[Matrix, Vector]:
    indices = arguments.written(arguments.matrix("out[0]", as_matrix(out[0]), tokens, INT32))
    lens = arguments.written(arguments.vector("out[1]", out[1], tokens))
    if indices[3] < width or indices[6] != lens[3]:
        raise ValueError(
            f"out has shapes {list(out[0].shape)} and {list(out[1].shape)}: pass a length for each row, "
            f"and at least {width} columns, for topk, window_size and max_image_tokens"
        )
    validate.unit_stride("out[0]", out[0])
    return indices, lens


@tracing.outside_graphs
@remembered("build_flashinfer_mixed_sparse_indices")
def mixed_sparse_indices(
    decode_swa_indices: Tensor,
    decode_compressed_indices: Tensor | None,
    decode_compressed_topk_lens: Tensor | None,
    prefill_topk_indices: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    token_to_req_indices: Tensor,
    swa_block_table: Tensor,
    swa_block_size: int,
    compressed_block_table: Tensor | None,
    compressed_block_size: int,
    window_size: int,
    compress_ratio: int,
    topk: int,
    are_local: bool,
    decode_is_valid_token: Tensor | None,
    swa_block_span: int | None,
    compressed_block_span: int | None,
    *,
    left: Tensor | None = None,
    right: Tensor | None = None,
    max_image_tokens: int = 0,
    num_rows: int | None = None,
    replay_start: Tensor | None = None,
    moves_draft_blocks: bool = False,
) -> Ran:
    """`build_flashinfer_mixed_sparse_indices` of either version."""
    arguments = Arguments("build_flashinfer_mixed_sparse_indices", "decode_swa_indices", decode_swa_indices)
    given_window = arguments.matrix("decode_swa_indices", decode_swa_indices, 0, INT32)
    picks = arguments.matrix("prefill_topk_indices", prefill_topk_indices, 0, INT32)
    decodes, given_width = given_window[6], given_window[3]
    tokens = decodes + picks[6]
    window = validate.integer("window_size", window_size, 1, _MAX_COLUMNS)
    if given_width < window:
        raise ValueError(f"decode_swa_indices has {given_width} columns: pass at least window_size={window}")

    given_picks, given_valid = NO_MATRIX, NO_VECTOR
    if decode_compressed_indices is not None:
        given_picks = arguments.matrix("decode_compressed_indices", decode_compressed_indices, 0, INT32)
        if given_picks[6] != decodes:
            raise ValueError(
                f"decode_compressed_indices has {given_picks[6]} rows: pass {decodes}, one for each decode"
            )
    if are_local and given_picks[3]:
        if decode_is_valid_token is None:
            raise TypeError("decode_is_valid_token is None: pass it with decode_compressed_indices_are_local=True")
        given_valid = arguments.vector("decode_is_valid_token", decode_is_valid_token, decodes, BOOL)

    offsets = arguments.vector("query_start_loc", query_start_loc, 1, INT32)
    lengths = arguments.vector("seq_lens", seq_lens, offsets[3] - 1, INT32)
    window_table = pick_table = arguments.matrix("swa_block_table", swa_block_table, 0, INT32)
    if compressed_block_table is not None:
        pick_table = arguments.matrix("compressed_block_table", compressed_block_table, 0, INT32)
    window_page_size, window_pitch = _paging("swa_block_size", swa_block_size, "swa_block_span", swa_block_span)
    pick_page_size, pick_pitch = _paging(
        "compressed_block_size", compressed_block_size, "compressed_block_span", compressed_block_span
    )
    image = validate.integer("max_image_tokens", max_image_tokens, 0, _MAX_COLUMNS)
    left_view, right_view = _visibility(arguments, "prefill_", left, right, tokens, image)
    image = 0 if left is None else image
    topk = validate.integer("topk", topk, 0, _MAX_COLUMNS)

    width = given_width + image + round_up(max(topk, given_picks[3]), _MIXED_ALIGNMENT)
    count = tokens if num_rows is None else validate.integer("num_rows", num_rows, tokens, MAX_LENGTH)
    rows = SlotRows(
        arguments.new_matrix("the result", count, width),
        arguments.new_vector("the result", count),
        tokens,
        requests=arguments.vector("token_to_req_indices", token_to_req_indices, tokens, INT32),
        query_offsets=offsets,
        seq_lens=lengths,
        pick_table=pick_table,
        pick_page_size=pick_page_size,
        pick_pitch=pick_pitch,
        given=decodes,
        given_picks=given_picks,
        given_valid=given_valid,
        given_lens=arguments.optional("decode_compressed_topk_lens", decode_compressed_topk_lens, decodes, INT32),
        given_window=given_window,
        given_blocks=moves_draft_blocks and given_width > window,
        window_table=window_table,
        window_page_size=window_page_size,
        window_pitch=window_pitch,
        window=window,
        window_columns=given_width + image,
        most_keys=window + image,
        first_key=arguments.optional("replay_start", replay_start),
        left=left_view,
        right=right_view,
        picks=picks,
        ratio=validate.integer("compress_ratio", compress_ratio, 0, MAX_LENGTH),
        topk=topk,
    )
    return arguments.run(rows)


def batch_views(arguments: Arguments, query_start_loc: Tensor, seq_lens: Tensor) -> tuple[Vector, Vector]:
    offsets, lengths = arguments.vector("query_start_loc", query_start_loc), arguments.vector("seq_lens", seq_lens)
    if offsets[3] != lengths[3] + 1:
        validate.shape("query_start_loc", query_start_loc, (lengths[3] + 1,), "one entry more than seq_lens")
    return offsets, lengths


def _visibility(
    arguments: Arguments, prefix: str, left: Tensor | None, right: Tensor | None, tokens: int, max_image_tokens: int
) -> tuple[Vector, Vector]:
    if left is None and right is None:
        return NO_VECTOR, NO_VECTOR
    if left is None or right is None:
        raise TypeError(f"{prefix}{'left' if left is None else 'right'}_visible is None: pass both sides, or neither")
    views = (
        arguments.vector(f"{prefix}left_visible", left, tokens),
        arguments.vector(f"{prefix}right_visible", right, tokens),
    )
    return views if max_image_tokens else (NO_VECTOR, NO_VECTOR)


def _paging(size_name: str, size: int, span_name: str, span: int | None) -> tuple[int, int]:
    size = validate.integer(size_name, size, 1, MAX_LENGTH)
    return size, size if span is None else validate.integer(span_name, span, size, MAX_LENGTH)
