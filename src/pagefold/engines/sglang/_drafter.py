"""The backends of a draft model's decodes: one for each level of its trees but the last, which is never fed."""

from typing import Any

import torch

from pagefold._backends import faults
from pagefold.engines.sglang import _tables as tables
from pagefold.engines.sglang._backend import PagefoldBackend
from pagefold.engines.sglang._refusals import refuse
from pagefold.engines.sglang._step import Step


class DrafterBackend:
    """Each branch is a request of its own, which shares its prefix with the others. The public names are SGLang's."""

    needs_cpu_seq_lens = False

    def __init__(self, backends: list[PagefoldBackend], branches: int) -> None:
        refuse(
            {
                "a draft model whose windows have their own pool": backends[0].has_window_pool,
                "--speculative-eagle-topk above 1 on pages above 1": branches > 1 and backends[0].page_size > 1,
            }
        )
        self.attn_backends, self._branches = backends, branches

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._begin(forward_batch, in_graph=False)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._begin(forward_batch, in_graph=True)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        faults.raise_pending()

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph reads only the runner's buffers."""

    def _begin(self, batch: Any, in_graph: bool) -> None:
        first, fed, cached = self.attn_backends[0], len(self.attn_backends), batch.seq_lens
        slots, longest = first.req_to_token_pool.req_to_token, first.longest(batch, fed + 1, in_graph)
        if self._branches == 1:
            table = tables.page_table(slots, batch.req_pool_indices, cached + fed, longest, first.page_size)
        else:
            table = tables.branch_table(slots, batch.req_pool_indices, cached, longest, self._branches, fed + 1)
        offsets = torch.arange(len(table) + 1, device=table.device)
        levels = torch.arange(1, fed + 1, device=table.device)
        lens = levels[:, None] + cached[:, None].expand(-1, self._branches).flatten()
        for backend, own in zip(self.attn_backends, lens, strict=True):
            backend.forward_metadata = Step(offsets, own, table, 1, longest, first.invariant)
