"""vLLM's backend for all attention but MLA, on the CPU and on GPUs. The names of all arguments are vLLM's."""

import copy
import functools
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

import pagefold as pf
from _pagefold_vllm import releases
from pagefold._contract.limits import MAX_LENGTH, MAX_VALUE_DIM
from pagefold.engines import _vllm_layouts as layouts
from pagefold.engines._tensors import fp8_scale, leading, spans_of
from pagefold.engines.vllm._deferred import Deferred
from pagefold.engines.vllm._kinds import Kind
from pagefold.engines.vllm._pages import FP8_BY_NAME, CacheView, PageSupport
from pagefold.engines.vllm._planner import Planner, graphs_have_spans
from pagefold.engines.vllm._refusals import REMEDY
from pagefold.engines.vllm._rehearsal import release
from pagefold.engines.vllm._shards import ShardPlanner, ShardPlans, parts_of

_FORMATS: dict[str, torch.dtype | str] = {**FP8_BY_NAME, **layouts.FORMATS}


class Nvfp4Spec(AttentionSpec):
    def slice_for_tp_transfer(self, cache: Tensor) -> dict[str, Tensor]:
        """Tells a connector where each KV head lies, for engines that share the heads among other numbers of ranks."""
        return dict(zip(("k_data", "k_scale", "v_data", "v_scale"), layouts.nvfp4_parts(cache), strict=True))


