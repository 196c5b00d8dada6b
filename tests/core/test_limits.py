"""The limits of the API page: far beyond real use all works, and beyond them the refusal is quick."""

import math
from dataclasses import replace

import pytest
import torch
from backends.test_cpu_resources import linux_only, printed_by
from support.cases import assert_same_bits, indices, make_case
from support.entry_points import entries

import pagefold as pf

SMALL = {"heads": (2, 1), "dims": (16, 16), "dtype": torch.float32}


def assert_means(result, means, counts):
    out, lse = (part.cpu().double() for part in result)
    torch.testing.assert_close(out, means.double()[:, None, None].expand_as(out), rtol=2e-5, atol=0)
    torch.testing.assert_close(lse, counts.double().log()[:, None].expand_as(lse), rtol=0, atol=2e-5)


def numbered_pages(case, entry, pages):
    """Every element of a page is its number, so a zero query gives the mean number of its keys' pages."""
    pool = torch.arange(pages, device=case.q.device).float()[:, None, None, None].expand(-1, 16, 1, 16).contiguous()
    return pf.Cache.latent(pool[:, :, 0], 16) if entry.latent else pf.Cache(pool, pool)


@entries()
def test_a_million_keys_in_a_request(entry, device):
    case, keys = entry.case([(1, 1)], device, probe=True, **SMALL), 2**20 + 5
    table = torch.arange(keys // 16 + 1, device=device)[None] // 1024  # the last page alone is number 64
    batch = pf.Batch(indices([0, 2], device), indices([keys], device), table.int())
    case = replace(case, q=case.q.expand(2, -1, -1), cache=numbered_pages(case, entry, 65), batch=batch)
    counts = torch.tensor([keys - 1, keys])
    assert_means(entry.run(case), (31.5 * 2**20 + 64 * (counts.double() - 2**20)) / counts, counts)


@entries()
def test_100_000_requests(entry, device):
    case, number = entry.case([(1, 1)], device, probe=True, **SMALL), torch.arange(100_000)
    seq_lens, pages = number % 13 + 1, number % 1009
    batch = pf.Batch(*(each.to(device, torch.int32) for each in (torch.arange(100_001), seq_lens, pages[:, None])))
    case = replace(case, q=case.q.expand(100_000, -1, -1), cache=numbered_pages(case, entry, 1009), batch=batch)
    out = torch.full_like(case.q, math.nan)
    assert_means((out, entry.attend(case, out)), pages, seq_lens)


def test_a_request_of_the_greatest_length(backend):
    case = make_case([(2, 32)], backend.device, mask=pf.Mask(window=20), poison=0.0)
    table = case.batch.page_table[:, :1]
    short, longest = (
        replace(case, batch=replace(case.batch, seq_lens=indices([keys], backend.device), page_table=pages))
        for keys, pages in ((32, table.expand(1, 2)), (2**30, table.expand(1, 2**26)))
    )
    short.check(longest.run())


@pytest.mark.parametrize("kind", ["paged", "ragged", "latent"])
def test_a_cache_past_4_gib_is_written_and_read_at_its_end(device, kind):
    """Of the pool's 2^32 elements and more, the CPU touches no others."""

    def serve(skipped):
        pool = torch.empty((skipped + 48, 1, 128), dtype=torch.float8_e4m3fn, device=device)
        pool = pool if kind == "ragged" else pool.unflatten(0, (-1, 16))
        cache = pf.Cache.latent(pool[..., 0, :], 64) if kind == "latent" else pf.Cache(*pool.chunk(2, -1))
        new = torch.randn((40, 3, 128), generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
        q, k = new[:, :, : cache.k.shape[-1]].split([2, 1], 1)
        slots = skipped + torch.arange(40, device=device)
        pf.append(cache, k, None if kind == "latent" else -k, slots)
        table = None if kind == "ragged" else (slots[::16] // 16).expand(2, -1)
        batch = pf.Batch(indices([0, 0, 40], device), indices([skipped * (table is None), 40], device), table)
        chosen = pf.sparse_attention(q, pf.Selection(cache, slots.expand(40, -1)), scale=0.1)
        return pf.attention(q, cache, pf.plan(q, cache, batch), scale=0.1), chosen

    far = serve(2**25)
    assert_same_bits(far, serve(0))
    assert all(part.any() for part in far)


def rows(count, like):
    """As many rows of `like` in no memory."""
    return like[:1].expand(count, *like.shape[1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: pf.plan(rows(2**30 + 1, c.q), c.cache, c.batch), "q has 1073741825 rows"),
        (
            lambda c: pf.plan(c.q, c.cache, replace(c.batch, seq_lens=indices([2**30 + 1]))),
            r"seq_lens\[0\] is 1073741825",
        ),
        (lambda c: pf.Batch(rows(2**40 + 1, indices([0])), rows(2**40, indices([0]))), "seq_lens has 1099511627776"),
        (lambda c: pf.Selection(c.cache, indices([[0]]).expand(1, 2**30 + 1)), "slots has shape"),
        (lambda c: pf.Cache(*torch.empty(2, 1, 1, 577)), "k has head size 577"),
        (lambda c: pf.Cache(*torch.empty(2, 1, 1, 513)), "v has head size 513"),
        (
            lambda c: pf.plan(c.q, pf.Cache(c.q, c.q), pf.Batch(indices([0, 0, 1]), indices([2**30] * 2))),
            r"seq_lens\[1\] is 1073741824, which brings a ragged batch",
        ),
        (lambda c: pf.Cache(rows(2**31, c.cache.k), rows(2**31, c.cache.v)), "the cache has 2147483648 pages"),
    ],
    ids=["tokens", "keys", "requests", "columns", "key width", "value width", "ragged keys", "pages"],
)
@pytest.mark.timeout(20)
def test_past_a_limit_is_refused_before_any_work(call, message):
    with pytest.raises(ValueError, match=f"^{message}.*: [a-z]"):
        call(make_case([(1, 5)]))


@linux_only
def test_each_call_works_after_running_out_of_memory():
    """test_cpu_resources.py has the same for the kernels' scratch."""
    printed = printed_by("""
        torch.set_num_threads(1)
        page, zero = torch.ones(1, 16, 1, 64), torch.zeros(1, dtype=torch.int32)
        cache, latents, up = pf.Cache(page, page), pf.Cache.latent(page[:, :, 0], 64), torch.eye(64).expand(8, -1, -1)
        batch = pf.Batch(torch.tensor([0, 1]), zero + 5, zero[None])

        def calls(tokens):
            q, lse = torch.ones(1, 8, 64).expand(tokens, -1, -1), torch.zeros(1, 8).expand(tokens, -1)
            plan, layer = pf.plan(q, cache, batch), (q, latents, (up, up))
            yield lambda: pf.attention(q[:1], cache, pf.plan(q[:1].expand(64 * tokens, -1, -1), cache, batch))
            yield lambda: pf.attention(q, cache, plan)
            yield lambda: pf.sparse_attention(q, pf.Selection(cache, zero.expand(tokens, 1)), scale=1.0)
            yield lambda: pf.merge([q, q], [lse, lse])[0]
            yield lambda: pf.mla.attention(*layer, pf.mla.plan(*layer, batch, form="expanded"), scale=1.0)

        large, small = list(calls(2**18)), list(calls(1))
        for call in small:
            call()
        resource.setrlimit(resource.RLIMIT_AS, (1024 * status("VmSize") + 2**27, resource.RLIM_INFINITY))
        for too_much, call in zip(large * 2, small * 2):
            try:
                too_much()
            except (MemoryError, RuntimeError) as error:
                print("memory" in str(error) and torch.allclose(call(), torch.ones(())))
    """)
    assert printed == ["True"] * 10


@pytest.mark.gpu
def test_a_gpu_call_works_after_running_out_of_memory(gpu_backend):
    case = make_case([(1, 5)], "cuda", heads=(64, 8), dims=(128, 128))
    q = rows(2**25, case.q)
    with pytest.raises(torch.OutOfMemoryError):
        pf.attention(q, case.cache, pf.plan(q, case.cache, case.batch))
    case.check()
