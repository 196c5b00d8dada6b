"""Writing new tokens, byte for byte."""

import math

import pytest
import torch
from support.cases import FP8, Guarded, as_bytes, assert_probe, assert_same_bits, indices

import pagefold as pf


def normal(*shape, dtype=torch.float16, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).to(device)


@pytest.mark.parametrize("outer", [(5, 7), (35,)], ids=["paged", "ragged"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_writes_the_named_slots_and_nothing_else(target, outer, dtype):
    before = [normal(*outer, 3, dim, dtype=dtype, device=target.device) for dim in (72, 40)]
    sides = [Guarded(side) for side in before]
    k, v = normal(6, 3, 9 + 72 + 40, dtype=dtype, device=target.device)[..., 9:].split([72, 40], -1)
    slots = torch.tensor([34, 0, -1, 0, 7, 0, 0, 0, -1, 0, 6, 0], device=target.device)[::2]
    pf.append(pf.Cache(*(side.view for side in sides)), k, v, slots)
    for side, expected, new in zip(sides, before, (k, v), strict=True):
        expected.flatten(0, -3)[[34, 7, 0, 6]] = new[[0, 2, 3, 5]]
        assert_same_bits(side.view, expected)
        side.assert_intact()


@pytest.mark.parametrize("swapped", [False, True], ids=["same side", "other side"])
def test_tokens_that_move_within_the_cache_are_read_before_they_are_overwritten(backend, swapped):
    pool = torch.arange(12.0, device=backend.device).view(2, 6, 1, 1).repeat(1, 1, 2, 16)
    k, v = pool[int(swapped), :4], pool[int(not swapped), :4]
    pf.append(pf.Cache(*pool), k, v, torch.arange(1, 5, device=backend.device))
    moved = [[0, 6, 7, 8, 9, 5], [6, 0, 1, 2, 3, 11]] if swapped else [[0, 0, 1, 2, 3, 5], [6, 6, 7, 8, 9, 11]]
    assert torch.equal(pool.cpu(), torch.tensor(moved).view(2, 6, 1, 1).expand_as(pool).float())


def every_bit_pattern(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 2, 512)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_plain_cache_keeps_every_bit_pattern(backend, dtype):
    new = every_bit_pattern(dtype).to(backend.device)
    cache = pf.Cache(torch.zeros_like(new), torch.zeros_like(new))
    pf.append(cache, new, new, torch.arange(len(new), device=backend.device))
    assert_same_bits([cache.k, cache.v], [new, new])


def assert_quantises(new, fp8, device):
    """K has a scale for each head, one of them 1, and V has one for both."""
    k_scale, v_scale, largest = torch.tensor([1.0, 0.37]), 11.3, torch.finfo(fp8).max
    k, v = (torch.zeros(new.shape).to(fp8).to(device) for _ in "kv")
    cache = pf.Cache(k, v, k_scale=k_scale.to(device), v_scale=v_scale)
    pf.append(cache, new.to(device), new.to(device), torch.arange(len(new), device=device))
    for written, scale in ((k.cpu(), k_scale[:, None]), (v.cpu(), torch.full((2, 1), v_scale))):
        expected = (new.float() / scale).clamp(-largest, largest).to(fp8)
        assert torch.equal(written.float().isnan(), new.isnan())  # NaN has several codes, and any will do
        assert_same_bits(as_bytes(written)[~new.isnan()], as_bytes(expected)[~new.isnan()])


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_quantises_every_bit_pattern(target, dtype, fp8):
    assert_quantises(every_bit_pattern(dtype), fp8, target.device)


@pytest.mark.parametrize("fp8", FP8)
def test_float32_is_rounded_once(target, fp8):
    """At each tie between two codes and one step to either side, where rounding through 16 bits would differ."""
    codes = torch.arange(128, dtype=torch.uint8).view(fp8).float()
    ties = (codes + codes.roll(-1)) / 2
    near = torch.cat([ties, ties.nextafter(torch.tensor(0.0)), ties.nextafter(torch.tensor(math.inf)), codes])
    assert_quantises(torch.stack([near, -near])[:, None].repeat(1, 2, 1), fp8, target.device)


def test_no_tokens_and_only_padding_write_nothing(backend):
    pool = normal(2, 3, 16, 2, 64, device=backend.device)
    before = pool.clone()
    for slots in ([], [-1, -1]):
        new = pool.new_ones(len(slots), 2, 64)
        pf.append(pf.Cache(*pool), new, new, indices(slots, backend.device))
    assert_same_bits(pool, before)


def test_attention_reads_what_was_appended_to_a_fused_pool(backend):
    device, table = backend.device, [2, 0]
    cache = pf.Cache(*torch.full((3, 2, 16, 2, 64), math.nan, dtype=torch.float16, device=device).unbind(1))
    for start, end in ((0, 15), (15, 16), (16, 17), (17, 20)):  # a prefill, decodes across a page's end, three drafts
        positions = range(start, end)
        v = indices(positions, device).half()[:, None, None].expand(-1, 2, 64)
        pf.append(cache, torch.ones_like(v), v, indices([16 * table[p // 16] + p % 16 for p in positions], device))
        q = v.new_zeros(len(positions), 8, 64)
        batch = pf.Batch(indices([0, len(q)], device), indices([end], device), indices([table], device))
        result = pf.attention(q, cache, pf.plan(q, cache, batch), return_lse=True)
        assert_probe(result, [p / 2 for p in positions], [p + 1 for p in positions])


def test_more_tokens_than_a_grid_axis_holds(device):
    new = normal(66_000, 2, 64, device=device)
    cache = pf.Cache(*new.new_zeros(2, 66_000 // 16, 16, 2, 64))
    pf.append(cache, new, -new, torch.arange(len(new), device=device).flip(0))
    assert_same_bits([cache.k.flatten(0, 1), cache.v.flatten(0, 1)], [new.flip(0), -new.flip(0)])
