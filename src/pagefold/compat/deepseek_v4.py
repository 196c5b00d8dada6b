"""vLLM's index builders for DeepSeek-V4's sparse sliding-window attention, under their own names and arguments."""

from torch import Tensor

from pagefold.compat._deepseek.builder import SparseSWAMetadataBuilder
from pagefold.compat._deepseek.kernels import _compute_image_visibility_kernel, _compute_swa_indices_and_lens_kernel
from pagefold.compat._deepseek.metadata import SparseSWAMetadata
from pagefold.compat._deepseek.rows import (
    combine_topk_swa_indices,
    compute_global_topk_indices_and_lens,
    get_compressed_slot_mapping,
    mixed_sparse_indices,
)

__all__ = [
    "SparseSWAMetadata",
    "SparseSWAMetadataBuilder",
    "_compute_image_visibility_kernel",
    "_compute_swa_indices_and_lens_kernel",
    "build_flashinfer_mixed_sparse_indices",
    "combine_topk_swa_indices",
    "compute_global_topk_indices_and_lens",
    "get_compressed_slot_mapping",
]


def build_flashinfer_mixed_sparse_indices(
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
    decode_compressed_indices_are_local: bool = False,
    decode_is_valid_token: Tensor | None = None,
    swa_block_span: int | None = None,
    compressed_block_span: int | None = None,
    prefill_left_visible: Tensor | None = None,
    prefill_right_visible: Tensor | None = None,
    max_image_tokens: int = 0,
    num_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`(indices, lens)` for decodes and then prefills: a token's window slots, then its compressed entries' slots.

    A length counts all the window's columns, -1 included; visibility adds `max_image_tokens` of them. Decode rows
    wider than the window are draft blocks: what a causal window would not hold moves to column `window_size`, and the
    entries follow at once. Rows from the last token to `num_rows` are unwritten.
    """
    indices, lens = mixed_sparse_indices(
        decode_swa_indices,
        decode_compressed_indices,
        decode_compressed_topk_lens,
        prefill_topk_indices,
        query_start_loc,
        seq_lens,
        token_to_req_indices,
        swa_block_table,
        swa_block_size,
        compressed_block_table,
        compressed_block_size,
        window_size,
        compress_ratio,
        topk,
        decode_compressed_indices_are_local,
        decode_is_valid_token,
        swa_block_span,
        compressed_block_span,
        left=prefill_left_visible,
        right=prefill_right_visible,
        max_image_tokens=max_image_tokens,
        num_rows=num_rows,
        moves_draft_blocks=True,
    )
    return indices, lens
