"""One process of a group that checks `pagefold.distributed`: `ranks.py BACKEND STORE RANK WORLD`."""

import math
import sys
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.cases import assert_probe, assert_same_bits, make_case, random_step
from support.sharding import shard_of

import pagefold as pf

HEADS = 6


def attend(case, group=None, heads=slice(None), **options):
    shard = shard_of(case, dist.get_rank(group), dist.get_world_size(group))
    options = {
        name: value[heads] if torch.is_tensor(value) else value for name, value in case.options.items()
    } | options
    return pf.distributed.attention(
        case.q[:, heads], shard.cache, shard.plan(), group=group, return_lse=True, **options
    )


def from_all_ranks(value):
    values = [torch.empty_like(value) for _ in range(dist.get_world_size())]
    dist.all_gather(values, value.contiguous())
    return values


def check_random_steps(device, rank, world):
    own = slice(rank * HEADS // world, (rank + 1) * HEADS // world)
    for seed in range(12):
        options = {"sink_logits": torch.linspace(-1, 4, HEADS), "softcap": 5.0} if seed % 2 else {"scale": 0.3}
        case = make_case(
            device=device, heads=(HEADS, 2), dims=(24, 9), dtype=torch.float32, **random_step(seed), **options
        )
        out, lse = attend(case)
        case.check((out, lse))
        assert_same_bits(from_all_ranks(out), [out] * world)
        assert_same_bits(attend(case, heads=own, split_heads=True), (out[:, own], lse[:, own]))


def check_a_rank_without_keys(device, rank, world):
    """The last rank of several holds nothing, and the sink, which weighs as much as all keys, counts once."""
    keys = 16 * max(world - 1, 1)
    case = make_case([(1, keys)], device, probe=True, sink_logits=torch.full((8,), math.log(keys)))
    out = torch.empty_like(case.q)
    result = attend(case, out=out)
    assert result[0] is out
    assert_probe(result, [(keys - 1) / 4], [keys])
    assert attend(make_case([], device))[0].shape == (0, 8, 64)


def check_merge_and_subgroups(device, rank, world):
    part = torch.full((1, 3, 3), float(rank), dtype=torch.float16, device=device)
    lse = torch.zeros(1, 3, device=device)
    assert_probe(pf.distributed.merge(part, lse, out=part), [(world - 1) / 2], [world])
    assert_probe(pf.distributed.merge(part.fill_(rank + 1), lse.fill_(torch.inf if rank else 0)), [1], [1])
    group = dist.new_group(list(range(world))[-2:])
    if rank >= world - 2:
        assert_probe(attend(make_case([(1, 50)], device, probe=True), group), [24.5], [50])
    else:
        with pytest.raises(TypeError, match="a ProcessGroup that holds this process"):
            pf.distributed.merge(part, lse, group=group)


def check_refusals(device, rank, world):
    """Each is raised before anything is sent, or the ranks that make no such call would fall out of step."""
    if rank:
        return
    case = make_case([(1, 50)], device, heads=(7, 1))
    own = shard_of(case, rank, world)
    with pytest.raises(ValueError, match=rf"shard=\(1, 5\) but this is rank 0 of {world}"):
        pf.distributed.attention(case.q, case.cache, shard_of(case, 1, 5).plan())
    with pytest.raises(ValueError, match="plan for the heads of all ranks"):
        pf.distributed.attention(case.q[:, :1], own.cache, own.plan(), split_heads=True)
    with pytest.raises(ValueError, match="sink_logits has shape"):
        attend(replace(case, options={"sink_logits": torch.ones(2, device=device)}))
    with pytest.raises(ValueError, match="out has shape"):
        attend(case, out=case.q[:, :1])
    with pytest.raises(ValueError, match=r"out is written but shares memory with cache\.k"):
        pf.distributed.attention(case.q, own.cache, own.plan(), out=own.cache.k[:1, :7, 0])
    if world > 1:
        with pytest.raises(ValueError, match="part has 7 heads"):
            pf.distributed.merge(*own.run(), split_heads=True)


if __name__ == "__main__":
    backend, store, (rank, world) = *sys.argv[1:3], map(int, sys.argv[3:])
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), world, rank)
    for check in (check_refusals, check_random_steps, check_a_rank_without_keys, check_merge_and_subgroups):
        check("cuda" if backend == "nccl" else "cpu", rank, world)
    dist.destroy_process_group()
