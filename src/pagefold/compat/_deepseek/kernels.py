"""The two kernels that vLLM also launches directly. Program `i` of `grid[0]` serves token `i + token_offset`."""

from torch import Tensor

from pagefold._contract.index_calls import NO_VECTOR, SlotRows, TokenFacts
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold.compat._deepseek.rows import as_matrix
from pagefold.compat._kernel import Grid, Kernel
from pagefold.indices._arguments import FLAGS, INT32, Arguments, Ran


@Kernel
def _compute_image_visibility_kernel(
    grid: Grid,
    left_visible_ptr: Tensor,
    right_visible_ptr: Tensor,
    span_indptr_ptr: Tensor,
    span_starts_ptr: Tensor,
    span_ends_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    seq_lens_ptr: Tensor,
    token_to_req_indices_ptr: Tensor,
    max_image_tokens: int,
    token_offset: int,
) -> Ran:
    """How far each token sees to the left and right in its image, at the token's own index. Spans are inclusive."""
    first = validate.integer("token_offset", token_offset, 0, MAX_LENGTH - grid[0])
    end = first + grid[0]
    arguments = Arguments("_compute_image_visibility_kernel", "seq_lens_ptr", seq_lens_ptr)
    starts = arguments.vector("span_starts_ptr", span_starts_ptr)
    facts = TokenFacts(
        arguments.vector("query_start_loc_ptr", query_start_loc_ptr, 1),
        arguments.vector("seq_lens_ptr", seq_lens_ptr),
        end,
        first,
        arguments.vector("token_to_req_indices_ptr", token_to_req_indices_ptr, end),
        span_offsets=arguments.vector("span_indptr_ptr", span_indptr_ptr),
        span_starts=starts,
        span_ends=arguments.vector("span_ends_ptr", span_ends_ptr, starts[3]),
        out_left=arguments.written(arguments.vector("left_visible_ptr", left_visible_ptr, end)),
        out_right=arguments.written(arguments.vector("right_visible_ptr", right_visible_ptr, end)),
        span_reach=validate.integer("max_image_tokens", max_image_tokens, 0, MAX_LENGTH),
    )
    return arguments.run(facts)


@Kernel
def _compute_swa_indices_and_lens_kernel(
    grid: Grid,
    swa_indices_ptr: Tensor,
    swa_indices_stride: int,
    swa_lens_ptr: Tensor,
    window_size: int,
    index_width: int,
    left_visible_ptr: Tensor,
    right_visible_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    seq_lens_ptr: Tensor,
    token_to_req_indices_ptr: Tensor,
    is_valid_token_ptr: Tensor,
    block_table_ptr: Tensor,
    block_table_stride: int,
    block_size: int,
    replay_start_ptr: Tensor,
    token_offset: int,
    HAS_IMAGE: bool,
    TRITON_BLOCK_SIZE: int = 1024,
) -> Ran:
    """The first `index_width` columns of row `i`: the slots of the token's window, then -1.

    Without `HAS_IMAGE` the two visibility arguments are not looked at. `TRITON_BLOCK_SIZE` changes no result.
    """
    count = grid[0]
    first = validate.integer("token_offset", token_offset, 0, MAX_LENGTH - count)
    end = first + count
    page_size = validate.integer("block_size", block_size, 1, MAX_LENGTH)
    arguments = Arguments("_compute_swa_indices_and_lens_kernel", "seq_lens_ptr", seq_lens_ptr)
    query_offsets = arguments.vector("query_start_loc_ptr", query_start_loc_ptr, 1)
    seq_lens = arguments.vector("seq_lens_ptr", seq_lens_ptr)
    requests = arguments.vector("token_to_req_indices_ptr", token_to_req_indices_ptr, end)
    valid = arguments.vector("is_valid_token_ptr", is_valid_token_ptr, end, FLAGS)
    table = arguments.pointer("block_table_ptr", block_table_ptr, "block_table_stride", block_table_stride)
    first_key = arguments.vector("replay_start_ptr", replay_start_ptr)
    left = arguments.vector("left_visible_ptr", left_visible_ptr, end) if HAS_IMAGE else NO_VECTOR
    right = arguments.vector("right_visible_ptr", right_visible_ptr, end) if HAS_IMAGE else NO_VECTOR

    lens = arguments.written(arguments.vector("swa_lens_ptr", swa_lens_ptr, count))
    indices = as_matrix(swa_indices_ptr)
    out = arguments.pointer("swa_indices_ptr", indices, "swa_indices_stride", swa_indices_stride, count, INT32)
    validate.unit_stride("swa_indices_ptr", indices)
    width = validate.integer("index_width", index_width, 1, min(out[3], MAX_LENGTH))
    rows = SlotRows(
        (*arguments.written(out)[:3], width, *out[4:]),
        lens,
        count,
        requests,
        query_offsets,
        seq_lens,
        window_table=table,
        window_page_size=page_size,
        window_pitch=page_size,
        window=validate.integer("window_size", window_size, 1, MAX_LENGTH),
        window_columns=width,
        most_keys=width,
        first_token=first,
        valid=valid,
        first_key=first_key,
        left=left,
        right=right,
    )
    return arguments.run(rows)
