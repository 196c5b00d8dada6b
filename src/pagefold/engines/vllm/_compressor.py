"""DeepSeek-V4's compressor in vLLM, which writes a layer's entries or its indexer's keys."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

import pagefold as pf
from pagefold.engines._tensors import leading
from pagefold.engines.vllm._compressed import StateBackend, cache_of
from pagefold.engines.vllm._pages import CacheView


class Compressor:
    """Stands for the `forward` of vLLM's `module`, whose weights it uses."""

    def __init__(self, module: Any) -> None:
        self._module, self._states, self._entries = module, CacheView(), CacheView()
        module.state_cache.get_attn_backend = lambda: StateBackend
        module.norm.float()  # as the entries are, before the weight is loaded

    def __call__(self, projected: Tensor, positions: Tensor, rotary: Any) -> None:
        """`projected` is float32, and has each token's values and then its gates."""
        module, context = self._module, get_forward_context()
        if (steps := context.attn_metadata) is None:
            return
        step, pages, dim = steps[module.state_cache.prefix], module.state_cache.kv_cache, module.head_dim
        if not (state := self._states.of(pages)):  # a page's values, and then its gates
            state = self._states.keep(pages, pf.Cache(*pages.view(len(pages), 2, pages.shape[1], -1, dim).unbind(1)))
        values, gates = leading(projected, len(step.slot_mapping)).unflatten(1, (2, -1, dim)).unbind(1)
        pf.append(state, values, gates, step.slot_mapping)

        cache = cache_of(self._entries, context.no_compile_layers[module.k_cache_prefix].kv_cache)
        table = steps[module.k_cache_prefix].batch().page_table
        sizes = {"ratio": module.compress_ratio, "tokens": step.num_actual_tokens}
        new = pf.compress(state, step.batch(), table, cache.k.shape[1], **sizes, bias=module.ape)
        normed = torch.nn.functional.rms_norm(new.values, (dim,), module.norm.weight, module.rms_norm_eps)
        keys = (normed.to(cache.k.dtype) if cache.k.is_floating_point() else normed).unsqueeze(1)
        rope = pf.Rotary(rotary.cos_sin_cache, new.positions, interleaved=True, last=True)
        pf.append(cache, keys, None, new.slots, rotary=rope)
