"""What the models share whose tokens each attend to some blocks of keys: the choice, and attention to the chosen."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

import pagefold as pf
from pagefold.engines.vllm._dense import PagefoldBackend, PagefoldBuilder, PagefoldMetadata
from pagefold.engines.vllm._model_layer import ModelLayerImpl
from pagefold.engines.vllm._pages import CacheView
from pagefold.engines.vllm._sparse import PagefoldSparseBuilder, SparseStep, picking_bytes


class BlockPicker:
    """For one layer's cache of index keys. The arguments are those of `top_blocks`."""

    def __init__(self, k: int, block_size: int, score: Literal["max", "relu"], **options: int) -> None:
        self._k, self._view = k, CacheView()
        # vLLM's own kernels multiply FP8 queries and keys in FP8 too.
        self._options: dict[str, Any] = {"block_size": block_size, "score": score, "fp8_arithmetic": True, **options}

    def __call__(self, q: Tensor, pages: Tensor, batch: pf.Batch, weights: Tensor | None = None) -> Tensor:
        """`pages` is `[pages, keys, dim]` or `[pages, keys, 1, dim]`, in the dtype of `q` or as its bytes."""
        if (cache := self._view.of(pages)) is None:
            cache = self._view.keep(pages, pf.Cache.latent(pages.view(q.dtype).flatten(2), q.shape[2]))
        return pf.indexer.top_blocks(q, cache, batch, self._k, weights=weights, **self._options)


class BlockSparseImpl(ModelLayerImpl):
    """A token has `k` blocks for each KV head, or with `tail` one list for all heads and its unfinished block."""

    def __init__(self, *shape: Any, refused: dict[str, object], k: int, block_size: int, tail: bool = False) -> None:
        super().__init__(*shape, refused=refused)
        self._lists, self._k, self._block_size, self._tail = 1 if tail else self.num_kv_heads, k, block_size, tail

    def blocks(self, ids: Tensor) -> pf.Blocks:
        return pf.Blocks(ids, self._block_size, tail=self._tail)

    def blank_choices(self, q: Tensor) -> dict[str, Any]:
        return {"blocks": self.blocks(q.new_full((len(q), self._lists, self._k), -1, dtype=torch.int32))}

    def unprofiled_elements(self, config: Any) -> int:
        """The largest step's queries, results and gates, and its scores and lists."""
        rows = 3 * config.scheduler_config.max_num_batched_tokens * self.num_heads * self.head_size
        return rows + picking_bytes(config, self._k, self._block_size, self._lists) // self._dtype.itemsize


@dataclass
class PooledStep(PagefoldMetadata):
    """For a layer whose pooled keys have pages beside its own. The models read the fields after `picking`."""

    picking: SparseStep
    max_query_len: int
    num_actual_reqs: int


class PooledBuilder(PagefoldBuilder):
    # The models pool with other kernels in a step that only decodes, so a graph of that can hold no other.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._picking = PagefoldSparseBuilder(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PooledStep:
        dense = super().build(common_prefix_len, common_attn_metadata)
        picking, step = self._picking.build(common_prefix_len, common_attn_metadata), dense.step
        return PooledStep(
            **vars(dense), picking=picking, max_query_len=step.max_query_len, num_actual_reqs=step.num_reqs
        )

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        super().update_draft_decode_metadata(metadata)
        self._picking.update_draft_decode_metadata(metadata.picking)


class PooledBackend(PagefoldBackend):
    @staticmethod
    def get_builder_cls() -> type[PooledBuilder]:
        return PooledBuilder
