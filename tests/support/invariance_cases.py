"""Other steps that compute the same tokens."""

from dataclasses import replace

import torch
from support.cases import assert_same_bits, indices
from support.codings import mapped

import pagefold as pf


def invariant(case, **hints):
    return case.run(case.plan(invariant=True, **hints))


def chunk_of(case, first, end):
    """The step that computes the new tokens `first` to `end` of a case's only request."""
    seq_len, device = int(case.batch.seq_lens[0]) - len(case.q) + end, case.q.device
    batch = replace(case.batch, query_offsets=indices([0, end - first], device), seq_lens=indices([seq_len], device))
    return replace(case, q=case.q[first:end], batch=batch)


def check_each_request_alone(case):
    """On other pages, too."""
    together = invariant(case)
    case.check(together)

    pages = len(case.cache.k)
    table, offsets = case.batch.page_table, case.batch.query_offsets.tolist()
    mirrored = torch.where((table >= 0) & (table < pages), pages - 1 - table, table)
    cache = mapped(case.cache, lambda stored: stored.view(torch.uint8).flip(0).view(stored.dtype))
    for request in range(len(table)):
        rows = slice(offsets[request], offsets[request + 1])
        own = {name: getattr(case.batch, name) for name in ("spans", "first_key", "causal", "sink_tokens")}
        batch = pf.Batch(
            indices([0, rows.stop - rows.start], table.device),
            case.batch.seq_lens[request : request + 1],
            mirrored[request : request + 1],
            tree=None if case.batch.tree is None else case.batch.tree[rows],
            **{name: None if value is None else value[request : request + 1] for name, value in own.items()},
        )
        alone = invariant(replace(case, q=case.q[rows], cache=cache, batch=batch))
        assert_same_bits(alone, [part[rows] for part in together])
