"""Bad scales, widths and formats are refused by name, and so are the calls that cannot read a format."""

import re

import pytest
import torch
from support.cases import assert_same_bits, indices, make_case
from support.codings import E4M3, label

import pagefold as pf

BF16, SLOT = torch.bfloat16, indices([0])
FORMATS_OF_NOTE = ["int8_per_token", "fp8_per_token", "nvfp4", (BF16, E4M3)]


def refused(name, reason=""):
    return pytest.raises((ValueError, TypeError), match=rf"^{re.escape(name)}(?!\w)(?=.*{reason}).*: .")


def side(*last, dtype=torch.float32, device="cpu"):
    return torch.zeros((3, 4, 2, *last), dtype=dtype, device=device)


def rows(*cases):
    return pytest.mark.parametrize(("name", "reason", "bad"), cases, ids=[f"{i}-{c[0]}" for i, c in enumerate(cases)])


@rows(
    ("k", "int8 codes need a k_scale", {"k_scale": None}),
    ("k_scale", "float32 tensor", {"k_scale": 0.5}),
    ("k_scale", r"pass \[3, 4, 2\]", {"k_scale": torch.ones(2)}),
    ("k_scale", r"pass \[3, 4, 2\]", {"k_scale": side(1)}),
    ("k_scale", "torch.float32", {"k_scale": side(dtype=BF16)}),
    ("k_scale", "meta", {"k_scale": side(device="meta")}),
    ("k_scale", "leave it out", {"k": side(32)}),
    ("v_scale", r"pass \[3, 4, 2\]", {"v_scale": side().mT}),
    ("v_scale", "torch.float32", {"v_scale": side(dtype=torch.float64)}),
    ("v", "Cache.nvfp4", {"v": side(32, dtype=torch.uint8)}),
    ("v", "head size 513", {"v": side(513, dtype=E4M3)}),
)
def test_scales_for_each_token(name, reason, bad):
    good = {"k": side(32, dtype=torch.int8), "v": side(32, dtype=E4M3), "k_scale": side(), "v_scale": side()}
    pf.Cache(**good)
    with refused(name, reason):
        pf.Cache(**good | bad)


@rows(
    ("k", r"k.view\(torch.uint8\)", {"k": side(16, dtype=torch.int8)}),
    ("k", "list", {"k": [0]}),
    ("k", "head size 24.*multiple of 16", {"k": side(12, dtype=torch.uint8)}),
    ("k", "head size 592", {"k": side(296, dtype=torch.uint8)}),
    ("v", "head size 528", {"v": side(264, dtype=torch.uint8)}),
    ("v", "Cache.nvfp4 with their block scales", {"v_block_scales": None}),
    ("k_block_scales", r"view\(torch.float8_e4m3fn\)", {"k_block_scales": side(2, dtype=torch.uint8)}),
    ("k_block_scales", "float8_e4m3fn", {"k_block_scales": side(2)}),
    ("k_block_scales", r"pass \[3, 4, 2, 2\]", {"k_block_scales": side(1, dtype=E4M3)}),
    ("k_block_scales", "last must be 1", {"k_block_scales": side(2, dtype=E4M3).mT}),
    ("k_block_scales", "None", {"k_block_scales": None, "v_block_scales": None}),
    ("v_block_scales", "meta", {"v_block_scales": side(2, dtype=E4M3, device="meta")}),
    ("k_scale", "positive", {"k_scale": 0.0}),
    ("v_scale", "one element", {"v_scale": side()}),
)
def test_nvfp4(name, reason, bad):
    good = {"k": side(16, dtype=torch.uint8), "v": side(16, dtype=torch.uint8)}
    good |= {"k_block_scales": side(2, dtype=E4M3), "v_block_scales": side(2, dtype=E4M3)}
    pf.Cache.nvfp4(**good)
    with refused(name, reason):
        pf.Cache.nvfp4(**good | bad)


@rows(
    ("shape", "kv_heads", {"shape": (4, 32)}),
    ("shape[1]", "at least 1", {"shape": (3, 0, 2, 32)}),
    ("shape[3]", "int", {"shape": (3, 4, 2, 32.0)}),
    ("shape", "head size 40.*multiple of 16", {"shape": (3, 4, 2, 40)}),
    ("shape", "for values too", {"shape": (3, 4, 2, 576)}),
    ("v_dim", "multiple of 16", {"v_dim": 8}),
    ("format", "'int8_per_token'", {"format": torch.int8}),
    ("format", "'nvfp4'", {"format": "fp8_656"}),
    ("format", "pair", {"format": ["nvfp4"] * 3}),
    ("format", "only one", {"format": (BF16, torch.float16)}),
)
def test_zeros(name, reason, bad):
    with refused(name, reason):
        pf.Cache.zeros(**{"shape": (3, 4, 2, 32), "format": "nvfp4"} | bad)


