"""vLLM's GLM-5.3-Flash, with pagefold's indexer, which importing this puts in place.

Its attention is the sparse MLA backend's. vLLM's kernels still pool the index keys, and turn pools into positions.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.models.glm5next import Glm5NextForCausalLM, Glm5NextForConditionalGeneration
from vllm.models.glm5next.nvidia.ops import kpool_compress
from vllm.models.glm5next.nvidia.sparse_indexer import SparseAttnIndexerKpool
from vllm.v1.attention.backends.mla.indexer import Glm5NextIndexerBackend, KpoolTailBackend

import pagefold as pf
from pagefold.engines.vllm._compressed import PairBuilder
from pagefold.engines.vllm._indexer import PagefoldIndexerBackend, Picker
from pagefold.engines.vllm._pages import CacheView
from pagefold.engines.vllm._refusals import refuse_settings
from pagefold.engines.vllm._ring import RingBuilder, gather_and_keep

__all__ = ["Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"]


class PoolBuilder(PairBuilder):
    supports_draft_decode_metadata_update = False  # the pools' slots are found as the step is built


class PoolBackend(Glm5NextIndexerBackend):
    """With vLLM's size of pages, on which the place of their scales depends."""

    get_name = staticmethod(PagefoldIndexerBackend.get_name)
    get_builder_cls = staticmethod(lambda: PoolBuilder)


class RingBackend(KpoolTailBackend):
    get_name = staticmethod(PagefoldIndexerBackend.get_name)
    get_builder_cls = staticmethod(lambda: RingBuilder)


@SparseAttnIndexerKpool.register_oot
class PagefoldPoolIndexer(SparseAttnIndexerKpool):
    def __init__(
        self,
        k_cache: Any,
        quant_block_size: int,
        scale_fmt: str,
        topk_tokens: int,
        head_dim: int,
        max_pool_len: int,
        max_total_seq_len: int,
        topk_indices_buffer: Tensor,
        *,
        tail_cache: Any,
    ) -> None:
        CustomOp.__init__(self)  # vLLM's own asks for DeepGEMM
        config, self._pool = get_current_vllm_config(), k_cache._index_kpool
        is_packed = config.cache_config.cache_dtype == "fp8_ds_mla"
        refused = {"kv_cache_dtype=fp8_ds_mla (whose keys have a rotated part)": is_packed}
        refuse_settings(config, refused)
        self._k, self._view = topk_tokens // self._pool, CacheView()
        self._picker = Picker(config, head_dim, self._k, self._pool)
        k_cache.get_attn_backend, tail_cache.get_attn_backend = lambda: PoolBackend, lambda: RingBackend
        self.k_cache, self.tail_cache, self.topk_indices_buffer = k_cache, tail_cache, topk_indices_buffer

    def forward(
        self,
        hidden_states: Tensor,
        q_quant: Tensor,
        k: Tensor,
        weights: Tensor,
        *,
        gate_score: Tensor,
        compress_ape: Tensor,
        index_kpool: int,
        positions: Tensor,
    ) -> Tensor:
        self._pick(q_quant, weights, k, gate_score, compress_ape, positions)
        return self.topk_indices_buffer

    @eager_break_during_capture
    def _pick(self, q: Tensor, weights: Tensor, keys: Tensor, gates: Tensor, ape: Tensor, positions: Tensor) -> None:
        if (steps := get_forward_context().attn_metadata) is None:  # vLLM measures its memory
            return
        step, pages = steps[self.k_cache.prefix], self.k_cache.kv_cache
        tokens = step.num_actual_tokens
        members = gather_and_keep(self._ring(), steps[self.tail_cache.prefix].members(), keys[:tokens], gates[:tokens])
        slots = step.slot_mapping[:tokens]
        kpool_compress.kpool_compress_and_write_cache(pages, *members, ape, slots, self._pool, write_mask=slots >= 0)
        pools = slots.new_empty((tokens, self._k), dtype=torch.int32)
        self._picker(q, weights, None, pages, step, pools)
        out = self.topk_indices_buffer
        out[:tokens, (self._k + 1) * self._pool - 1 :] = -1  # the spare columns
        kpool_compress.expand_pools_and_append_tail(pools, positions[:tokens], self._pool, seq_offset=1, out=out)

    def _ring(self) -> pf.Cache:
        pages = self.tail_cache.kv_cache  # [pages, keys and then gates, page_size, dim]
        return self._view.of(pages) or self._view.keep(pages, pf.Cache(pages[:, 0, :, None], pages[:, 1, :, None]))


kpool_compress.mqa_logits_use_mx_scales = lambda: False  # on SM100 it would write the scales as exponent bytes
