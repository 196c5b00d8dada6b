"""vLLM's MLA backend: absorbed attention over the latent pages. vLLM expands long prefills for `MLAPrefillBackend`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

import pagefold as pf
from pagefold.engines._tensors import fp8_scale, leading, parts_of
from pagefold.engines.vllm._deferred import Deferred
from pagefold.engines.vllm._kinds import Kind
from pagefold.engines.vllm._pages import FP8_BY_NAME, CacheView, PageSupport
from pagefold.engines.vllm._refusals import REMEDY, refuse_mixed_causality, refuse_sharding
from pagefold.engines.vllm._rehearsal import release

_LONG_JOIN = 2**23  # elements


class PagefoldMLABackend(PageSupport, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "PAGEFOLD_MLA"

    @staticmethod
    def get_impl_cls() -> type["PagefoldMLAImpl"]:
        return PagefoldMLAImpl

    @staticmethod
    def get_builder_cls() -> type["PagefoldMLABuilder"]:
        return PagefoldMLABuilder


@dataclass
class _AbsorbedRequests(MLACommonDecodeMetadata):
    plan: Deferred[pf.Plan]


class PagefoldMLABuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Requests with up to this many new tokens are absorbed. docs/internals/mla.md has the costs of the two forms.
    reorder_batch_threshold = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        release()
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        fp8_dtype = layer.impl.fp8_dtype
        if fp8_dtype == torch.float8_e5m2 and not isinstance(layer, MLAAttention):  # such as Kimi K3's
            raise ValueError("kv_cache_dtype=fp8_e5m2, but this model writes its latents itself, as e4m3: use fp8_e4m3")
        invariant, sharded = envs.VLLM_BATCH_INVARIANT, self.dcp_world_size > 1
        if sharded:
            # vLLM then absorbs single tokens alone, and expands the rest by host lengths, which drafts leave inexact.
            refuse_sharding({"VLLM_BATCH_INVARIANT": invariant, "drafts under MLA": vllm_config.speculative_config})
        elif invariant or (fp8_dtype and device.type == "cpu"):
            # The two forms round differently, and on the CPU vLLM cannot gather FP8 latents to expand them.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        self._kind = layer.impl.absorbed_kind(self.dcp_world_size)
        self._planner = self._kind.planner(self)
        self._mask = pf.Mask(causal=not sharded)  # a single token sees all of a shard, be that empty
        self.supports_draft_decode_metadata_update = not sharded

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        """vLLM's builder would drop what is refused here."""
        refuse_mixed_causality(common_attn_metadata)
        if any((common_attn_metadata.mm_req_doc_ranges or {}).values()):
            raise ValueError(f"this model's images are seen both ways, but pagefold's MLA is causal: {REMEDY}")
        return super().build(common_prefix_len, common_attn_metadata, fast_build)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The lengths have grown in place."""
        metadata.decode.plan.forget()

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> _AbsorbedRequests:
        def plan() -> pf.Plan:
            batch = pf.Batch(query_start_loc_device, seq_lens_device, block_table_tensor)
            made = self._planner.plan(num_decode_tokens, batch, self._mask, max_query_len, max_seq_len)
            return self._kind.report(made, max_query_len)

        common = block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device
        return _AbsorbedRequests(*common, Deferred(plan, self.device))  # type: ignore[call-arg]


class PagefoldMLAImpl(MLACommonImpl):
    supports_pcp, softcap = False, None
    supports_dcp = can_return_lse_for_decode = True

    def __init__(self, **arguments: Any) -> None:
        for name in ("sliding_window", "alibi_slopes", "logits_soft_cap"):  # which vLLM's prefill would drop
            if arguments[name] is not None:
                raise ValueError(f"{name}={arguments[name]} in an MLA layer, where pagefold has none: {REMEDY}")
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self.fp8_dtype = FP8_BY_NAME.get(self.kv_cache_dtype)
        self._dtype = get_current_vllm_config().model_config.dtype
        self._view, self._parts = CacheView(), CacheView()

    def absorbed_kind(self, world: int) -> Kind:
        """A shard is attended by the heads of all `world` ranks."""
        dims, cache_dtype = (self.head_size, self.kv_lora_rank), self.fp8_dtype or self._dtype
        return Kind(self.num_heads * world, 1, dims, self._dtype, cache_dtype, latent=True)

    def kinds(self, layer: Any) -> tuple[Kind, ...]:
        dims = self.qk_head_dim, self.v_head_dim
        expanded = Kind(self.num_heads, self.num_heads, dims, self._dtype, self._dtype, paged=False)
        return self.absorbed_kind(self.dcp_world_size), *(() if envs.VLLM_BATCH_INVARIANT else (expanded,))

    def unprofiled_elements(self, config: Any) -> int:
        """By how much an absorbed step's queries, their copy and its results pass the expansion that vLLM counts."""
        absorbed = config.scheduler_config.max_num_batched_tokens * (self.head_size + 2 * self.kv_lora_rank)
        keys = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
        return self.num_heads * max(0, absorbed - keys * (self.qk_nope_head_dim + self.v_head_dim))

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        for view in (self._view, self._parts):
            view.forget()  # the scale may be another tensor now

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        if not kv_cache.numel():  # it is empty while vLLM measures its memory
            return None
        slots, cache = slot_mapping.flatten(), self._cache(kv_cache, k_scale)
        tokens = slots.shape[0]
        latents = leading(kv_c_normed, tokens).unsqueeze(1)
        if not k_pe.shape[-1]:
            return pf.append(cache, latents, None, slots)
        parts = self._parts.of(kv_cache) or self._parts.keep(
            kv_cache, parts_of(cache.k, self.kv_lora_rank, cache.k_scale)
        )
        return pf.append(parts, latents, leading(k_pe, tokens), slots)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        # An FP8 cache arrives as a new view at each call.
        cache = self._cache(layer.kv_cache if self.fp8_dtype else kv_c_and_k_pe_cache, layer._k_scale)
        plan = attn_metadata.decode.plan()
        if self.dcp_world_size > 1:  # vLLM folds the ranks' results
            return pf.attention(q, cache, plan, scale=self.scale, return_lse=True)
        return pf.attention(q, cache, plan, scale=self.scale), None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """Prompts without a context attend straight into `output`, where vLLM would copy their result."""
        prefill = attn_metadata.prefill
        if prefill.chunked_context is not None or output_scale is not None or prefill.q_data_type != q.dtype:
            given = q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output, output_scale
            return super().forward_mha(*given)
        widths = self.qk_nope_head_dim, self.v_head_dim
        k_nope, v = self.kv_b_proj(kv_c_normed)[0].view(-1, self.num_heads, sum(widths)).split_with_sizes(widths, 2)
        k, out = self._concat_k_nope_k_pe(k_nope, k_pe), output.view(-1, self.num_heads, self.v_head_dim)
        prefill.prefill_backend.run_prefill_new_tokens(q, k, v, False, out)
        return None

    def _concat_k_nope_k_pe(self, k_nope: Tensor, k_pe: Tensor) -> Tensor:
        """vLLM's takes two slow copies. `append` is quicker than `cat` on the GPU, but slower on the host."""
        if not k_pe.shape[-1]:
            return k_nope
        tokens, heads, width = k_nope.shape
        k_pe = k_pe.to(k_nope.dtype).expand(tokens, heads, -1)
        if not k_nope.is_cuda or k_nope.numel() < _LONG_JOIN:
            return torch.cat([k_nope, k_pe], 2)
        joined = k_nope.new_empty((tokens, heads, width + k_pe.shape[2]))
        pf.append(parts_of(joined, width), k_nope, k_pe, torch.arange(tokens, device=joined.device))
        return joined

    def _cache(self, pages: Tensor, scale: Tensor) -> pf.Cache:
        """`pages` is `[pages, page_size, latent and then rotated key]`."""
        if cache := self._view.of(pages):
            return cache
        latents = pages.view(self.fp8_dtype or pages.dtype)  # never `pages` itself, which a Cache would keep alive
        kv_scale = fp8_scale(scale) if self.fp8_dtype else None
        return self._view.keep(pages, pf.Cache.latent(latents, self.kv_lora_rank, kv_scale=kv_scale))
