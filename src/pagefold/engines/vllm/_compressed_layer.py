"""What pagefold puts into vLLM's attention layers of DeepSeek-V4 and V4.1.

The layers keep their projections, norms and RoPE, and the fused kernels with which those end in the window's cache.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform

import pagefold as pf
from pagefold.engines._tensors import leading
from pagefold.engines.vllm._compressed import HEAD, WindowBackend, cache_of, format_of
from pagefold.engines.vllm._kinds import SparseKind
from pagefold.engines.vllm._pages import CacheView
from pagefold.engines.vllm._refusals import refuse_settings
from pagefold.engines.vllm._sparse import picking_bytes

_QUERY_HEADS = 8, 16, 32, 64, 128  # those that vLLM's kernel for the queries' RoPE is built for


def _refuse_settings(config: Any, page_unit: int) -> None:
    model, cache = config.model_config, config.cache_config
    is_odd_size = cache.user_specified_block_size and cache.block_size % page_unit
    present = {
        f"dtype={model.dtype}": model.dtype != torch.bfloat16,
        f"block_size={cache.block_size} (pass a multiple of {page_unit})": is_odd_size,
        "a GPU before sm_90": current_platform.is_cuda() and not current_platform.has_device_capability(90),
    }
    refuse_settings(config, present)


class CompressedLayer:
    """Comes before one of vLLM's layers among the bases of a class, which names the backend of its entries."""

    swa_backend_cls, softcap = WindowBackend, None

    def __init__(self: Any, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        _refuse_settings(vllm_config, self.backend_cls.tokens)
        self._is_plain = vllm_config.cache_config.cache_dtype == "bfloat16"
        super().__init__(vllm_config, *arguments, **options)  # type: ignore[call-arg]
        self._views = CacheView(), CacheView()
        if self.indexer is not None:
            self.indexer.k_cache.get_attn_backend = self.get_attn_backend

    def entries_owner(self) -> Any:
        """The layer whose entries this one attends to, if any."""
        raise NotImplementedError

    def _uses_fp8_ds_mla_layout(self) -> bool:
        return not self._is_plain

    def get_padded_num_q_heads(self, num_heads: int) -> int:
        """Only the writer of a packed window pads the queries."""
        return num_heads if self._is_plain else next((each for each in _QUERY_HEADS if each >= num_heads), num_heads)

    def forward_mqa(self: Any, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        if (steps := get_forward_context().attn_metadata) is None:  # vLLM measures its memory
            output.zero_()
            return
        window = steps[self.swa_cache_layer.prefix]
        keys = [pf.Selection(cache_of(self._views[0], self.swa_cache_layer.kv_cache), *window.rows())]
        if (owner := self.entries_owner()) is not None:
            step, entries = steps[owner.prefix], cache_of(self._views[1], owner.kv_cache)
            if self.compress_ratio == 128:
                keys.append(pf.Selection(entries, *step.everything()))
            else:
                keys.append(step.select(entries, self.topk_indices_buffer))
        tokens = window.num_actual_tokens
        pf.sparse_attention(
            leading(q, tokens), *keys, scale=self.scale, sink_logits=self.attn_sink, out=leading(output, tokens)
        )

    def kinds(self: Any, layer: Any) -> tuple[SparseKind]:
        window = self.swa_cache_layer
        # V4 has one packed format, and so lacks these attributes.
        widths = [getattr(self, f"{each}_bytes_per_token", 584) for each in ("swa", "compressed")]
        names = [format_of(HEAD if self._is_plain else width) for width in widths]
        caches = [(names[0], window.block_size)]
        if (owner := self.entries_owner()) is not None:
            caches.append((names[1], window.cache_config.block_size // owner.compress_ratio))
        return (SparseKind(self.padded_heads, (HEAD, HEAD), torch.bfloat16, tuple(caches)),)

    def unprofiled_elements(self: Any, config: Any) -> int:
        """The largest step's rotated queries, its rows of the window, and its scores and picks."""
        tokens, picking = config.scheduler_config.max_num_batched_tokens, 0
        if self.entries_owner() is not None:
            # The rows of all entries last through a step, beside any indexer's.
            whole = config.model_config.max_model_len // 128 if self.compress_ratio > 2 else 0
            picking = picking_bytes(config, self.topk_indices_buffer.shape[1] + whole, self.compress_ratio)
        return int(tokens * (self.padded_heads * HEAD + 2 * self.window_size) + picking // 2)
