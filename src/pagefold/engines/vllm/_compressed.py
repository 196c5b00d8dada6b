"""The backends of DeepSeek-V4's and V4.1's caches: a window of tokens, compressed entries, and compressors' states."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, CommonAttentionMetadata, MultipleOf
from vllm.v1.kv_cache_layout import KVCacheLayout

import pagefold as pf
from _pagefold_vllm import releases
from pagefold.compat.deepseek_v4 import get_compressed_slot_mapping
from pagefold.engines.vllm import _indexer
from pagefold.engines.vllm._deferred import Deferred
from pagefold.engines.vllm._pages import CacheView
from pagefold.engines.vllm._sparse import PagefoldSparseBuilder, SparseStep

HEAD = 512


def format_of(width: int) -> str:
    """By the last dimension of vLLM's pages."""
    layout = "_interleaved" if releases.has(releases.INTERLEAVES_SCALES) else ""
    packed = {584: "fp8_584", 528: f"fp8_528{layout}", 288: f"nvfp4_288{layout}", 132: _indexer.FORMAT}
    return "bfloat16" if width == HEAD else packed[width]


def cache_of(view: CacheView, pages: Tensor) -> pf.Cache:
    if cache := view.of(pages):
        return cache
    name, own = format_of(pages.shape[2]), pages[:]  # never `pages` itself, which a Cache would keep alive
    return view.keep(pages, pf.Cache.latent(own, HEAD) if name == "bfloat16" else pf.Cache.packed(own, name))


@dataclass
class WindowStep(SparseStep):
    """vLLM's writer of the window, and its Engram layers, read the fields after `rows`."""

    rows: Deferred[tuple[Tensor, Tensor]]  # each token's slots, and their count
    block_size: int
    query_start_loc: Tensor
    block_table: Tensor


class WindowBuilder(PagefoldSparseBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._window = vllm_config.compilation_config.static_forward_context[layer_names[0]].window_size
        # A graph is captured without `replay_start`, so it reads this.
        self._first_key = torch.zeros(
            vllm_config.scheduler_config.max_num_batched_tokens, dtype=torch.int32, device=device
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        replay_start: Tensor | None = None,
    ) -> WindowStep:
        """After a prefix hit V4.1 computes a request's window anew, and has no keys below its `replay_start`."""
        common, window, page_size = common_attn_metadata, self._window, self.kv_cache_spec.block_size
        is_block, longest = common.causal is False, common.max_query_len
        step = super().build(common_prefix_len, replace(common, causal=True) if is_block else common)
        if replay_start is not None:
            self._first_key[: len(replay_start)] = replay_start

        def rows() -> tuple[Tensor, Tensor]:
            batch, mask, width = step.batch(), pf.Mask(window=window), window
            first_key = self._first_key[: len(batch.seq_lens)]
            if is_block:  # of DSpark's drafts, which see one another and a window of cached keys
                first_key = (batch.seq_lens - batch.query_offsets.diff() - window).clamp(min=0)
                mask, width = pf.Mask(causal=False), window + longest
            batch = replace(batch, first_key=first_key)
            return pf.indices.window_slots(batch, mask, page_size, tokens=step.num_actual_tokens, width=width)

        stock = page_size, common.query_start_loc, common.block_table_tensor
        return WindowStep(*vars(step).values(), Deferred(rows, self.device), *stock)  # type: ignore[call-arg]

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        super().update_draft_decode_metadata(metadata)
        metadata.rows.forget()


@dataclass
class EntryStep(SparseStep):
    everything: Deferred[tuple[Tensor, Tensor]]  # each token's slots and their count, for layers without an indexer
    max_seq_len = sys.maxsize  # or in a short context vLLM would pick by itself


class EntryBuilder(PagefoldSparseBuilder):
    """For the entries that layers attend to, and those that indexers score."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> EntryStep:
        step, ratio = super().build(common_prefix_len, common_attn_metadata), self.kv_cache_spec.tokens_per_state
        page_size = self.kv_cache_spec.block_size // ratio

        def everything() -> tuple[Tensor, Tensor]:
            batch: Any = step.batch()
            width = batch.page_table.shape[1] * page_size
            picks = pf.indexer.all_entries(batch, page_size, ratio=ratio, tokens=step.num_actual_tokens, width=width)
            return picks[:2]

        return EntryStep(*vars(step).values(), Deferred(everything, self.device))  # type: ignore[call-arg]


class PairBuilder(EntryBuilder):
    """V4.1's entries stand for one token or two. Its own kernels write them, to the slots that this gives."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._slots = torch.empty(vllm_config.scheduler_config.max_num_batched_tokens, dtype=torch.int64, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> EntryStep:
        step, ratio = super().build(common_prefix_len, common_attn_metadata), self.kv_cache_spec.tokens_per_state
        if ratio > 1:  # not deferred, since piecewise graphs hold those kernels
            batch: Any = step.batch()
            requests = batch.query_offsets, batch.seq_lens, batch.page_table
            sizes = self.kv_cache_spec.block_size // ratio, ratio
            step.slot_mapping = get_compressed_slot_mapping(
                step.num_actual_tokens, step.slot_mapping, *requests, *sizes, out=self._slots
            )
        return step


class StateBuilder(PagefoldSparseBuilder):
    """For the values and gates that V4's compressors keep of recent tokens."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SparseStep:
        step = super().build(common_prefix_len, common_attn_metadata)

        def with_slots() -> pf.Batch:
            """A dummy run's requests have pages but no slots, and are to complete no entries."""
            batch = step.batch()
            return replace(batch, first_key=batch.seq_lens * (step.slot_mapping[batch.query_offsets[1:] - 1] < 0))

        return replace(step, batch=Deferred(with_slots, self.device))


class _Backend(AttentionBackend):
    builder: type[PagefoldSparseBuilder]
    tokens: int  # a page has a multiple of these. The models fix the sizes of all but their entries' pages

    is_sparse = staticmethod(lambda: True)

    @staticmethod
    def get_name() -> str:
        return "PAGEFOLD_SPARSE_MLA"

    @classmethod
    def get_builder_cls(cls) -> type[PagefoldSparseBuilder]:
        return cls.builder

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(cls.tokens)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Pages of many sizes share a block."""
        return KVCacheLayout.BLHNC, KVCacheLayout.BLNHC


class WindowBackend(_Backend):
    builder, tokens = WindowBuilder, 1


class StateBackend(_Backend):
    builder, tokens = StateBuilder, 1


class EntryBackend(_Backend):
    builder, tokens = EntryBuilder, 256


class PairBackend(_Backend):
    builder, tokens = PairBuilder, 64