@rows(
    ("cache", "pagefold.Cache", {"cache": side(32)}),
    ("slots", "int32", {"slots": torch.zeros(1)}),
    ("slots", "tokens", {"slots": SLOT[None]}),
    ("slots", "meta", {"slots": SLOT.to("meta")}),
    ("dtype", "float32", {"dtype": E4M3}),
    ("k", "requires_grad", {"cache": pf.Cache(side(32).requires_grad_(), side(32))}),
)
def test_read(name, reason, bad):
    with refused(name, reason):
        pf.read(**{"cache": pf.Cache(side(32), side(32)), "slots": SLOT} | bad)


def test_a_latent_takes_no_scales_for_each_token():
    with refused("kv_scale", "one element"):
        pf.Cache.latent(side(32, dtype=E4M3)[:, :, 0], 16, kv_scale=side()[:, :, :1])


@pytest.mark.parametrize("format", [(BF16, "nvfp4"), ("nvfp4", BF16)], ids=label)
def test_q_and_new_tokens_have_the_dtype_of_a_side_that_is_not_quantised(format):
    cache, new = pf.Cache.zeros((4, 2, 32), format), torch.ones(1, 2, 32)
    with refused("k", "bfloat16"):
        pf.append(cache, new, new, SLOT)
    with refused("q", "bfloat16"):
        pf.plan(new, cache, pf.Batch(indices([0, 1]), indices([1])))


def test_append_refuses_scales_that_share_memory_or_need_gradients(backend):
    device = backend.device
    codes, scales = torch.zeros(2, 3, 4, 2, 32, dtype=torch.int8, device=device), side(device=device)
    new = scales.new_ones(1, 2, 32)
    for name, reason, v_scale in (
        ("cache.k_scale", "shares memory with cache.v_scale", scales),
        ("cache.v_scale", "do not expand it", scales.new_zeros(1).expand(3, 4, 2)),
        ("cache.k", "shares memory with cache.v_scale", codes[0].view(torch.float32)[..., 7]),
        ("v_scale", "requires_grad", side(device=device).requires_grad_()),
    ):
        with refused(name, reason):
            pf.append(pf.Cache(*codes, k_scale=scales, v_scale=v_scale), new, new, SLOT.to(device))
    assert not codes.any() and not scales.any()


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_out_may_not_lie_on_the_scales_even_in_a_repeated_call(backend, sparse):
    case = make_case(
        [(1, 20)], backend.device, heads=(2, 2), dims=(16, 16), dtype=torch.float32, kv_dtype="int8_per_token"
    )
    keys, before = (case.cache, case.plan()), case.cache.v_scale.clone()

    def attend(out):
        pf.sparse_attention(case.q, keys, scale=1.0, out=out) if sparse else pf.attention(case.q, *keys, out=out)

    attend(torch.empty_like(case.q))
    with refused("out", r"shares memory with .*cache\.v_scale"):
        attend(case.cache.v_scale.flatten()[:32].view(1, 2, 16))
    assert_same_bits(case.cache.v_scale, before)


@pytest.mark.parametrize(("format", "name"), [("int8_per_token", "v_scale"), ("nvfp4", "k_block_scales")])
def test_scales_are_watched_and_their_writes_are_counted(backend, format, name):
    cache, slots = pf.Cache.zeros((3, 4, 2, 32), format, device=backend.device), SLOT.to(backend.device)
    new, scales = torch.ones(1, 2, 32, device=backend.device), getattr(cache, name)
    version = scales._version
    pf.append(cache, new, new, slots)
    assert scales._version > version
    scales.untyped_storage().resize_(0)
    for call in (lambda: pf.append(cache, new, new, slots), lambda: pf.read(cache, slots)):
        with refused(f"cache.{name}", "outside its storage"):
            call()


@pytest.mark.parametrize("format", FORMATS_OF_NOTE, ids=label)
def test_calls_that_cannot_read_a_format_say_so(format):
    cache, q = pf.Cache.zeros((2, 4, 1, 32), format), torch.ones(1, 1, 32, dtype=BF16)
    batch = pf.Batch(indices([0, 1]), indices([1]), indices([[0]]))
    with refused("cache", "which top_k does not read"):
        pf.indexer.top_k(q, q[..., 0], cache, batch, 1)
    with refused("state", "which compress does not read"):
        pf.compress(cache, batch, batch.page_table, 4, ratio=2, tokens=1)
    with refused("cache", "pass a Cache.latent"):
        pf.mla.plan(q, cache, (q, q), batch)
