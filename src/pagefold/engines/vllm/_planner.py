"""Plans for vLLM's steps, in memory that its CUDA graphs can hold on to."""

import functools
from dataclasses import replace
from typing import Any

import torch

import pagefold as pf


def graph_tokens(builder: Any) -> int:
    """The most tokens of a step whose attention vLLM may replay from a CUDA graph, which is 0 without such graphs."""
    config = builder.vllm_config
    compilation = config.compilation_config
    capturable = builder.get_cudagraph_support(config, builder.kv_cache_spec).name != "NEVER"
    if not capturable or not compilation.cudagraph_mode.has_full_cudagraphs():
        return 0
    return compilation.max_cudagraph_capture_size or 0


class Planner:
    """For one kind of layer. `cache` gives the geometry, and may be on the meta device.

    vLLM builds a step's metadata outside its graphs, and does not say whether it will then replay one. So every step
    that is small enough refills the one plan that all graphs have captured.
    """

    def __init__(self, builder: Any, heads: int, dtype: torch.dtype, cache: pf.Cache, invariant: bool = False) -> None:
        self._plan = functools.partial(pf.plan, invariant=invariant)
        self._cache, self._token = cache, torch.empty((1, heads, cache.k.shape[-1]), dtype=dtype, device="meta")
        self._graph_tokens = graph_tokens(builder)
        self._graph_requests = max(self._graph_tokens, builder.vllm_config.scheduler_config.max_num_seqs)
        self._captured: pf.Plan | None = None

    def plan(self, tokens: int, batch: pf.Batch, mask: pf.Mask, max_query_len: int, max_seq_len: int) -> pf.Plan:
        q = self._token.expand(tokens, -1, -1)
        if batch.page_table is not None:
            # A dummy run gives each request max_query_len keys, or one more, whatever the model's length, and a
            # capture leaves that out of max_seq_len. Drafts may pass the model's length too.
            room = batch.page_table.shape[1] * self._cache.k.shape[1]
            if max_seq_len > room or max_query_len >= room:
                batch = replace(batch, seq_lens=batch.seq_lens.clamp(max=room))
        if not 0 < tokens <= self._graph_tokens:
            return self._plan(q, self._cache, batch, mask, max_query_len=max_query_len, max_seq_len=max_seq_len)
        if self._captured is None:
            self._captured = self._largest_plan(batch)
        return self._plan(q, self._cache, batch, mask, reuse=self._captured)

    def _largest_plan(self, like: pf.Batch) -> pf.Plan:
        """Of requests without tokens, with kernels for both decode and prefill."""
        tokens, requests, table = self._graph_tokens, self._graph_requests, like.page_table
        empty = pf.Batch(
            like.query_offsets.new_zeros(requests + 1),
            like.seq_lens.new_zeros(requests),
            None if table is None else table.new_zeros(requests, table.shape[1]),
        )
        return self._plan(self._token.expand(tokens, -1, -1), self._cache, empty, max_query_len=tokens)
