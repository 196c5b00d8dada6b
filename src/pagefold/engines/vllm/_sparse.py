"""vLLM's sparse MLA backend: every token, of a prompt too, attends absorbed to the keys that the indexer picked."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

import pagefold as pf
from pagefold._contract.formats import PLAIN
from pagefold.compat.deepseek_v4 import compute_global_topk_indices_and_lens
from pagefold.engines._tensors import leading
from pagefold.engines.vllm._deferred import Deferred
from pagefold.engines.vllm._kinds import Kind, SparseKind
from pagefold.engines.vllm._mla import PagefoldMLAImpl
from pagefold.engines.vllm._pages import PageSupport
from pagefold.engines.vllm._planner import graph_tokens, within_table
from pagefold.engines.vllm._refusals import REMEDY
from pagefold.engines.vllm._rehearsal import release
from pagefold.indexer._run import _SCORES_AT_ONCE

_PACKED, _FORMAT = "fp8_ds_mla", "fp8_656"
# The latest indexer's slots and their counts, for the next layer that attends. Any after it translate vLLM's buffer,
# which a drafter may have changed.
_offered: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}


class PagefoldSparseBackend(PageSupport, MLACommonBackend):
    # Not e5m2: on CUDA the model writes its latents itself, as e4m3.
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", _PACKED]
    supports_batch_invariance = staticmethod(lambda: False)
    is_sparse = staticmethod(lambda: True)

    @staticmethod
    def get_name() -> str:
        return "PAGEFOLD_SPARSE_MLA"

    @staticmethod
    def get_impl_cls() -> type["PagefoldSparseImpl"]:
        return PagefoldSparseImpl

    @staticmethod
    def get_builder_cls() -> type["PagefoldSparseBuilder"]:
        return PagefoldSparseBuilder


@dataclass
class SparseStep:
    """For the indexers and the attention of one cache group. vLLM's layer reads the fields up to `batch`."""

    num_actual_tokens: int
    num_decode_tokens: int  # those that it absorbs: all
    num_decodes: int
    batch: Deferred[pf.Batch]
    owners: Deferred[tuple[Tensor, Tensor]]  # each token's request, and whether it has one
    slot_mapping: Tensor
    longest: tuple[int, int] | None  # the most new tokens and keys of a request, unless longer ones may come
    plans: dict[Kind, pf.Plan]
    num_prefills = 0
    prefill = decode = shardq = None

    def offer(self, cache: pf.Cache, picks: Tensor, slots: Tensor, lens: Tensor) -> None:
        """`slots` are `picks` in an indexer's `cache`. They spare a launch to a layer whose cache is paged alike."""
        _offered.clear()
        _offered[self._paging(cache, picks)] = slots, lens

    def select(self, cache: pf.Cache, picks: Tensor) -> pf.Selection:
        """`picks` numbers each token's entries within its request, and ends in -1. `cache` is of this group."""
        offered = _offered.get(self._paging(cache, picks))
        _offered.clear()
        if offered is not None:
            return pf.Selection(cache, *offered)
        requests, real = self.owners()
        table: Any = self.batch().page_table
        rows = picks[: self.num_actual_tokens]
        return pf.Selection(cache, *compute_global_topk_indices_and_lens(rows, requests, table, cache.k.shape[1], real))

    def plan_if_all_picked(self, kind: Kind, cache: pf.Cache, k: int) -> pf.Plan | None:
        """A causal plan, if no request can have more than `k` keys. It stands in for `select`."""
        if self.longest is None or self.longest[1] > k:
            return None
        _offered.clear()
        if kind not in self.plans:
            q = kind.queries(self.num_actual_tokens)
            made = pf.plan(q, cache, self.batch(), max_query_len=self.longest[0], max_seq_len=self.longest[1])
            self.plans[kind] = kind.report(made, self.longest[0])
        return self.plans[kind]

    def _paging(self, cache: pf.Cache, picks: Tensor) -> tuple[int, ...]:
        table: Any = self.batch().page_table
        return picks.data_ptr(), self.num_actual_tokens, table.data_ptr(), cache.k.shape[1]


