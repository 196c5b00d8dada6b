"""`compat.flash_mla` beside the real FlashMLA, whose kernels for Hopper are in the `sgl-flash-mla` wheel."""

import pytest
import torch
from compat.test_flash_attn_gpu import assert_agree
from support.cases import indices
from support.flash_attn_cases import maker
from support.sparse_cases import KEY_DIMS, packed_pages

import pagefold as pf
from pagefold import reference
from pagefold.compat import flash_mla
from pagefold.reference._caches import read_places

pytestmark = pytest.mark.gpu

PAGES, PAGE_SIZE, SCALE = 24, 64, 0.05


@pytest.fixture
def upstream(gpu_backend):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return pytest.importorskip("flash_mla")


@pytest.fixture
def new():
    return maker("cuda", torch.bfloat16)


def random_slots(*shape):
    """A fifth of them are -1."""
    slots = torch.randint(-PAGES * PAGE_SIZE // 4, PAGES * PAGE_SIZE, shape, generator=torch.Generator().manual_seed(0))
    return slots.clamp(min=-1).to("cuda", torch.int32)


def decode_both(upstream, q, k_cache, *paging, **options):
    return [
        module.flash_mla_with_kvcache(q, k_cache, *paging, 512, module.get_mla_metadata()[0], **options, **own)
        for module, own in ((flash_mla, {}), (upstream, {"use_legacy": True}))
    ]


def magnitude(q, selections, sink_logits):
    """The result with |v| for v, from `(keys [slots, dim], slots, lens)` triples."""
    absolute = [pf.Selection(pf.Cache(k[:, None].float(), k[:, None, :512].float().abs()), *r) for k, *r in selections]
    return reference.sparse_attention(q.float(), *absolute, scale=SCALE, sink_logits=sink_logits)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("query_len", "heads"), [(1, 16), (2, 128)])
def test_dense_decode_matches_upstream(upstream, new, query_len, heads, causal):
    q, pool = new(3, query_len, heads, 576), new(PAGES, PAGE_SIZE, 1, 576)
    table, lengths = indices(list(range(PAGES))[::-1], "cuda").view(3, -1), indices([500, 2, 65], "cuda")
    ours, theirs = decode_both(upstream, q, pool, table, lengths, causal=causal)

    rows, absolute = q.flatten(0, 1), pf.Cache(pool, pool[..., :512].abs())
    batch = pf.Batch(torch.arange(4, device="cuda") * query_len, lengths, table)
    assert_agree(ours, theirs, reference.attention(rows, absolute, batch, pf.Mask(causal)).view(ours[0].shape))


@pytest.mark.parametrize(("format", "heads"), [("fp8_656", 128), ("fp8_584", 64)])
def test_sparse_decode_matches_upstream_on_pages_that_append_wrote(upstream, new, format, heads):
    """Upstream takes lengths and a second cache only in V4's format, whose pages it wants padded."""
    is_v4, dim, everywhere = format == "fp8_584", KEY_DIMS[format], torch.arange(PAGES * PAGE_SIZE, device="cuda")
    names = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
    q, sinks, arguments, selections = new(3, 2, heads, dim), 2 * new(heads).float(), {}, []
    for keywords, width, lengths in [(names[0], 128, [128, 0, 7]), (names[1], 320, [1, 0, 300])][: 1 + is_v4]:
        raw = packed_pages(format, PAGES, PAGE_SIZE, "cuda", gap=-PAGE_SIZE * 584 % 576 * is_v4)
        cache, slots = pf.Cache.packed(raw, format), random_slots(3, 2, width)
        pf.append(cache, new(len(everywhere), 1, dim), None, everywhere)
        lens = indices(lengths, "cuda") if is_v4 else None
        arguments |= zip(keywords, (raw[:, :, None], slots, lens), strict=True)
        keys = read_places(cache, (everywhere // PAGE_SIZE, everywhere % PAGE_SIZE))[0][:, 0]
        selections.append((keys, slots.flatten(0, 1), lens.repeat_interleave(2) if is_v4 else None))
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "attn_sink": sinks}
    ours, theirs = decode_both(upstream, q, arguments.pop("k_cache"), None, None, **arguments, **options)
    assert_agree(ours, theirs, magnitude(q.flatten(0, 1), selections, sinks).view(ours[0].shape))


@pytest.mark.parametrize(("heads", "dim"), [(64, 512), (128, 576)])
def test_sparse_prefill_matches_upstream(upstream, new, heads, dim):
    q, kv, sinks = new(5, heads, dim), new(PAGES * PAGE_SIZE - 100, 1, dim), 2 * new(heads).float()
    slots, lens = random_slots(5, 1, 384), indices([384, 0, 1, 129, 300], "cuda")
    arguments = q, kv, slots, SCALE, 512, sinks, lens
    out, tops, lse = flash_mla.flash_mla_sparse_fwd(*arguments)
    their_out, their_tops, their_lse = upstream.flash_mla_sparse_fwd(*arguments, use_legacy=True)
    within = slots[:, 0].where(slots[:, 0] < len(kv), -1)
    assert_agree((out, lse), (their_out, their_lse), magnitude(q, [(kv[:, 0], within, lens)], sinks))
    torch.testing.assert_close(tops, their_tops, rtol=0, atol=1e-4)
