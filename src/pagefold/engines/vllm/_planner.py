"""Plans for vLLM's steps.

A step is planned by the first layer that attends. So a CUDA graph holds a planner of its own size, which reads only
lasting buffers, and a replay costs the host nothing. Only image spans are made on the host, so graphs that may meet
them are planned ahead.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm import envs

import pagefold as pf
from pagefold._contract import settings


def plan_options() -> dict[str, Any]:
    """What the user asks of every plan."""
    return {"invariant": envs.VLLM_BATCH_INVARIANT, "fp8_arithmetic": settings.enabled("PAGEFOLD_VLLM_FP8_ARITHMETIC")}


def graph_tokens(builder: Any) -> int:
    """The most tokens of a step whose attention vLLM may replay from a CUDA graph, which is 0 without such graphs."""
    config = builder.vllm_config
    compilation = config.compilation_config
    capturable = builder.get_cudagraph_support(config, builder.kv_cache_spec).name != "NEVER"
    if not capturable or not compilation.cudagraph_mode.has_full_cudagraphs():
        return 0
    return compilation.max_cudagraph_capture_size or 0


def graphs_have_spans(config: Any) -> bool:
    """Only if the model declares them. One that passes some all the same keeps those steps out of full graphs.

    A layer's `use_mm_prefix` does not tell: from 0.36 it is true in every model, unless the layer opts out.
    """
    return config.model_config.is_mm_prefix_lm


def within_table(
    batch: pf.Batch, page_size: int, config: Any, tokens: int, max_query_len: int, max_seq_len: int
) -> pf.Batch:
    """A dummy run gives a request a key for each token, or one more, whatever the model's length.

    Drafts may pass that length too, and a graph cannot tell at which replay.
    """
    if batch.page_table is not None:
        room = batch.page_table.shape[1] * page_size
        if max_seq_len > room or max(tokens, max_query_len) >= room or config.speculative_config:
            return replace(batch, seq_lens=batch.seq_lens.clamp(max=room))
    return batch


class Planner:
    """For one kind of layer. `cache` gives the geometry, and may be on the meta device.

    If it plans `ahead`, it is not told whether a graph will be replayed. So every step that is small enough then
    refills the one plan that all graphs have captured.
    """

    def __init__(self, builder: Any, heads: int, dtype: torch.dtype, cache: pf.Cache, has_spans: bool) -> None:
        self._config = builder.vllm_config
        self._plan: Callable[..., pf.Plan] = functools.partial(pf.plan, **plan_options())
        self._cache, self._token = cache, torch.empty((1, heads, cache._pool.widths()[0]), dtype=dtype, device="meta")
        self._graph_tokens = graph_tokens(builder) if has_spans else 0
        self._captured: pf.Plan | None = None
        self.ahead = self._graph_tokens > 0

    def plan(self, tokens: int, batch: pf.Batch, mask: pf.Mask, max_query_len: int, max_seq_len: int) -> pf.Plan:
        q = self._token.expand(tokens, -1, -1)
        batch = within_table(batch, self._cache.k.shape[1], self._config, tokens, max_query_len, max_seq_len)
        if not 0 < tokens <= self._graph_tokens:
            return self._plan(q, self._cache, batch, mask, max_query_len=max_query_len, max_seq_len=max_seq_len)
        if self._captured is None:
            self._captured = self._largest_plan(batch)
        return self._plan(q, self._cache, batch, mask, reuse=self._captured)

    def _largest_plan(self, like: pf.Batch) -> pf.Plan:
        """Of requests without tokens, for decode and prefill."""
        tokens, table = self._graph_tokens, like.page_table
        requests = max(tokens, self._config.scheduler_config.max_num_seqs)
        empty = pf.Batch(
            like.query_offsets.new_zeros(requests + 1),
            like.seq_lens.new_zeros(requests),
            None if table is None else table.new_zeros(requests, table.shape[1]),
        )
        return self._plan(self._token.expand(tokens, -1, -1), self._cache, empty, max_query_len=tokens)
