"""vLLM's DeepSeek-V3.2 and GLM-5, with pagefold's indexer, which importing this puts in place.

The plugin registers the two models under this module's name, so that vLLM imports it just before it builds one.
"""

from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.models.deepseek_v32 import DeepseekV32ForCausalLM, GlmMoeDsaForCausalLM, attention
from vllm.models.deepseek_v32.common import kernels
from vllm.platforms import current_platform

from _pagefold_vllm import releases
from pagefold.engines.vllm._indexer import PagefoldIndexerBackend, Picker
from pagefold.engines.vllm._refusals import REMEDY

__all__ = ["DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"]


@SparseAttnIndexer.register_oot
class PagefoldIndexer(SparseAttnIndexer):
    topk_backend = logits_dtype = None  # the CUDA model reads these, for `_fused_models_indexer` to ignore

    def __init__(
        self,
        k_cache: Any,
        quant_block_size: int,
        scale_fmt: str,
        topk_tokens: int,
        head_dim: int,
        max_model_len: int,
        max_total_seq_len: int,
        topk_indices_buffer: Tensor,
        **options: Any,
    ) -> None:
        CustomOp.__init__(self)  # vLLM's own asks for DeepGEMM
        config = get_current_vllm_config()
        if options:
            raise ValueError(f"this model's indexer has {', '.join(options)}, which pagefold's lacks: {REMEDY}")
        if config.compilation_config.mode:  # a compiler would not see that attention reads the picks
            raise ValueError(
                "pagefold serves sparse MLA uncompiled, as vLLM does by default: leave VLLM_USE_BREAKABLE_CUDAGRAPH "
                "unset, or set the compilation mode to NONE"
            )
        k_cache.picker = Picker(config, head_dim, topk_tokens)
        k_cache.get_attn_backend = lambda: PagefoldIndexerBackend
        self.k_cache, self.topk_indices_buffer = k_cache, topk_indices_buffer

    def forward(self, hidden_states: Tensor, q_quant: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        _pick(self.k_cache.prefix, q_quant, weights, k, self.topk_indices_buffer)
        return self.topk_indices_buffer


@eager_break_during_capture
def _pick(name: str, q: Tensor, weights: Tensor, keys: Tensor | None, out: Tensor) -> None:
    context = get_forward_context()
    steps, layer = context.attn_metadata, context.no_compile_layers[name]
    if steps is not None:  # vLLM measures its memory without
        layer.picker(q, weights, keys, layer.kv_cache, (steps[0] if isinstance(steps, list) else steps)[name], out)


def _fused_models_indexer(
    hidden_states: Tensor,
    k_cache_prefix: str,
    kv_cache: Tensor,
    q_quant: Tensor,
    q_scale: None,
    k: None,
    weights: Tensor,
    *rest: Any,
    **_: Any,
) -> None:
    """The CUDA model calls this past the operator, with its keys already cached. The last of `rest` is its buffer."""
    _pick(k_cache_prefix, q_quant, weights, None, rest[-1])


attention.sparse_attn_indexer = _fused_models_indexer
if releases.has(releases.PACKS_INDEXER_SCALES):
    kernels.mqa_logits_use_mx_scales = lambda: False
if current_platform.is_cpu():  # where vLLM cannot quantise the indexer's queries, and pagefold need not
    deepseek_v2.per_token_group_quant_fp8 = lambda q, *_, **__: (q, q.new_ones(len(q)))
