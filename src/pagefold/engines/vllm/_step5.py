"""vLLM's Step5, with pagefold's backends in all its layers, which importing this puts in place.

vLLM's kernels still pool each eight index keys into a summary.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.models.step5 import Step5ForCausalLM, Step5ForConditionalGeneration
from vllm.models.step5.common.ops.summary_update import build_prefill_groups
from vllm.models.step5.nvidia import sparse_attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_layout import KVCacheLayout

import pagefold as pf
from pagefold.engines.vllm._block_sparse import BlockPicker, BlockSparseImpl, PooledBackend, PooledBuilder, PooledStep
from pagefold.engines.vllm._deferred import Deferred
from pagefold.engines.vllm._dense import PagefoldBackend, PagefoldImpl
from pagefold.engines.vllm._model_layer import ModelLayerImpl

__all__ = ["Step5ForCausalLM", "Step5ForConditionalGeneration"]


def _refused() -> dict[str, object]:
    backend = get_current_vllm_config().kernel_config.step5_attention_backend
    return {f"step5_attention_backend={backend}": backend != "native"}


class _SplitsPages:
    """The model asks where its fused kernel is to write."""

    head_size: int

    def _split_kv_cache(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        return kv_cache.transpose(1, 2).split(self.head_size, dim=-1)


class WindowImpl(_SplitsPages, ModelLayerImpl):
    """Also for the full layers of a checkpoint that has no indexer."""

    supports_fused_swa_decode = staticmethod(lambda: False)

    def __init__(
        self, heads: int, dim: int, scale: float, kv_heads: int, _: None, window: int | None, cache_dtype: str, *__: Any
    ) -> None:
        super().__init__(heads, dim, scale, kv_heads, cache_dtype, window, refused=_refused())


class SparseImpl(_SplitsPages, BlockSparseImpl):
    summary_cache: Any = None  # the model sets these two
    csa_ring: Any = None

    def __init__(
        self,
        heads: int,
        dim: int,
        scale: float,
        kv_heads: int,
        _: None,
        window: None,
        cache_dtype: str,
        *__: Any,
        sparse_config: Any,
        **___: Any,
    ) -> None:
        k, size = sparse_config.topk + 1, sparse_config.region_block_size  # with the token's own
        super().__init__(heads, dim, scale, kv_heads, cache_dtype, refused=_refused(), k=k, block_size=size)
        self.num_speculative_tokens = get_current_vllm_config().num_speculative_tokens
        self._index_heads = sparse_config.sparse_indexer_num_heads // sparse_config.index_tp_size  # of a KV head
        self._picker = BlockPicker(k, size, "relu", groups=kv_heads, last_blocks=1)

    def forward(  # type: ignore[override]
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: "SummaryStep | None",
        output: Tensor,
        *,
        dsa_proxy_query: Tensor,
        dsa_proxy_key: Tensor,
        dsa_proxy_weights: Tensor,
        dsa_proxy_z: Tensor,
        dsa_summary_updated: bool,
        defer_inactive_clear: bool,
        dsa_gate: Tensor,
    ) -> Tensor:
        """The index queries and their weights are `[tokens, kv_heads, heads padded to 8, ...]`."""
        if (step := attn_metadata) is None:  # vLLM measures its memory
            return output.zero_()
        tokens = step.num_actual_tokens
        if tokens < len(output):
            output[tokens:].zero_()  # as the model expects
        if not dsa_summary_updated:
            self._summarise(step, dsa_proxy_key[:tokens], dsa_proxy_z[:tokens])
        q, weights = (
            each[:tokens, :, : self._index_heads].flatten(1, 2) for each in (dsa_proxy_query, dsa_proxy_weights)
        )
        ids = self._picker(q, self.summary_cache.mean, step.picking.batch(), weights)
        self.attend(layer, query, step, output, blocks=self.blocks(ids)).mul_(dsa_gate[:tokens, :, None].sigmoid())
        return output

    def _summarise(self, step: "SummaryStep", keys: Tensor, gates: Tensor) -> None:
        if step.max_query_len > self.num_speculative_tokens + 1:
            self.summary_cache.update_prefill(keys, gates, *step.regions(), self.csa_ring)
            return
        batch, slots = step.picking.batch(), step.slot_mapping[: len(keys)]
        self.summary_cache.update_verify(keys, gates, slots, batch.query_offsets, batch.seq_lens, self.csa_ring)


@dataclass
class SummaryStep(PooledStep):
    regions: Deferred[tuple[Tensor, Tensor]]  # vLLM's list of the rows in each block, and each row's position


class SummaryBuilder(PooledBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SummaryStep:
        step = super().build(common_prefix_len, common_attn_metadata)
        picking, tokens = step.picking, step.num_actual_tokens

        def regions() -> tuple[Tensor, Tensor]:
            batch = picking.batch()
            offsets, positions = batch.query_offsets, pf.indices.positions(batch, tokens=tokens)
            owners = picking.owners()[0].clamp(max=len(batch.seq_lens) - 1)  # padding has no slots, and joins no block
            return build_prefill_groups(picking.slot_mapping[:tokens], positions, owners, offsets), positions

        return SummaryStep(**vars(step), regions=Deferred(regions, self.device))


class WindowBackend(PagefoldBackend):
    @staticmethod
    def get_impl_cls() -> type[PagefoldImpl]:
        return WindowImpl


class SparseBackend(PooledBackend):
    @staticmethod
    def get_impl_cls() -> type[PagefoldImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SummaryBuilder]:
        return SummaryBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """The summaries share a block with the pages."""
        return (KVCacheLayout.BLNHC,)


sparse_attention.Step5DSAAttentionBackend = SparseBackend
sparse_attention.Step5SplitKVFlashAttentionBackend = sparse_attention.Step5PrimsTSSWABackend = WindowBackend
