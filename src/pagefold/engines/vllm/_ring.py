"""The ring in which GLM-5.3-Flash keeps each request's latest index keys and gates, until their pool is finished."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

import pagefold as pf
from pagefold.engines.vllm._deferred import Deferred
from pagefold.engines.vllm._sparse import PagefoldSparseBuilder, SparseStep


class Members(NamedTuple):
    """Where the pool that would end at each token has its keys: in the step's rows, or in the request's ring."""

    rows: Tensor  # [tokens, pool]
    ring_slots: Tensor  # [tokens, pool], -1 for those of this step
    kept_slots: Tensor  # [tokens], where the ring keeps each token, or -1


@dataclass
class RingStep(SparseStep):
    members: Deferred[Members]


class RingBuilder(PagefoldSparseBuilder):
    """A request has one page, in which position `p` lies at `p % page_size`. Page 0 belongs to none."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> RingStep:
        step, common = super().build(common_prefix_len, common_attn_metadata), common_attn_metadata
        offsets, lens, table = common.query_start_loc, common.seq_lens, common.block_table_tensor
        size, pool = self.kv_cache_spec.block_size, self.vllm_config.model_config.hf_text_config.index_kpool

        def members() -> Members:
            tokens, (requests, real) = step.num_actual_tokens, step.owners()
            requests, back = requests.clamp(max=len(lens) - 1)[:, None], torch.arange(1 - pool, 1, device=self.device)
            rows = torch.arange(tokens, device=self.device)[:, None] + back
            behind, pages = offsets[requests + 1] - rows, table[requests, 0].long()  # the last token is 1 behind
            slots = (pages * size + (lens[requests] - behind) % size).where(real[:, None] & (pages > 0), -1)
            kept = slots[:, -1].where(behind[:, -1] <= size, -1)
            return Members(rows.clamp(min=0), slots.where(rows < offsets[requests], -1), kept)

        return RingStep(**vars(step), members=Deferred(members, self.device))

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        metadata.members.forget()


def gather_and_keep(ring: pf.Cache, members: Members, keys: Tensor, gates: Tensor) -> list[Tensor]:
    """Returns the keys and gates of each token's pool, `[tokens, pool, dim]`. So a chunk may begin within one."""
    earlier: Any = pf.read(ring, members.ring_slots.flatten(), dtype=keys.dtype)
    pf.append(ring, keys[:, None], gates[:, None], members.kept_slots)
    is_earlier = members.ring_slots[..., None] >= 0
    pairs = zip(earlier, (keys, gates), strict=True)
    return [old.view(*members.rows.shape, -1).where(is_earlier, new[members.rows]) for old, new in pairs]
