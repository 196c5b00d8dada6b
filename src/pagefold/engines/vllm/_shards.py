"""Decode context parallelism for the dense backend: each rank of a group holds a share of every request's keys.

vLLM deals keys out in runs that may be shorter than a page, so a rank's keys have no positions that a mask could use.
The cached ones, which all new tokens see, are attended where they lie, by the heads of the whole group. A rank's own
heads attend the step's new keys, which it has whole.
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm import envs
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

import pagefold as pf
from pagefold.engines.vllm._kinds import Kind
from pagefold.engines.vllm._refusals import refuse_sharding

_UNMASKED = pf.Mask(False)


def parts_of(kind: Kind, world: int) -> tuple[Kind, Kind]:
    """For the cached keys and for the new ones."""
    return kind._replace(heads=kind.heads * world), kind._replace(paged=False, cache_dtype=kind.dtype)


class ShardPlans(NamedTuple):
    cached: pf.Plan
    new: pf.Plan
    all_to_all: bool

    def attend(
        self, q: Tensor, shard: pf.Cache, new: pf.Cache, sinks: Tensor | None, out: Tensor, **scoring: Any
    ) -> None:
        group, reduce = get_dcp_group(), dcp_a2a_lse_reduce if self.all_to_all else cp_lse_ag_out_rs
        partial = pf.attention(group.all_gather(q.contiguous(), dim=1), shard, self.cached, return_lse=True, **scoring)
        cached_out, cached_lse = reduce(*partial, group, return_lse=True)  # of this rank's heads, over all ranks' keys
        _, new_lse = pf.attention(q, new, self.new, out=out, return_lse=True, **scoring)
        pf.merge([cached_out, out], [cached_lse, new_lse], sink_logits=sinks, out=out)


class ShardPlanner:
    """Takes the place of a `Planner`."""

    ahead = False

    def __init__(self, builder: Any, kind: Kind, layers: list[Any], world: int, rank: int) -> None:
        config = builder.vllm_config
        refuse_sharding(
            {
                "a window": kind.window,
                "R-SWA": config.model_config.rswa_window is not None,
                "image spans": config.model_config.is_mm_prefix_lm,
                "several KV heads on a rank": kind.kv_heads > 1,
                "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
                "ALiBi": any(layer.impl.slopes is not None for layer in layers),
                "chunks": any(hasattr(layer, "attention_chunk_size") for layer in layers),
                "cross attention": any(layer.attn_type != AttentionType.DECODER for layer in layers),
                "layers that share a cache": any(layer.kv_sharing_target_layer_name for layer in layers),
            }
        )
        self._parallel, self._place = config.parallel_config, (world, rank)
        self._kinds = parts_of(kind, world)
        self._cached, self._new = (part.planner(builder) for part in self._kinds)

    def plan(self, tokens: int, batch: pf.Batch, mask: pf.Mask, max_query_len: int, max_seq_len: int) -> ShardPlans:
        refuse_sharding({"spans": batch.spans is not None})
        offsets, new_lens = batch.query_offsets, batch.query_offsets.diff()
        cached_lens = (batch.seq_lens - new_lens).clamp_(min=0)  # a request of padding may have a token and no key
        local_lens = get_dcp_local_seq_lens(cached_lens, *self._place, self._parallel.cp_kv_cache_interleave_size)
        shard = pf.Batch(offsets, local_lens, batch.page_table)
        new = pf.Batch(offsets, new_lens, causal=batch.causal)
        plans = (
            self._cached.plan(tokens, shard, _UNMASKED, max_query_len, max_seq_len),
            self._new.plan(tokens, new, mask, max_query_len, max_query_len),
        )
        for kind, plan in zip(self._kinds, plans, strict=True):
            kind.report(plan, max_query_len)
        return ShardPlans(*plans, self._parallel.dcp_comm_backend == "a2a")
