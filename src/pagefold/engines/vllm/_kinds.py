"""The kinds of layer as vLLM plans them, and its log of which kernel serves each."""

from typing import Any, NamedTuple

import torch
from vllm.logger import init_logger

import pagefold as pf
from pagefold._contract.calls import AttentionCall, SparseCall
from pagefold._contract.formats import FORMATS
from pagefold.engines import _kinds as kinds
from pagefold.engines import _vllm_layouts as layouts
from pagefold.engines.vllm._planner import Planner, graphs_have_spans

_logger = init_logger("vllm.pagefold")
_reported: set[tuple[object, ...]] = set()


class Kind(kinds.Kind):
    __slots__ = ()

    def cache(self, page_size: int, device: torch.device | str = "meta") -> pf.Cache:
        """Of one page, whose values are not set."""
        shape = (1, page_size, self.kv_heads) if self.paged else (page_size, self.kv_heads)
        if isinstance(dtype := self.cache_dtype, str):
            return layouts.empty(dtype, shape, self.dims, device)
        k, v = (torch.empty((*shape, dim), dtype=dtype, device=device) for dim in self.dims)
        return pf.Cache.latent(k[..., 0, :], self.dims[1]) if self.latent else pf.Cache(k, v)

    def planner(self, builder: Any) -> Planner:
        cache = self.cache(builder.kv_cache_spec.block_size)
        has_spans = self.sees_images and graphs_have_spans(builder.vllm_config)
        return Planner(builder, self.heads, self.dtype, cache, has_spans)

    def report(self, plan: pf.Plan, max_query_len: int) -> pf.Plan:
        return kinds.report_plan(_logger, _reported, self, plan, max_query_len)


class SparseKind(NamedTuple):
    """Of layers whose tokens each have their own keys, and which make no plans."""

    heads: int
    dims: tuple[int, int]
    dtype: torch.dtype
    caches: tuple[tuple[str, int], ...]  # the format and the page size of each that they select from

    def blank_caches(self, device: torch.device) -> list[pf.Cache]:
        """Of one page each, whose values are not set."""
        caches = []
        for name, page_size in self.caches:
            packing = FORMATS[name].packing
            shape = 1, page_size, packing.token_bytes if packing else self.dims[0]
            pages = torch.empty(shape, dtype=FORMATS[name].dtype, device=device)
            caches.append(pf.Cache.packed(pages, name) if packing else pf.Cache.latent(pages, self.dims[1]))
        return caches

    def report(self, kernel: str) -> None:
        formats = " and ".join(f"{name} pages of {page_size}" for name, page_size in self.caches)
        _logger.info(
            "pagefold runs sparse attention of %d heads of %d/%d (%s) on %s", self.heads, *self.dims, formats, kernel
        )


def report_handover(call: AttentionCall | SparseCall, reason: str) -> None:
    kinds.report_handover(_logger, _reported, call, reason)
