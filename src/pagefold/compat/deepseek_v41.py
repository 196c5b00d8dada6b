"""vLLM's index builders for DeepSeek-V4.1, which differs from V4 in that images are causal and windows may replay."""

from torch import Tensor

from pagefold.compat._deepseek import builder, rows
from pagefold.compat._deepseek.kernels import _compute_image_visibility_kernel, _compute_swa_indices_and_lens_kernel
from pagefold.compat._deepseek.metadata import SparseSWAMetadata
from pagefold.compat._deepseek.rows import compute_global_topk_indices_and_lens, get_compressed_slot_mapping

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


class SparseSWAMetadataBuilder(builder.SparseSWAMetadataBuilder):
    """V4's builder, but `max_image_tokens` is always 0: an image's tokens see the plain causal window."""

    _SEES_IMAGES = False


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
) -> tuple[Tensor, Tensor]:
    """V4's function without the arguments for images, by whose absence callers tell the two apart."""
    return rows.combine_topk_swa_indices(
        topk_indices, query_start_loc, seq_lens, gather_lens, window_size, compress_ratio, topk, M, N, out
    )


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
    *,
    replay_start: Tensor,
) -> tuple[Tensor, Tensor]:
    """`(indices, lens)` for decodes and then prefills: a token's window slots, then its compressed entries' slots.

    A length counts all the window's columns, -1 included. No prefill's window reaches below its `replay_start`.
    """
    indices, lens = rows.mixed_sparse_indices(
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
        replay_start=replay_start,
    )
    return indices, lens
