"""The indexer of vLLM's sparse MLA layers: the backend of its cache, and the picking of each token's keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend

import pagefold as pf
from pagefold.engines._tensors import leading
from pagefold.engines.vllm._pages import CacheView, PageSupport
from pagefold.engines.vllm._refusals import REMEDY
from pagefold.engines.vllm._sparse import PagefoldSparseBuilder, SparseStep

_HEAD, FORMAT = 128, "fp8_132"


class PagefoldIndexerBackend(PageSupport, AttentionBackend):
    """Of a cache that no layer attends to."""

    is_sparse = staticmethod(lambda: True)

    @staticmethod
    def get_name() -> str:
        return "PAGEFOLD_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[PagefoldSparseBuilder]:
        return PagefoldSparseBuilder


class Candidates(NamedTuple):
    """V4.1's two levels: one layer writes each token's best blocks of entries, and later ones pick within them."""

    blocks: Tensor  # [most tokens, blocks]
    size: int
    writes: bool


class Picker:
    """For one layer, which has an entry for each `ratio` tokens."""

    def __init__(
        self, config: Any, head_dim: int, k: int, ratio: int = 1, candidates: Candidates | None = None
    ) -> None:
        attention = config.attention_config
        if head_dim != _HEAD:
            raise ValueError(f"index_head_dim={head_dim}, but pagefold's FP8 indexer has heads of {_HEAD}: {REMEDY}")
        if (dtype := attention.indexer_kv_dtype) not in ("auto", "fp8"):
            raise ValueError(f"indexer_kv_dtype={dtype}, but pagefold serves vLLM's FP8 indexer: leave it out")
        if attention.hisparse_config is not None:
            raise ValueError(f"hisparse_config is set, but pagefold reads no pages from the host: drop it, or {REMEDY}")
        self._k, self._ratio, self._candidates, self._view = k, ratio, candidates, CacheView()

    def __call__(
        self, q: Tensor, weights: Tensor, keys: Tensor | None, pages: Tensor, step: SparseStep, out: Tensor
    ) -> None:
        """Caches any `keys`, and writes the picked positions to `out`, whose rows end in -1."""
        cache = self._view.of(pages) or self._view.keep(pages, pf.Cache.packed(pages.view(torch.uint8), FORMAT))
        if keys is not None:
            pf.append(cache, leading(keys, len(step.slot_mapping)).unsqueeze(1), None, step.slot_mapping)
        tokens, levels = step.num_actual_tokens, dict[str, Any]()
        if self._candidates is not None:
            blocks, levels["block_size"], writes = self._candidates
            levels |= {"keep_blocks": blocks.shape[1]} if writes else {"within": blocks[:tokens]}
        queries = leading(q, tokens), leading(weights, tokens)
        # vLLM's own kernel multiplies in FP8 too.
        picks = pf.indexer.top_k(
            *queries, cache, step.batch(), self._k, ratio=self._ratio, fp8_arithmetic=True, **levels
        )
        out[:tokens] = picks.entries
        step.offer(cache, out, picks.slots, picks.lens)
        if picks.blocks is not None:
            blocks[:tokens] = picks.blocks
