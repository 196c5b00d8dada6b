"""What the layers that share a plan have in common, and the log of which kernel serves them."""

import functools
from logging import Logger
from typing import NamedTuple

import torch

import pagefold as pf
from pagefold._contract.calls import AttentionCall, SparseCall

Reported = set[tuple[object, ...]]  # what an engine's log has said


class Kind(NamedTuple):
    """How a model's layers may differ. Those of a kind share a plan for each page table."""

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
    chunk: int | None = None

    @functools.cache  # noqa: B019 (a model has few kinds)
    def mask(self, causal: bool) -> pf.Mask:
        lookahead = None if causal or self.window is None else self.window - 1
        back = 0 if self.window_limits_images else None
        return pf.Mask(causal, self.window, lookahead=lookahead, chunk=self.chunk, span_reach=(back, None))

    def queries(self, tokens: int) -> torch.Tensor:
        """As a plan needs them: without memory."""
        return torch.empty((tokens, self.heads, self.dims[0]), dtype=self.dtype, device="meta")

    def __str__(self) -> str:
        keys = "latent pages" if self.latent else "pages" if self.paged else "unpaged keys"
        limits = "".join(f", {name} {size}" for name, size in (("window", self.window), ("chunk", self.chunk)) if size)
        dtype = str(self.cache_dtype).removeprefix("torch.")
        return f"{self.heads}/{self.kv_heads} heads of {self.dims[0]}/{self.dims[1]} ({dtype} {keys}{limits})"


def report_plan(logger: Logger, reported: Reported, kind: Kind, plan: pf.Plan, max_query_len: int) -> pf.Plan:
    """Logs each kernel once. Every step passes here, so one that a CUDA graph has fixed is logged too."""
    if (news := (kind, max_query_len <= 1, plan._schedule.backend)) not in reported:
        reported.add(news)
        work = "decode" if max_query_len <= 1 else "prefill"
        logger.info("pagefold runs %s of %s on %s", work, kind, plan.explain().partition("\n")[0])
    return plan


def report_handover(logger: Logger, reported: Reported, call: AttentionCall | SparseCall, reason: str) -> None:
    """Hopper declines some calls only as it launches them: by their scale, strides or addresses, and sparse ones."""
    tokens, heads, _ = call.q.shape
    key_dim = (call if isinstance(call, AttentionCall) else call.sources[0]).pool.widths()[0]
    work = "sparse attention" if isinstance(call, SparseCall) else "attention"
    if tokens and (news := (work, heads, key_dim, call.out.shape[2], reason)) not in reported:
        reported.add(news)
        logger.warning("pagefold runs %s of %d heads of %d/%d on triton, since hopper declined: %s", *news)
