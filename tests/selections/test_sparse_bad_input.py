"""Bad selections and packed caches: a clear error, nothing written, and no access out of bounds."""

import pytest
import torch
from support.cases import indices
from support.sparse_cases import make_sparse

import pagefold as pf


def raw_bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("raw", "format", "message"),
    [
        (raw_bytes(2, 4, 584), "fp8", "format='fp8': pass one of 'fp8_656', 'fp8_584'"),
        (raw_bytes(2, 4, 584), ["fp8_584"], r"format=\['fp8_584'\]"),
        (raw_bytes(2, 4, 584), "fp8_528", r"shape \[2, 4, 584\] but format='fp8_528' takes 528 bytes"),
        (raw_bytes(2, 0, 584), "fp8_584", "page_size of at least 1"),
        (raw_bytes(2, 4, 1, 584), "fp8_584", r"pass \[pages, page_size, bytes\]"),
        (raw_bytes(2, 4, 584).float(), "fp8_584", "raw has dtype torch.float32"),
        (raw_bytes(2, 4, 600)[..., :584], "fp8_584", "a page of fp8_584 is one run of bytes"),
        (raw_bytes(2, 4, 1312)[..., ::2], "fp8_656", "the last must be 1"),
        (raw_bytes(2, 4, 660)[..., 1:657], "fp8_656", "starts at byte 1"),
        (raw_bytes(2, 4, 658)[..., :656], "fp8_656", "a multiple of 4 bytes"),
    ],
)
def test_bad_packed_caches(raw, format, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pf.Cache.packed(raw, format)


def test_other_calls_check_a_packed_cache():
    cache, slot = pf.Cache.packed(raw_bytes(2, 4, 656), "fp8_656"), indices([0])
    q, batch = torch.zeros(1, 2, 576), pf.Batch(indices([0, 1]), indices([1]), indices([[0]]))
    plain = pf.Cache.packed(raw_bytes(2, 4, 584), "fp8_584")
    other = pf.plan(q[..., :512], pf.Cache.packed(raw_bytes(2, 4, 528), "fp8_528"), batch)
    expanded = pf.Cache.packed(raw_bytes(1, 4, 656).expand(2, -1, -1), "fp8_656")
    for call, message in (
        (lambda: pf.append(cache, torch.zeros(1, 1, 656), None, slot), r"pass \[1, 1, 576\]"),
        (lambda: pf.append(cache, raw_bytes(1, 1, 576), None, slot), "k has dtype torch.uint8"),
        (lambda: pf.append(cache, q[:, :1], q[:, :1], slot), "pass v=None"),
        (lambda: pf.append(cache, q[:, :1] + 1, None, slot + 8), r"slots\[0\] is 8"),
        (lambda: pf.append(expanded, q[:, :1], None, slot), "its elements share memory"),
        (lambda: pf.attention(q, cache, pf.plan(q, cache, batch)), "scale=None"),
        (lambda: pf.attention(q[..., :512], plain, other, scale=1.0), "format=fp8_528, not fp8_584"),
        (lambda: pf.mla.plan(q, cache, (q, q), batch), "pass a Cache.latent"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not cache.k.any()


def test_bad_arguments():
    q, cache = torch.zeros(2, 4, 32), pf.Cache.latent(torch.zeros(3, 4, 32), 16)
    rows, lens = indices([[0, 1], [2, 3]]), indices([1, 2])
    good, batch = pf.Selection(cache, rows, lens), pf.Batch(indices([0, 1]), indices([1]), indices([[0]]))
    on_meta = pf.Cache.latent(torch.zeros(3, 4, 32, device="meta"), 16)

    def attend(*selections, q=q, scale=1.0, **options):
        return pf.sparse_attention(q, *selections, scale=scale, **options)

    attend(good)  # so that each bad call comes after a remembered one
    for call, message in (
        (lambda: pf.Selection(cache.k, rows), "cache is a Tensor"),
        (lambda: pf.Selection(cache, rows.float()), "slots has dtype torch.float32"),
        (lambda: pf.Selection(cache, rows[0]), r"slots has shape \[2\]"),
        (lambda: pf.Selection(cache, rows.expand(2, 2, 2)), r"slots has shape \[2, 2, 2\]"),
        (lambda: pf.Selection(cache, rows, lens[:1]), r"lens has shape \[1\]"),
        (lambda: pf.Selection(cache, rows.to("meta")), "slots is on meta"),
        (lambda: attend(pf.Selection(on_meta, rows.to("meta")), q=q.to("meta")), "no back end serves device meta"),
        (lambda: attend(), "selections is empty"),
        (lambda: attend([good]), r"selections\[0\] is a list"),
        (lambda: attend((cache, rows)), r"selections\[0\]\[1\] is a Tensor"),
        (lambda: attend(good, pf.Selection(pf.Cache.latent(torch.zeros(3, 48), 16), rows)), r"\(1, 48, 16\) but"),
        (lambda: attend(good, pf.Selection(pf.Cache.latent(torch.zeros(3, 32), 32), rows)), r"\(1, 32, 32\) but"),
        (lambda: attend(good, pf.Selection(cache, rows[:1])), r"selections\[1\] has 1 rows but q has 2"),
        (lambda: attend((cache, pf.plan(q[:1], cache, batch))), "was planned for 1"),
        (lambda: attend((cache, pf.plan(q[:, :2], cache, batch))), "heads=2, not 4"),
        (lambda: attend(good, q=q[..., :16]), "q has head size 16"),
        (lambda: attend(good, q=q.half()), "q has dtype torch.float16"),
        (lambda: attend(good, q=q.clone().requires_grad_()), "q has requires_grad=True"),
        (lambda: attend(good, scale=None), "scale=None"),
        (lambda: attend(good, scale=True), "scale=True"),
        (lambda: attend(good, scale=float("nan")), "scale=nan"),
        (lambda: attend(good, return_lse=1), "return_lse=1"),
        (lambda: attend(good, sink_logits=torch.zeros(3)), r"sink_logits has shape \[3\]"),
        (lambda: attend(good, out=q), r"out has shape \[2, 4, 32\]"),
        (lambda: attend(good, out=q[..., :16]), "shares memory with q"),
        (lambda: attend(good, out=cache.v[:2, :, 0]), r"shares memory with selections\[0\].cache.k"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(
    ("slot", "length", "message"),
    [
        (80, 4, r"selections\[1\].slots\[2, 3\] is 80 but the cache has 80 slots"),
        (-2, 4, r"slots\[2, 3\] is -2"),
        (2**32 + 1, 4, "is 4294967297"),
        (1, 5, r"selections\[1\].lens\[2\] is 5 but slots has 4 columns"),
        (1, -1, r"lens\[2\] is -1"),
    ],
)
def test_bad_indices_raise_before_anything_is_written(backend, monkeypatch, slot, length, message):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    case = make_sparse([("fp8_584", 4)] * 2, backend.device, index_dtype=torch.int64)
    last, out = case.selections[1], torch.ones_like(case.q)
    last.slots[2], last.slots[2, 3], last.lens[2] = 1, slot, length
    with pytest.raises(ValueError, match=message):
        pf.sparse_attention(case.q, *case.selections, scale=1.0, out=out)
    assert (out == 1).all()


def test_a_plans_bad_page_raises(backend, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    q, cache = (
        torch.zeros(1, 2, 16, device=backend.device),
        pf.Cache.latent(torch.zeros(2, 4, 16).to(backend.device), 16),
    )
    plan = pf.plan(q, cache, pf.Batch(*(indices(values, backend.device) for values in ([0, 1], [5], [[0, 2]]))))
    with pytest.raises(ValueError, match=r"page_table\[0, 1\] is 2"):
        pf.sparse_attention(q, (cache, plan), scale=1.0)
