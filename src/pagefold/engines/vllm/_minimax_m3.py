"""vLLM's MiniMax-M3, with pagefold's indexer and block-sparse attention, which importing this puts in place."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.models.minimax_m3.common import indexer
from vllm.models.minimax_m3.nvidia import model
from vllm.models.minimax_m3.nvidia.model import MiniMaxM3SparseForCausalLM, MiniMaxM3SparseForConditionalGeneration

from pagefold.engines.vllm._block_sparse import BlockPicker, BlockSparseImpl
from pagefold.engines.vllm._dense import PagefoldBackend
from pagefold.engines.vllm._indexer import PagefoldIndexerBackend
from pagefold.engines.vllm._pages import FP8_BY_NAME

__all__ = ["MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"]


class _PagesOf128:
    """As under vLLM's own backends. One kernel writes both caches, and takes one page size for them."""

    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [128])


class M3Backend(_PagesOf128, PagefoldBackend):
    pass


class M3IndexerBackend(_PagesOf128, PagefoldIndexerBackend):
    pass


class M3Indexer(indexer.MiniMaxM3IndexerImpl):
    indexer_backend_cls = M3IndexerBackend

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        forced = {"first_blocks": self.init_blocks, "last_blocks": self.local_blocks}
        self._picker = BlockPicker(self.topk_blocks, self.block_size, "max", groups=self.num_index_heads, **forced)

    def forward(self, index_query: Tensor) -> None:
        if isinstance(steps := get_forward_context().attn_metadata, dict):
            step = steps[self.index_cache.prefix]
            q = index_query[: step.num_actual_tokens].view(-1, self.num_index_heads, self.index_head_dim)
            self.topk_indices_buffer[: len(q)] = self._picker(q, self.index_cache.kv_cache, step.batch())


class M3Impl(BlockSparseImpl):
    fp8_names = tuple(FP8_BY_NAME)

    def __init__(
        self, *shape: Any, kv_cache_dtype: str, topk_blocks: int, sparse_block_size: int, msa_decode_backend: str
    ) -> None:
        attention = get_current_vllm_config().attention_config
        index_dtype = attention.resolve_indexer_kv_dtype("bf16")
        refused = {
            f"indexer_kv_dtype={index_dtype} (pass bf16 or fp8)": index_dtype not in ("bf16", "fp8", "fp8_e4m3"),
            "minimax_m3_indexer_cp": attention.minimax_m3_indexer_cp,
        }
        super().__init__(*shape, kv_cache_dtype, refused=refused, k=topk_blocks, block_size=sparse_block_size)

    def forward(self, layer: Any, query: Tensor, kv_cache: Tensor, output: Tensor) -> Tensor:  # type: ignore[override]
        if not isinstance(steps := get_forward_context().attn_metadata, dict):  # vLLM measures its memory
            return output.zero_()
        step = steps[layer.layer_name]
        self.attend(layer, query, step, output, blocks=self.blocks(layer.topk_indices_buffer[: step.num_actual_tokens]))
        return output


model.select_main_backend_and_impl_cls = lambda **_: (M3Backend, M3Impl)
indexer.select_indexer_impl_cls = lambda **_: M3Indexer
