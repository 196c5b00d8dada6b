"""vLLM's backend for all attention but MLA, on the CPU and on GPUs. The names of all arguments are vLLM's."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

import pagefold as pf
from pagefold._contract.limits import MAX_VALUE_DIM
from pagefold.engines.vllm._pages import FP8_BY_NAME, CacheView, PageSupport, fp8_scale, leading
from pagefold.engines.vllm._planner import Planner
from pagefold.engines.vllm._refusals import REMEDY, refuse_mixed_causality


class PagefoldBackend(PageSupport, AttentionBackend):
    forward_includes_kv_cache_update = False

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
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_VALUE_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    supports_sink = supports_sliding_window = supports_mm_prefix = staticmethod(lambda: True)
    supports_non_causal = supports_per_head_quant_scales = staticmethod(lambda: True)


class _Kind(NamedTuple):
    """How the layers of one of vLLM's groups may differ. Those of a kind share a plan."""

    heads: int
    kv_heads: int
    dims: tuple[int, int]  # of keys and values
    dtype: torch.dtype
    cache_dtype: torch.dtype
    window: int | None
    sees_images: bool  # both ways
    window_limits_images: bool

    @staticmethod
    def of(layer: Any) -> "_Kind":
        return _Kind(
            layer.num_heads,
            layer.num_kv_heads,
            (layer.head_size, layer.head_size_v),
            layer.dtype,
            layer.impl.fp8_dtype or layer.dtype,
            layer.impl.window,
            layer.use_mm_prefix,
            layer.mm_prefix_clamp_sliding_window,
        )

    def mask(self, causal: bool) -> pf.Mask:
        lookahead = None if causal or self.window is None else self.window - 1
        back = 0 if self.window_limits_images else None
        return pf.Mask(causal, self.window, lookahead=lookahead, span_reach=(back, None))


@dataclass
class PagefoldMetadata:
    """All state is in fields, which are what vLLM's fast prefill copies."""

    num_actual_tokens: int
    slot_mapping: Tensor  # vLLM's cross attention writes to these
    causal: bool  # vLLM's DFlash drafter asks
    plans: dict[_Kind, pf.Plan]
    builder: "PagefoldBuilder"
    step: CommonAttentionMetadata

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

    @functools.cached_property
    def kinds(self) -> dict[str, _Kind]:
        """By layer name. Found at the first step, since vLLM's drafters add to `layer_names` after making a builder."""
        return {name: _Kind.of(self._layers[name]) for name in self.layer_names}

    @functools.cached_property
    def _planners(self) -> dict[_Kind, Planner]:
        return {kind: self._planner(kind) for kind in dict.fromkeys(self.kinds.values())}

    def _planner(self, kind: _Kind) -> Planner:
        shape = (1, self.kv_cache_spec.block_size, kind.kv_heads) if self._cached else (1, kind.kv_heads)
        k, v = (torch.empty((*shape, dim), dtype=kind.cache_dtype, device="meta") for dim in kind.dims)
        return Planner(self, kind.heads, kind.dtype, pf.Cache(k, v))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagefoldMetadata:
        """`common_prefix_len` is only a hint for cascade attention: the tables hold the shared pages too."""
        step = common_attn_metadata
        refuse_mixed_causality(step)
        causal = step.causal and self._cached  # an encoder sees both ways, whatever the step says
        return PagefoldMetadata(
            step.num_actual_tokens, step.slot_mapping, causal, self._plans(step, causal), self, step
        )

    def clear_image_spans(self, metadata: PagefoldMetadata) -> None:
        """For this step and all later ones: when a CUDA graph is replayed, the model's code does not run to say so."""
        if not self._spans_cleared:
            self._spans_cleared = True
            if any((metadata.mm_prefix_range or {}).values()):
                metadata.plans = self._plans(metadata.step, metadata.causal)

    def _plans(self, step: CommonAttentionMetadata, causal: bool) -> dict[_Kind, pf.Plan]:
        tokens, hints = step.num_actual_tokens, (step.max_query_len, step.max_seq_len)
        return {
            kind: planner.plan(tokens, self._batch(step, kind), kind.mask(causal), *hints)
            for kind, planner in self._planners.items()
        }

    def _batch(self, step: CommonAttentionMetadata, kind: _Kind) -> pf.Batch:
        offsets = step.query_start_loc
        if not self._cached:
            return pf.Batch(offsets, offsets.diff())
        # A clearing is meant for the full layers, which may share their metadata with windowed ones.
        sees_images = kind.sees_images and (kind.window_limits_images or not self._spans_cleared)
        table = leading(step.block_table_tensor, step.num_reqs)
        return pf.Batch(offsets, step.seq_lens, table, spans=_image_spans(step) if sees_images else None)


def _image_spans(step: CommonAttentionMetadata) -> Tensor | None:
    """vLLM's ranges include their ends."""
    ranges = step.mm_req_doc_ranges or {}
    width = max(map(len, ranges.values()), default=0)
    if not width:
        return None
    rows = [[(first, last + 1) for first, last in ranges.get(request, ())] for request in range(step.num_reqs)]
    padded = [row + [(0, 0)] * (width - len(row)) for row in rows]
    spans = torch.tensor(padded, dtype=torch.int32, device="cpu", pin_memory=step.seq_lens.is_cuda)
    return spans.to(step.seq_lens.device, non_blocking=True)


class PagefoldImpl(AttentionImpl):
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
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.window, self.sinks = kv_cache_dtype, sliding_window, sinks
        self.cached = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.fp8_dtype = FP8_BY_NAME.get(kv_cache_dtype) if self.cached else None
        self._softcap = logits_soft_cap or None  # 0 means none
        self._slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self._view = CacheView()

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
        if self._slopes is not None and self._slopes.device != query.device:
            self._slopes = self._slopes.to(query.device)
        if attn_metadata is None:  # a warm-up
            return output.zero_()
        tokens = attn_metadata.num_actual_tokens
        pf.attention(
            leading(query, tokens),
            self._cache(layer, kv_cache) if self.cached else pf.Cache(key, value),
            attn_metadata.plans[attn_metadata.builder.kinds[layer.layer_name]],
            scale=self.scale,
            sink_logits=self.sinks,
            softcap=self._softcap,
            alibi_slopes=self._slopes,
            out=leading(output, tokens),
        )
        return output

    def _cache(self, layer: Any, pages: Tensor) -> pf.Cache:
        """`pages` is `[pages, kv_heads, page_size, key and then value]`, with the strides of any of vLLM's layouts."""
        if cache := self._view.of(pages):
            return cache
        slots, scales = pages.transpose(1, 2), {}
        if self.fp8_dtype:
            shared_with = layer.kv_sharing_target_layer_name
            writer = layer if shared_with is None else get_forward_context().no_compile_layers[shared_with]
            slots = slots.view(self.fp8_dtype)
            scales = {"k_scale": fp8_scale(writer._k_scale), "v_scale": fp8_scale(writer._v_scale)}
        return self._view.keep(pages, pf.Cache(slots[..., : self.head_size], slots[..., self.head_size :], **scales))
