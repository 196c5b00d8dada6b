"""Cases with chosen blocks or a bias, and the check of `key_mass`."""

import math
import random
from dataclasses import replace

import torch
from support.cases import first, make_case, random_step
from support.codings import stored_in

import pagefold as pf
from pagefold import reference
from pagefold.reference._masks import listed, positions_in, visibility


def requests_of(case):
    """Each request that has tokens and keys: its number, its rows of q, and its length."""
    offsets = case.batch.query_offsets.tolist()
    for request, seq_len in enumerate(case.batch.seq_lens.tolist()):
        if seq_len and offsets[request] < offsets[request + 1]:
            yield request, range(offsets[request], offsets[request + 1]), seq_len


def with_blocks(case, size, count, *, each_head=True, tail=False, seed=0, dtype=torch.int32):
    """Lists with gaps, repeats and ids past the keys, of which neighbours share about half. Padding has bad ones."""
    rng, heads = random.Random(seed), case.cache.k.shape[-2] if each_head else 1
    ids = torch.full((len(case.q), heads, count), -7 if case.batch.query_offsets[-1] < len(case.q) else -1, dtype=dtype)
    ids[: case.batch.query_offsets[-1]] = -1
    for _, tokens, seq_len in requests_of(case):
        blocks = -(-seq_len // size)
        for head in range(heads):
            common = [rng.randrange(blocks) for _ in range(count)]
            for token in tokens:
                odd = [-1, blocks, torch.iinfo(dtype).max, torch.iinfo(dtype).max // 2 + 1, blocks - 1]
                own = [rng.choice([each, each, each, rng.randrange(blocks), rng.choice(odd)]) for each in common]
                ids[token, head] = torch.tensor(rng.sample(own, count), dtype=dtype)
    return chosen(case, pf.Blocks(ids.to(case.q.device), size, tail=tail))


def chosen(case, blocks):
    """Writes NaN over each head of a key that no token sees through its blocks."""
    batch, places = case.batch, case.cache.k.shape[:-2]
    for request, tokens, seq_len in requests_of(case):
        shown, _ = visibility(batch, case.mask, request, tokens, seq_len, slice(None))
        positions = positions_in(batch, request, tokens, seq_len)
        seen = shown[:, None] & listed(blocks, slice(tokens.start, tokens.stop), *positions)
        head, key = (shown.any(0) & ~seen.any(0)).expand(case.cache.k.shape[-2], -1).nonzero().unbind(1)
        if batch.page_table is None:
            place = (batch.seq_lens[:request].sum() + key,)
        else:
            place = batch.page_table[request].long()[key // places[1]], key % places[1]
        for stored in [] if case.cache._pool.format.packing else stored_in(case.cache):
            if stored.dtype.is_floating_point:  # integer codes have no NaN, but their scales do
                stored.view(torch.int8 if stored.itemsize == 1 else stored.dtype)[(*place, head)] = (
                    -1 if stored.itemsize == 1 else math.nan
                )
    return replace(case, options=case.options | {"blocks": blocks})


def with_bias(case, by, count, *, each_token=True, each_head=True, dtype=None, hides=0.1, seed=0):
    """A view with NaN around it, in which a share `hides` of the values is -inf. Even seeds align its rows."""
    generator, (tokens, heads, _) = torch.Generator().manual_seed(seed), case.q.shape
    shape = tokens if each_token else 1, heads if each_head else 1, count
    values = torch.randn(shape, generator=generator) * 2
    values.masked_fill_(torch.rand(shape, generator=generator) < hides, -math.inf)
    if each_token:
        values[case.batch.query_offsets[-1] :] = math.nan
    before, after = (3, 2) if seed % 2 else (8, 8 - count % 8)
    padded = torch.nn.functional.pad(values, (before, after), value=math.nan).to(case.q.device, dtype or case.q.dtype)
    return replace(case, options=case.options | {"bias": pf.Bias(padded[..., before:-after], by)})


def random_choices(seed, device, *, blocks=True, bias=True, sizes=(1, 3, 4, 16, 40, 128), longest=150, **geometry):
    """A `random_step` with them."""
    rng, case = random.Random(-seed), make_case(**random_step(seed, longest), device=device, **geometry)
    if blocks:
        size = rng.choice(sizes)
        count = rng.choice([1, 5, longest // size + 2])
        case = with_blocks(case, size, count, each_head=rng.random() < 0.7, tail=rng.random() < 0.5, seed=seed)
    if bias:
        shared = {"each_token": rng.random() < 0.7, "each_head": rng.random() < 0.7}
        case = with_bias(case, rng.choice(["position", "distance"]), rng.choice([1, 20, 200]), seed=seed, **shared)
    return case


def check_mass(case, width, plan=None):
    """A weight's error is that of its score and of the LSE, in float32, whatever the dtype of q."""
    plan = plan or case.plan()
    _, lse = case.run(plan)
    mass = pf.key_mass(case.q, case.cache, plan, lse, width=width, **case.options)
    exact = reference.key_mass(case.q, case.cache, case.batch, case.mask, width=width, **case.options)
    assert (mass.dtype, mass.shape) == (torch.float32, exact.shape)
    largest = lse.abs().nan_to_num(posinf=0.0).max() if lse.numel() else 0
    wrong = ~((mass - exact).abs() <= exact * 2**-19 * (8 + largest) + 2**-120 * (exact > 0))
    assert not wrong.any(), f"{mass[wrong][0]} should be {exact[wrong][0]}, first at {first(wrong)}"
    return mass
