"""The indexer of vLLM's sparse MLA layers: the backend of its cache, and the picking of each token's keys."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend

import pagefold as pf
from pagefold.engines.vllm._pages import CacheView, PageSupport, leading
from pagefold.engines.vllm._refusals import REMEDY
from pagefold.engines.vllm._sparse import PagefoldSparseBuilder, SparseStep

_HEAD, _FORMAT = 128, "fp8_132"
_SCORE_BYTES = 2**28  # the most that `top_k` takes


class PagefoldIndexerBackend(PageSupport, AttentionBackend):
    """Of a cache that no layer attends to."""

    is_sparse = staticmethod(lambda: True)

    @staticmethod
    def get_name() -> str:
        return "PAGEFOLD_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[PagefoldSparseBuilder]:
        return PagefoldSparseBuilder


class Picker:
    """For one layer."""

    def __init__(self, config: Any, head_dim: int, k: int) -> None:
        attention = config.attention_config
        if head_dim != _HEAD:
            raise ValueError(f"index_head_dim={head_dim}, but pagefold's FP8 indexer has heads of {_HEAD}: {REMEDY}")
        if (dtype := attention.indexer_kv_dtype) not in ("auto", "fp8"):
            raise ValueError(f"indexer_kv_dtype={dtype}, but this model's indexer caches FP8: leave it out")
        if attention.hisparse_config is not None:
            raise ValueError(f"hisparse_config is set, but pagefold reads no pages from the host: drop it, or {REMEDY}")
        self._k, self._view = k, CacheView()

    def __call__(
        self, q: Tensor, weights: Tensor, keys: Tensor | None, pages: Tensor, step: SparseStep, out: Tensor
    ) -> None:
        """Caches any `keys`, and writes the picked positions to `out`, whose rows end in -1."""
        cache = self._view.of(pages) or self._view.keep(pages, pf.Cache.packed(pages.view(torch.uint8), _FORMAT))
        if keys is not None:
            pf.append(cache, leading(keys, len(step.slot_mapping)).unsqueeze(1), None, step.slot_mapping)
        tokens = step.num_actual_tokens
        picks = pf.indexer.top_k(leading(q, tokens), leading(weights, tokens), cache, step.batch(), self._k)
        out[:tokens] = picks.entries

    def rehearse(self, config: Any) -> int:
        """The bytes of the largest step's scores and picks. Its kernels keep no scratch."""
        tokens = config.scheduler_config.max_num_batched_tokens
        return int(min(8 * tokens * config.model_config.max_model_len, _SCORE_BYTES) + 8 * tokens * self._k)
