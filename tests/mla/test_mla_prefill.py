"""Expanded MLA as engines call it: ragged keys of 192, and values of 128 that are a view of the up-projection."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import Guarded, assert_same_bits, make_case

import pagefold as pf

HEADS = 2
STEPS = {
    "new tokens": ([(70, 70), (0, 0), (1, 1), (17, 17)], pf.Mask()),
    "context chunk": ([(3, 0), (70, 9), (0, 20), (1, 130), (2, 0)], pf.Mask(causal=False)),
    "no keys": ([(5, 0)], pf.Mask(causal=False)),
    "no requests": ([], pf.Mask()),
}


def expanded(requests, device, mask):
    shape = {"heads": (HEADS, HEADS), "dims": (192, 128), "dtype": torch.bfloat16, "page_size": None}
    case = make_case(requests, device, mask=mask, scale=0.135, **shape)
    keys = sum(seq_len for _, seq_len in requests)
    projected = torch.cat([torch.full_like(case.cache.v, math.nan), case.cache.v], dim=-1)
    return replace(case, cache=pf.Cache(case.cache.k[:keys], projected[:keys, :, 128:]))


@pytest.mark.parametrize("step", STEPS)
def test_with_and_without_out_and_lse(target, step):
    requests, mask = STEPS[step]
    case = expanded(requests, target.device, mask)
    plan = case.plan()
    out, lse = pf.attention(case.q, case.cache, plan, return_lse=True, **case.options)
    assert out.shape == (len(case.q), HEADS, 128) and lse.shape == (len(case.q), HEADS)
    case.check((out, lse))
    assert_same_bits(pf.attention(case.q, case.cache, plan, **case.options), out)
    for return_lse in (False, True):
        given = Guarded(torch.full_like(out, math.nan))
        result = pf.attention(case.q, case.cache, plan, out=given.view, return_lse=return_lse, **case.options)
        assert (result[0] if return_lse else result) is given.view
        assert_same_bits(result, (out, lse) if return_lse else out)
        given.assert_intact()


def test_context_chunks_and_new_tokens_merge_into_one_pass(backend):
    """Cached prefixes of 0 and 40 keys, in chunks of 16, with 4 new tokens each."""
    whole = expanded([(4, 4), (4, 44)], backend.device, pf.Mask())

    def part(rows, seq_lens, causal):
        cache = pf.Cache(whole.cache.k[rows], whole.cache.v[rows])
        batch = replace(whole.batch, seq_lens=whole.batch.seq_lens.new_tensor(seq_lens))
        return replace(whole, cache=cache, batch=batch, mask=pf.Mask(causal)).run()

    parts = [part(slice(4 + start, 44), [0, min(16, 40 - start)], False) for start in range(0, 40, 16)]
    parts.append(part([*range(4), *range(44, 48)], [4, 4], True))
    out, lse = pf.merge(*zip(*parts, strict=True))
    exact, exact_lse = whole.exact()
    # Weights, parts and the result are each rounded once, by half an epsilon of at most the largest value.
    allowed = 1.5 * torch.finfo(torch.bfloat16).eps * whole.cache.v.abs().max().item()
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=allowed)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=2e-5)