def picking_bytes(config: Any, k: int, ratio: int = 1, lists: int = 1) -> int:
    """Of the indexer's scores and picks in the largest step, with that many `lists` for each token."""
    tokens = config.scheduler_config.max_num_batched_tokens * lists
    scores = min(tokens * config.model_config.max_model_len // ratio, _SCORES_AT_ONCE["cuda"])
    return int(8 * (scores + tokens * k))  # a score has a spare, and a pick its slot


class PagefoldSparseBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        release()
        self._graph_tokens = graph_tokens(self)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SparseStep:
        step, device, page_size = common_attn_metadata, self.device, self.kv_cache_spec.block_size
        if step.causal is not True or any((step.mm_req_doc_ranges or {}).values()):
            raise ValueError(f"this model's tokens see later ones, but pagefold's indexer is causal: {REMEDY}")
        offsets, lens, table = step.query_start_loc, step.seq_lens, step.block_table_tensor
        tokens, longest = step.num_actual_tokens, (step.max_query_len, step.max_seq_len)
        # A drafter or a graph may find longer requests in the same buffers.
        may_grow = longest[0] <= 1 or tokens <= self._graph_tokens

        def batch() -> pf.Batch:
            whole = within_table(pf.Batch(offsets, lens, table), page_size, self.vllm_config, tokens, *longest)
            if may_grow:
                return whole
            # The indexer scores fewer tokens at once if the table is wide.
            return pf.Batch(offsets, whole.seq_lens, table[:, : max(-(-longest[1] // page_size), 1)])

        def owners() -> tuple[Tensor, Tensor]:
            rows = torch.arange(tokens, dtype=offsets.dtype, device=device)
            requests = torch.searchsorted(offsets[1:], rows, right=True, out_int32=True)
            return requests, requests < len(lens)

        deferred = Deferred(batch, device), Deferred(owners, device)
        return SparseStep(
            tokens, tokens, step.num_reqs, *deferred, step.slot_mapping, None if may_grow else longest, {}
        )

    def update_draft_decode_metadata(self, metadata: SparseStep) -> None:
        """The lengths have grown in place."""
        metadata.batch.forget()


class PagefoldSparseImpl(PagefoldMLAImpl):
    is_sparse, supports_dense_mha_prefill = True, False
    supports_dcp = can_return_lse_for_decode = False

    def __init__(self, topk_indices_buffer: Tensor, index_group_builder: object = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._picks = topk_indices_buffer.fill_(-1)  # a dummy run may read rows that no indexer has written
        self._cache_config = get_current_vllm_config().cache_config  # whose page size is not yet settled
        # For steps in which every key is picked. Over a packed cache, Hopper has only the sparse kernel.
        self._dense = None if self.kv_cache_dtype == _PACKED else self.absorbed_kind(1)

    def record_logical_topk_ready(self) -> None:
        """The indexer ran on this stream."""

    def kinds(self, layer: Any) -> tuple[Any, ...]:
        name = _FORMAT if self.kv_cache_dtype == _PACKED else PLAIN[self.fp8_dtype or self._dtype].name
        caches = ((name, self._cache_config.block_size),)
        sparse = SparseKind(self.num_heads, (self.head_size, self.kv_lora_rank), self._dtype, caches)
        return (sparse,) if self._dense is None else (self._dense, sparse)

    def unprofiled_elements(self, config: Any) -> int:
        """The largest step's queries, slots and results, or else what its indexer takes before them."""
        tokens, size = config.scheduler_config.max_num_batched_tokens, self._dtype.itemsize
        token = self.num_heads * (self.head_size + 2 * self.kv_lora_rank) + self._picks[0].nbytes // size
        return int(max(tokens * token, picking_bytes(config, self._picks.shape[1]) // size))

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if self.kv_cache_dtype != _PACKED or not kv_cache.numel():
            return super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale)
        slots, rows = slot_mapping.flatten(), torch.cat([kv_c_normed.unsqueeze(1), k_pe], 2)
        return pf.append(self._cache(kv_cache, k_scale), leading(rows, len(slots)), None, slots)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        # A layer without an indexer reuses an earlier one's picks. A drafter's indexer is handed the target's buffer.
        picks = self._picks if layer.indexer is None else layer.indexer.topk_indices_buffer
        cache = self._cache(layer.kv_cache, layer._k_scale)
        k = getattr(layer.indexer, "topk_tokens", picks.shape[1])  # GLM-5.3's buffer has spare columns
        if self._dense and (plan := attn_metadata.plan_if_all_picked(self._dense, cache, k)):
            return pf.attention(q, cache, plan, scale=self.scale), None
        return pf.sparse_attention(q, attn_metadata.select(cache, picks), scale=self.scale), None

    def _cache(self, pages: Tensor, scale: Tensor) -> pf.Cache:
        if self.kv_cache_dtype != _PACKED:
            return super()._cache(pages, scale)
        return self._view.of(pages) or self._view.keep(pages, pf.Cache.packed(pages.view(torch.uint8), _FORMAT))
