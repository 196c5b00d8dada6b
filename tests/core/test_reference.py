"""The reference against two things that share no code with it: torch's SDPA, and the rule written key by key."""

import math
from dataclasses import replace

import pytest
import torch
from support.cases import indices, make_case, random_step
from torch.nn.functional import scaled_dot_product_attention

import pagefold as pf
from pagefold import reference


def bounds(p, length, mask, spans):
    """`(lo, hi, sink_end)` of position `p`, from distances, where the reference uses predicates."""
    back = p if mask.window is None else mask.window - 1
    ahead = 0 if mask.causal else math.inf if mask.lookahead is None else mask.lookahead
    if mask.chunk:
        back, ahead = min(back, p % mask.chunk), min(ahead, mask.chunk - 1 - p % mask.chunk)
    left, right = (math.inf if reach is None else reach for reach in mask.span_reach)
    for start, end in spans:
        if start <= p < end:
            back, ahead = max(back, min(p - start, left)), max(ahead, min(end - 1 - p, right))
    hi = min(p + ahead + 1, length)
    return max(p - back, 0), hi, min(mask.sink_tokens, hi)


def visible_keys(token, new, length, mask, spans, first_key, words):
    """The keys that a request's `token` sees, each with its distance."""
    cached = length - new
    depths = range(new) if words is None else [(word % 2**64).bit_count() - 1 for word in words]
    p = cached + depths[token]
    lo, hi, sink_end = bounds(p, length, mask, spans)
    for key in range(first_key, length):
        position = key
        if words is not None and key >= cached:
            if not words[token] >> (key - cached) & 1:
                continue
            position = cached + depths[key - cached]
        if lo <= position < hi or position < sink_end:
            yield key, abs(p - position)


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_matches_the_rule_written_key_by_key(first_seed):
    scale, softcap, slopes, sinks = 0.7, 2.0, torch.tensor([0.1, 0.3]), torch.tensor([0.5, -1.0])
    options = {"scale": scale, "softcap": softcap, "alibi_slopes": slopes, "sink_logits": sinks}
    for seed in range(first_seed, first_seed + 50):
        step = random_step(seed, longest=40)
        case = make_case(**step, heads=(2, 1), dims=(4, 3), dtype=torch.float32, page_size=None, **options)
        q, k, v = case.q.double(), case.cache.k[:, 0].double(), case.cache.v[:, 0].double()
        out, lse = q.new_zeros((len(q), 2, 3)), q.new_full((len(q), 2), -math.inf)
        row = first_row = 0
        for request, (new, length) in enumerate(step["requests"]):
            spans = step["spans"][request] if step["spans"] else []
            first_key = step["first_key"][request] if step["first_key"] else 0
            words = (step["tree"] or [])[row : row + new]
            words = words if any(words) else None
            mask = case.mask
            if step["causal"]:
                causal, count = step["causal"][request], step["sink_tokens"][request]
                mask = replace(mask, causal=causal, lookahead=None if causal else mask.lookahead, sink_tokens=count)
            for token in range(new):
                if seen := list(visible_keys(token, new, length, mask, spans, first_key, words)):
                    keys, distances = torch.tensor(seen).T
                    scores = softcap * torch.tanh(scale * q[row + token] @ k[first_row + keys].T / softcap)
                    weights = torch.exp(scores - slopes.double()[:, None] * distances)
                    lse[row + token] = weights.sum(1).log()
                    out[row + token] = weights @ v[first_row + keys] / (weights.sum(1) + sinks.double().exp())[:, None]
            row, first_row = row + new, first_row + length
        torch.testing.assert_close(case.exact(), (out, lse), msg=lambda text, seed=seed: f"seed {seed}: {text}")


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("new", [1, 5, 37])
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float8_e4m3fn])
def test_matches_sdpa_through_a_page_table(causal, new, kv_dtype):
    case = make_case([(new, 37)], dims=(24, 16), dtype=torch.float32, kv_dtype=kv_dtype, mask=pf.Mask(causal))
    pages, cache = case.batch.page_table[0, :3], case.cache
    k, v = (side.double()[pages].flatten(0, 1)[:37].transpose(0, 1) for side in (cache.k, cache.v))
    if cache.k_scale is not None:
        k, v = k * cache.k_scale[:, None, None], v * cache.v_scale
    seen = torch.ones(new, 37, dtype=torch.bool).tril(37 - new if causal else 37)
    expected = scaled_dot_product_attention(case.q.double().transpose(0, 1), k, v, seen, enable_gqa=True)
    torch.testing.assert_close(case.exact()[0], expected.transpose(0, 1))


def test_huge_scores_still_give_a_mean():
    cache = pf.Cache(torch.ones(64, 1, 8), torch.full((64, 1, 8), 5.0))
    batch = pf.Batch(torch.tensor([0, 1]), torch.tensor([64]))
    assert (pf.reference.attention(torch.ones(1, 1, 8), cache, batch, scale=1e16) == 5).all()


def test_working_in_blocks_changes_nothing(monkeypatch):
    case = make_case([(40, 50), (3, 9)], mask=pf.Mask(window=7), spans=[[(15, 30)], [(0, 0)]])
    whole = case.exact()
    monkeypatch.setattr("pagefold.reference._attention._SCORES_AT_ONCE", 3 * 50 * 8)
    torch.testing.assert_close(case.exact(), whole)


@pytest.mark.parametrize(
    ("offsets", "length", "table", "named"),
    [
        ([0, 2], 5, [0, 0], "query_offsets"),
        ([0, 1], -1, [0, 0], "seq_lens"),
        ([0, 1], 33, [0, 0], "seq_lens"),
        ([0, 1], 5, [-1, 0], "page_table"),
    ],
)
def test_refuses_bad_indices(offsets, length, table, named):
    case = make_case([(1, 5)])
    with pytest.raises(ValueError, match=f"^{named}"):
        reference.attention(case.q, case.cache, pf.Batch(indices(offsets), indices([length]), indices([table])))


@pytest.mark.parametrize("part", [0, 1])
def test_the_shared_check_notices_one_element_slightly_off(part):
    case = make_case([(3, 37)])
    out, lse = case.exact()
    result = [out.half(), lse.float()]
    case.check(result)
    result[part].view(-1)[7] += 0.005
    with pytest.raises(AssertionError):
        case.check(result)