class PagefoldBackend(PageSupport, AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = [*PageSupport.supported_kv_cache_dtypes, *layouts.FORMATS]
    forward_includes_kv_cache_update = False
    prefers_head_major = False  # the plugin says, since vLLM asks for layouts without its configuration

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        """All. With None, in vLLM's order."""
        first = KVCacheLayout.LBHNC, KVCacheLayout.BLHNC
        return (*first, *(each for each in KVCacheLayout if each not in first)) if cls.prefers_head_major else None

    @staticmethod
    def get_name() -> str:
        return "PAGEFOLD"

    @staticmethod
    def get_impl_cls() -> type["PagefoldImpl"]:
        return PagefoldImpl

    @staticmethod
    def get_builder_cls() -> type["PagefoldBuilder"]:
        return PagefoldBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Makes room for the scales. Only a backend knows of them."""
        format = layouts.FORMATS.get(spec.kv_quant_mode.name.lower())
        if format is None or spec.state_content_bytes is not None:
            return spec
        rows, row_bytes = layouts.rows(format, spec.num_kv_heads, (spec.head_size, spec.head_size_v))
        spec = replace(spec, state_content_bytes=row_bytes, num_head_slots=None if rows == spec.num_kv_heads else rows)
        if format == "nvfp4" and releases.has(releases.SLICES_PAGES):
            return Nvfp4Spec(**{field.name: getattr(spec, field.name) for field in fields(spec) if field.init})
        return spec

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_VALUE_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= MAX_VALUE_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    supports_sink = supports_sliding_window = supports_mm_prefix = staticmethod(lambda: True)
    supports_non_causal = supports_rswa = supports_per_head_quant_scales = staticmethod(lambda: True)

    # A model that picks a DiffKV backend gets this one, and calls these. The width of values is read from its layers.
    is_supported_on_current_device = staticmethod(lambda **_: True)
    set_head_size_v = staticmethod(lambda _: None)


@dataclass
class PagefoldMetadata:
    """All state is in fields, which are what vLLM's fast prefill copies."""

    num_actual_tokens: int
    slot_mapping: Tensor  # vLLM's cross attention writes to these
    causal: bool | Tensor  # vLLM's DFlash drafter asks
    plans: dict[Kind, Deferred[pf.Plan | ShardPlans]]
    builder: "PagefoldBuilder"
    step: CommonAttentionMetadata

    def plan_of(self, layer: Any) -> pf.Plan | ShardPlans:
        return self.plans[self.builder.kinds[layer.layer_name]]()

    @property
    def mm_prefix_range(self) -> dict[int, list[tuple[int, int]]] | None:
        """Gemma 4 clears this, just before its layers run, for those that stay causal within an image."""
        return self.step.mm_req_doc_ranges

    @mm_prefix_range.setter
    def mm_prefix_range(self, ranges: None) -> None:
        if ranges is not None:
            raise ValueError(f"this model sets mm_prefix_range after the step was planned: {REMEDY}")
        self.builder.clear_image_spans(self)


class PagefoldBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layers = vllm_config.compilation_config.static_forward_context
        self._cached = self._layers[layer_names[0]].impl.cached
        self._spans_cleared = False
        # Under R-SWA a token sees its request's prompt, as sink tokens, and this window.
        self._rswa_window = vllm_config.model_config.rswa_window if self._cached else None
        self._prompt_lens: Tensor | None = None
        if self._rswa_window is not None:
            self._prompt_lens = torch.zeros(vllm_config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)
        # Neither image spans nor a shard's lengths follow from the buffers that a drafter advances.
        is_sharded = get_dcp_world_size_and_rank(self._cached and kv_cache_spec.dcp_sharded)[0] > 1
        has_spans = graphs_have_spans(vllm_config) and any(self._layers[name].use_mm_prefix for name in layer_names)
        self.supports_draft_decode_metadata_update = not (is_sharded or has_spans)
        release()

    @functools.cached_property
    def kinds(self) -> dict[str, Kind]:
        """By layer name. Found at the first step, since vLLM's drafters add to `layer_names` after making a builder."""
        return {name: self._layers[name].impl.kind(self._layers[name]) for name in self.layer_names}

    @functools.cached_property
    def _planners(self) -> dict[Kind, Planner | ShardPlanner]:
        return {kind: self._planner(kind) for kind in dict.fromkeys(self.kinds.values())}

    def _planner(self, kind: Kind) -> Planner | ShardPlanner:
        layers = [self._layers[name] for name in self.layer_names]
        if self._rswa_window is not None and (kind.window or not all(map(_is_plain_decoder, layers))):
            raise ValueError(f"this model has R-SWA beside another window, chunks or cross attention: {REMEDY}")
        world, rank = get_dcp_world_size_and_rank(kind.paged and self.kv_cache_spec.dcp_sharded)
        return kind.planner(self) if world == 1 else ShardPlanner(self, kind, layers, world, rank)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagefoldMetadata:
        """`common_prefix_len` is only a hint for cascade attention: the tables hold the shared pages too."""
        step = copy.copy(common_attn_metadata)  # vLLM goes on to change its fields for other groups
        if not self._cached:
            step.causal = False  # an encoder sees both ways, whatever the step says
        if self._prompt_lens is not None:
            _keep_prompt_lens(step, self._prompt_lens)
        return PagefoldMetadata(step.num_actual_tokens, step.slot_mapping, step.causal, self._plans(step), self, step)

    def update_draft_decode_metadata(self, metadata: PagefoldMetadata) -> None:
        """The lengths have grown in place."""
        for plan in metadata.plans.values():
            plan.forget()

    def clear_image_spans(self, metadata: PagefoldMetadata) -> None:
        """For this step and all later ones: when a CUDA graph is replayed, the model's code does not run to say so."""
        if not self._spans_cleared:
            self._spans_cleared = True
            if any((metadata.mm_prefix_range or {}).values()):
                metadata.plans = self._plans(metadata.step)

    def _plans(self, step: CommonAttentionMetadata) -> dict[Kind, Deferred[pf.Plan | ShardPlans]]:
        return {
            kind: Deferred(functools.partial(self._plan, step, kind), self.device, planner.ahead)
            for kind, planner in self._planners.items()
        }

    def _plan(self, step: CommonAttentionMetadata, kind: Kind) -> pf.Plan | ShardPlans:
        batch, hints = self._batch(step, kind), (step.max_query_len, step.max_seq_len)
        mask = kind.mask(batch.causal is None and step.causal)
        if self._rswa_window is not None:
            mask = replace(mask, window=self._rswa_window)
        plan = self._planners[kind].plan(step.num_actual_tokens, batch, mask, *hints)
        return kind.report(plan, step.max_query_len) if type(plan) is pf.Plan else plan

    def _batch(self, step: CommonAttentionMetadata, kind: Kind) -> pf.Batch:
        offsets = step.query_start_loc
        if not self._cached:
            return pf.Batch(offsets, offsets.diff())
        # A clearing is meant for the full layers, which may share their metadata with windowed ones.
        sees_images = kind.sees_images and (kind.window_limits_images or not self._spans_cleared)
        return pf.Batch(
            offsets,
            step.seq_lens,
            leading(step.block_table_tensor, step.num_reqs),
            spans=_image_spans(step) if sees_images else None,
            causal=leading(step.causal, step.num_reqs) if isinstance(step.causal, Tensor) else None,
            sink_tokens=None if self._prompt_lens is None else self._prompt_lens[: step.num_reqs],
        )


def _is_plain_decoder(layer: Any) -> bool:
    return layer.attn_type == AttentionType.DECODER and not hasattr(layer, "attention_chunk_size")


def _keep_prompt_lens(step: CommonAttentionMetadata, lasting: Tensor) -> None:
    """vLLM's are on the host or new at each step, so no graph may read them. They may lack the requests of padding."""
    if step.rswa_prefix_lens is None:  # a dummy run or a drafter, which sees all keys
        lasting.fill_(MAX_LENGTH)
    else:
        given = step.rswa_prefix_lens[: step.num_reqs]
        lasting[: len(given)].copy_(given, non_blocking=True)


def _image_spans(step: CommonAttentionMetadata) -> Tensor | None:
    ranges = step.mm_req_doc_ranges
    return spans_of([ranges.get(each, ()) for each in range(step.num_reqs)], step.seq_lens.device) if ranges else None


class PagefoldImpl(AttentionImpl):
    supports_dcp = can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | Tensor | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise ValueError(f"this model's attention has {', '.join(others)}, which pagefold does not: {REMEDY}")
        if kv_cache_dtype not in PagefoldBackend.supported_kv_cache_dtypes:  # vLLM asks none that a model has picked
            raise ValueError(f"pagefold has no kv_cache_dtype={kv_cache_dtype}: change the setting, or {REMEDY}")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.window, self.sinks = kv_cache_dtype, sliding_window, sinks
        self.cached = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.format = _FORMATS.get(kv_cache_dtype) if self.cached else None  # None is the model's dtype
        self.softcap = logits_soft_cap or None  # 0 means none
        self.slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self._view = CacheView()

    def kind(self, layer: Any) -> Kind:
        dims = layer.head_size, layer.head_size_v
        if isinstance(self.format, str):
            own_writer = hasattr(layer, "sink_len") and "cannot hold the sink keys that this model writes itself"
            if reason := own_writer or layouts.declines(self.format, dims):
                raise ValueError(f"kv_cache_dtype={self.kv_cache_dtype} {reason}: choose another, such as fp8")
        return Kind(
            layer.num_heads,
            layer.num_kv_heads,
            dims,
            layer.dtype,
            self.format or layer.dtype,
            paged=self.cached,
            window=self.window,
            sees_images=layer.use_mm_prefix,
            window_limits_images=layer.mm_prefix_clamp_sliding_window,
        )

    def kinds(self, layer: Any) -> tuple[Kind, ...]:
        kind = self.kind(layer)
        return parts_of(kind, self.dcp_world_size) if self.cached and self.dcp_world_size > 1 else (kind,)

    def unprofiled_elements(self, config: Any) -> int:
        """Over shards, the queries of all ranks' heads, their results, and the copy of those that is reduced."""
        rows = config.scheduler_config.max_num_batched_tokens * self.num_heads * self.dcp_world_size
        return 3 * rows * self.head_size if self.dcp_world_size > 1 else 0

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._view.forget()  # the scales may be other tensors now

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.cached and kv_cache.numel():  # it is empty while vLLM measures its memory
            tokens = slot_mapping.shape[0]
            pf.append(self._cache(layer, kv_cache), leading(key, tokens), leading(value, tokens), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PagefoldMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("output_scale is given, but pagefold does not quantise: switch fuse_attn_quant off")
        if self.slopes is not None and self.slopes.device != query.device:
            self.slopes = self.slopes.to(query.device)
        if attn_metadata is None:  # a warm-up
            return output.zero_()
        tokens = attn_metadata.num_actual_tokens
        q, out = leading(query, tokens), leading(output, tokens)
        cache = self._cache(layer, kv_cache) if self.cached else pf.Cache(key, value)
        plan = attn_metadata.plan_of(layer)
        if isinstance(plan, ShardPlans):
            plan.attend(q, cache, pf.Cache(key, value), self.sinks, out, scale=self.scale, softcap=self.softcap)
            return output
        pf.attention(
            q,
            cache,
            plan,
            scale=self.scale,
            sink_logits=self.sinks,
            softcap=self.softcap,
            alibi_slopes=self.slopes,
            out=out,
        )
        return output

    def _cache(self, layer: Any, pages: Tensor) -> pf.Cache:
        """Plain `pages` are `[pages, kv_heads, page_size, key and then value]`, with the strides of any layout."""
        if cache := self._view.of(pages):
            return cache
        scales = {}
        if self.format in (*FP8_BY_NAME.values(), "nvfp4"):
            shared_with = getattr(layer, "kv_sharing_target_layer_name", None)
            writer = layer if shared_with is None else get_forward_context().no_compile_layers[shared_with]
            scales = {"k_scale": fp8_scale(writer._k_scale), "v_scale": fp8_scale(writer._v_scale)}
        if isinstance(self.format, str):
            cache = layouts.cache_of(pages, self.format, self.num_kv_heads, self.kind(layer).dims, **scales)
        else:
            slots = pages.transpose(1, 2).view(self.format or pages.dtype)
            cache = pf.Cache(slots[..., : self.head_size], slots[..., self.head_size :], **scales)
        return self._view.keep(pages, cache)
