"""vLLM's Inkling, whose relative logits become a `Bias` by distance. Importing this puts the layer in place."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.models.inkling.nvidia import attention, model
from vllm.models.inkling.nvidia.model import InklingForCausalLM, InklingForConditionalGeneration

import pagefold as pf
from pagefold.engines._tensors import leading
from pagefold.engines.vllm._dense import PagefoldBackend
from pagefold.engines.vllm._model_layer import ModelLayerImpl

__all__ = ["InklingForCausalLM", "InklingForConditionalGeneration"]


class InklingImpl(ModelLayerImpl):
    fp8_names = ()

    def __init__(self, layer: Any) -> None:
        shape = layer.num_heads, layer.head_dim, layer.scaling, layer.num_kv_heads
        super().__init__(*shape, layer.kv_cache_dtype, layer.local_extent)
        self._extent = layer.rel_extent

    def blank_choices(self, q: Tensor) -> dict[str, Any]:
        return {"bias": pf.Bias(q.new_zeros(*q.shape[:2], self._extent), "distance")}

    def unprofiled_elements(self, config: Any) -> int:
        """The largest step's normalised queries, and their relative logits."""
        return config.scheduler_config.max_num_batched_tokens * self.num_heads * (self.head_size + self._extent)


class PagefoldInklingAttention(attention.InklingAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.impl, self.layer_name = InklingImpl(self), self.prefix

    def get_attn_backend(self) -> type[PagefoldBackend]:
        return PagefoldBackend

    @eager_break_during_capture
    def _attention(self, q: Tensor, rel_logits: Tensor, output: Tensor) -> None:
        step = get_forward_context().attn_metadata[self.prefix]
        bias = pf.Bias(leading(rel_logits, step.num_actual_tokens), "distance")
        self.impl.attend(self, q, step, output, bias=bias)


model.InklingAttention = PagefoldInklingAttention
attention._INKLING_FA4_REL_ATTENTION_KERNEL = SimpleNamespace(register_warmup=lambda: None)  # or vLLM compiles it
