"""What the layers that share a plan have in common, and the log of which kernel serves them."""

import functools
from typing import Any, NamedTuple

import torch
from vllm.logger import init_logger

import pagefold as pf
from pagefold._contract.calls import AttentionCall, SparseCall
from pagefold._contract.formats import FORMATS
from pagefold.engines import _vllm_layouts as layouts
from pagefold.engines.vllm._planner import Planner, graphs_have_spans

_logger = init_logger("vllm.pagefold")
_reported: set[tuple[object, ...]] = set()


class Kind(NamedTuple):
    """How the layers of one of vLLM's groups may differ. Those of a kind share a plan."""

    heads: int
    kv_heads: int
    dims: tuple[int, int]  # of keys and values
    dtype: torch.dtype
    cache_dtype: torch.dtype | str  # or the name of a format
    paged: bool = True
    latent: bool = False
    window: int | None = None
    sees_images: bool = False  # both ways, if a step brings spans
    window_limits_images: bool = False

    @functools.cache  # noqa: B019 (a model has few kinds)
    def mask(self, causal: bool) -> pf.Mask:
        lookahead = None if causal or self.window is None else self.window - 1
        back = 0 if self.window_limits_images else None
        return pf.Mask(causal, self.window, lookahead=lookahead, span_reach=(back, None))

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
        """Logs each kernel once. Every step passes here, so one that a CUDA graph has fixed is logged too."""
        if (news := (self, max_query_len <= 1, plan._schedule.backend)) not in _reported:
            _reported.add(news)
            work = "decode" if max_query_len <= 1 else "prefill"
            _logger.info("pagefold runs %s of %s on %s", work, self, plan.explain().partition("\n")[0])
        return plan

    def __str__(self) -> str:
        keys = "latent pages" if self.latent else "pages" if self.paged else "unpaged keys"
        dtype, window = str(self.cache_dtype).removeprefix("torch."), f", window {self.window}" if self.window else ""
        return f"{self.heads}/{self.kv_heads} heads of {self.dims[0]}/{self.dims[1]} ({dtype} {keys}{window})"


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
    """Hopper declines some calls only as it launches them: by their scale, strides or addresses, and sparse ones."""
    tokens, heads, _ = call.q.shape
    key_dim = (call if isinstance(call, AttentionCall) else call.sources[0]).pool.widths()[0]
    work = "sparse attention" if isinstance(call, SparseCall) else "attention"
    if tokens and (news := (work, heads, key_dim, call.out.shape[2], reason)) not in _reported:
        _reported.add(news)
        _logger.warning("pagefold runs %s of %d heads of %d/%d on triton, since hopper declined: %s", *news)
