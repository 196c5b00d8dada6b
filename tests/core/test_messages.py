"""An error's remedy is the right one: following it gives what the caller meant."""

import math
import re

import pytest
import torch
from support.cases import FP8, indices, make_case

import pagefold as pf
from pagefold.compat import flash_attn


def message(kind, call, *arguments, **options):
    with pytest.raises(kind) as error:
        call(*arguments, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("window", -1, ValueError),
        ("window", 0, ValueError),
        ("window", math.inf, TypeError),
        ("window", (-1, -1), TypeError),
        ("lookahead", -1, ValueError),
        ("chunk", 0, ValueError),
        ("chunk", -1, ValueError),
        ("span_reach", (-1, 0), ValueError),
        ("span_reach", (0, -1), ValueError),
    ],
)
def test_another_librarys_no_limit_is_answered_with_none(name, value, kind):
    assert re.fullmatch(rf"{name}=.*, or None for no limit", message(kind, pf.Mask, False, **{name: value}))


def test_a_soft_cap_of_zero_is_answered_with_none():
    case = make_case([(1, 4)])
    assert re.match(
        "softcap=0.0: .* or None", message(ValueError, pf.attention, case.q, case.cache, case.plan(), softcap=0.0)
    )


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bool, TypeError), (torch.int64, ValueError)])
def test_the_recipe_for_a_tree_gives_its_words(dtype, kind):
    mask = torch.stack([torch.eye(64), torch.ones(64, 64).tril()]).to(dtype)
    text = message(kind, pf.Batch, indices([0, 64, 128]), indices([64, 64]), tree=mask)
    words = eval(text.partition("the words are ")[2], {"torch": torch, "mask": mask})
    assert [word % 2**64 for word in words.tolist()] == [2**i for i in range(64)] + [2 * 2**i - 1 for i in range(64)]
    assert pf.Batch(indices([0, 64, 128]), indices([64, 64]), tree=words).tree is words


CODES = torch.ones(1, 16, 1, 8).to(FP8[0])
TAKERS_OF_FP8 = {
    "k": lambda side: pf.Cache(side, CODES).k,
    "v": lambda side: pf.Cache(CODES, side).v,
    "kv": lambda side: pf.Cache.latent(side[:, :, 0], 8).k,
    "v_cache": lambda side: flash_attn.flash_attn_with_kvcache(torch.ones(1, 1, 1, 8), CODES, side),
    "k_cache": lambda side: flash_attn.flash_attn_with_kvcache(torch.ones(1, 1, 1, 8), side, CODES),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("name", TAKERS_OF_FP8)
def test_fp8_as_bytes_is_to_be_viewed(name, dtype):
    raw = CODES.view(dtype)
    text = message(TypeError, TAKERS_OF_FP8[name], raw)
    assert text.startswith(f"{name} has dtype {dtype}") and "Cache.packed" in text and "convert" not in text
    mended = eval(re.search(r"pass (\S+\))", text)[1], {"torch": torch, name: raw})
    assert (TAKERS_OF_FP8[name](mended).float() == 1).all()


@pytest.mark.parametrize("dtype", [*FP8, torch.int8, torch.int32])
def test_packed_bytes_of_another_dtype_are_to_be_viewed(dtype):
    raw = torch.zeros(1, 4, 656, dtype=torch.uint8).view(dtype)
    assert "pass raw.view(torch.uint8)" in message(TypeError, pf.Cache.packed, raw, "fp8_656")


def test_new_tokens_in_fp8_need_their_scale():
    text = message(TypeError, pf.append, pf.Cache(CODES, CODES.clone()), CODES[0], CODES[0], torch.arange(16))
    assert text.startswith("k has dtype") and "each code times its scale" in text


def test_an_out_is_not_to_be_converted():
    case = make_case([(1, 4)])
    text = message(TypeError, pf.attention, case.q, case.cache, case.plan(), out=case.q.float())
    assert text == "out has dtype torch.float32: allocate it as torch.float16"
