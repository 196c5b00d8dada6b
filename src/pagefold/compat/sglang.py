"""SGLang's KV index kernels, under their own names and arguments. Call them as `name[grid](...)`.

`req_to_token[row, p]` is the slot of position `p`. Batch item `b`, of `grid[0]`, uses row `req_pool_indices[b]`. A
length counts tokens from the start; one of 0 or less writes nothing. Elements that no item lists keep their contents.
"""

from torch import Tensor

from pagefold._contract.index_calls import MAX_INDEX, NO_VECTOR, Slices
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold.compat._kernel import Grid, Kernel
from pagefold.indices._arguments import Arguments, Ran

__all__ = [
    "FLASHMLA_CREATE_KV_BLOCK_SIZE_TRITON",
    "create_chunked_prefix_cache_kv_indices",
    "create_flashinfer_kv_indices_triton",
    "create_flashmla_kv_indices_triton",
    "get_num_kv_index_blocks_flashmla",
    "get_num_page_per_block_flashmla",
]

FLASHMLA_CREATE_KV_BLOCK_SIZE_TRITON = _FLASHMLA_CREATE_KV_BLOCK_SIZE = 4096  # tokens in one block of the grid


@Kernel
def create_flashinfer_kv_indices_triton(
    grid: Grid,
    req_to_token_ptr: Tensor,
    req_pool_indices_ptr: Tensor,
    page_kernel_lens_ptr: Tensor,
    kv_indptr: Tensor,
    kv_start_idx: Tensor | None,
    kv_indices_ptr: Tensor,
    req_to_token_ptr_stride: int,
    ENTRY_PAGE_SIZE: int = 1,
    TOKEN_BLOCK_PARALLEL: bool = False,
    token_mapping: Tensor | None = None,
) -> Ran:
    """`kv_indices[kv_indptr[b] + j] = req_to_token[row, start[b] + j]` for `j < len[b]`.

    With `ENTRY_PAGE_SIZE` above 1 the table holds pages of that size. `token_mapping` translates each slot, and makes
    negative ones -1. `TOKEN_BLOCK_PARALLEL` changes no result: long segments are always shared out.
    """
    batch, _ = grid
    arguments = Arguments("create_flashinfer_kv_indices_triton", "req_to_token_ptr", req_to_token_ptr)
    slices = Slices(
        arguments.pointer("req_to_token_ptr", req_to_token_ptr, "req_to_token_ptr_stride", req_to_token_ptr_stride),
        arguments.vector("req_pool_indices_ptr", req_pool_indices_ptr, batch),
        arguments.optional("kv_start_idx", kv_start_idx, batch),
        arguments.vector("page_kernel_lens_ptr", page_kernel_lens_ptr, batch),
        arguments.vector("kv_indptr", kv_indptr, batch),
        arguments.optional("token_mapping", token_mapping),
        (*arguments.written(arguments.vector("kv_indices_ptr", kv_indices_ptr)), 0, 1),
        batch,
        validate.integer("ENTRY_PAGE_SIZE", ENTRY_PAGE_SIZE, 1, MAX_LENGTH),
    )
    return arguments.run(slices)


@Kernel
def create_chunked_prefix_cache_kv_indices(
    grid: Grid,
    req_to_token_ptr: Tensor,
    req_pool_indices_ptr: Tensor,
    chunk_start_idx_ptr: Tensor,
    chunk_seq_lens_ptr: Tensor,
    chunk_cu_seq_lens_ptr: Tensor,
    chunk_kv_indices_ptr: Tensor,
    req_to_token_ptr_stride: int,
) -> Ran:
    """`chunk_kv_indices[chunk_cu_seq_lens[b] + j] = req_to_token[row, start[b] + j]` for `j < len[b]`."""
    batch, _ = grid
    arguments = Arguments("create_chunked_prefix_cache_kv_indices", "req_to_token_ptr", req_to_token_ptr)
    slices = Slices(
        arguments.pointer("req_to_token_ptr", req_to_token_ptr, "req_to_token_ptr_stride", req_to_token_ptr_stride),
        arguments.vector("req_pool_indices_ptr", req_pool_indices_ptr, batch),
        arguments.vector("chunk_start_idx_ptr", chunk_start_idx_ptr, batch),
        arguments.vector("chunk_seq_lens_ptr", chunk_seq_lens_ptr, batch),
        arguments.vector("chunk_cu_seq_lens_ptr", chunk_cu_seq_lens_ptr, batch),
        NO_VECTOR,
        (*arguments.written(arguments.vector("chunk_kv_indices_ptr", chunk_kv_indices_ptr)), 0, 1),
        batch,
    )
    return arguments.run(slices)


@Kernel
def create_flashmla_kv_indices_triton(
    grid: Grid,
    req_to_token_ptr: Tensor,
    req_pool_indices_ptr: Tensor,
    page_kernel_lens_ptr: Tensor,
    kv_start_idx: Tensor | None,
    kv_indices_ptr: Tensor,
    req_to_token_ptr_stride: int,
    kv_indices_ptr_stride: int,
    PAGED_SIZE: int = 64,
) -> Ran:
    """A dense page table: `kv_indices[b, j] = req_to_token[row, start[b] + j * PAGED_SIZE] // PAGED_SIZE`.

    Only the columns that `grid[1]` covers are written: take it from `get_num_kv_index_blocks_flashmla`.
    """
    batch, blocks = grid
    page_size = validate.integer("PAGED_SIZE", PAGED_SIZE, 1)
    if _FLASHMLA_CREATE_KV_BLOCK_SIZE % page_size:
        raise ValueError(f"PAGED_SIZE={page_size}: pass a divisor of {_FLASHMLA_CREATE_KV_BLOCK_SIZE}")
    arguments = Arguments("create_flashmla_kv_indices_triton", "req_to_token_ptr", req_to_token_ptr)
    slices = Slices(
        arguments.pointer("req_to_token_ptr", req_to_token_ptr, "req_to_token_ptr_stride", req_to_token_ptr_stride),
        arguments.vector("req_pool_indices_ptr", req_pool_indices_ptr, batch),
        arguments.optional("kv_start_idx", kv_start_idx, batch),
        arguments.vector("page_kernel_lens_ptr", page_kernel_lens_ptr, batch),
        NO_VECTOR,
        NO_VECTOR,
        arguments.written(
            arguments.pointer("kv_indices_ptr", kv_indices_ptr, "kv_indices_ptr_stride", kv_indices_ptr_stride, batch)
        ),
        batch,
        1,
        page_size,
        min(blocks * get_num_page_per_block_flashmla(page_size), MAX_INDEX),
    )
    return arguments.run(slices)


def get_num_page_per_block_flashmla(page_size: int = 64) -> int:
    """The columns that one block of the grid covers."""
    return _FLASHMLA_CREATE_KV_BLOCK_SIZE // page_size


def get_num_kv_index_blocks_flashmla(kv_indices_width: int, page_size: int) -> int:
    """The blocks that cover `kv_indices_width` columns: `grid[1]` of `create_flashmla_kv_indices_triton`."""
    return -(-kv_indices_width // get_num_page_per_block_flashmla(page_size))
