"""Tells SGLang's MLA layers what the backend takes, and which of their two forms a step should use."""

from typing import Any

from sglang.srt.models.deepseek_common import attention_backend_handler as forms
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS as TAKE_PARTS

from _pagefold_sglang import NAME

# For each head, expanding a key takes 2 x 512 x 256 operations, and spares each query that sees it 2 x 768. The rest
# is for the expanded keys' way through memory.
_QUERIES_FOR_A_KEY = 256
_scaled_queries = False


def join(model: Any) -> None:
    """`model` is a `ModelConfig`. SGLang applies `llama_4_scaling` only to queries whose two parts it has joined."""
    global _scaled_queries
    _scaled_queries |= getattr(model.hf_text_config, "llama_4_scaling", None) is not None
    TAKE_PARTS[:] = [name for name in TAKE_PARTS if name != NAME] + [NAME] * (not _scaled_queries)
    forms.AttentionBackendRegistry.register(NAME, _form)


def _form(layer: Any, batch: Any) -> Any:
    """Triton's rule expands no cached key. FlashAttention's expands long prefixes, by kernels that need a GPU."""
    if batch.forward_mode.is_extend_without_speculative() and batch.seq_lens.is_cuda:
        requests = zip(batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu, strict=True)
        if sum((new - _QUERIES_FOR_A_KEY) * cached for new, cached in requests) > 0:
            return forms.handle_attention_fa3(layer, batch)
    return forms.handle_attention_triton(layer, batch)
