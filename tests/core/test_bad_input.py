"""Each bad argument raises, names itself first, and leaves the caller's memory as it was."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.cases import assert_same_bits, make_case

import pagefold as pf


def refused(name):
    return pytest.raises((ValueError, TypeError), match=rf"^{re.escape(name)}(?!\w).*: .")


def ints(*shape, dtype=torch.int32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def halves(*shape, **options):
    return torch.zeros(shape, dtype=torch.float16, **options)


def cases(*rows):
    """Rows of (argument, bad value), or of (name in the message, {argument: value}) where those differ."""
    return pytest.mark.parametrize(
        ("name", "bad"),
        [(name, bad if isinstance(bad, dict) else {name: bad}) for name, bad in rows],
        ids=[f"{index}-{name}" for index, (name, _) in enumerate(rows)],
    )


@cases(
    ("causal", 1),
    ("window", 0),
    ("window", -1),
    ("window", 2.0),
    ("window", True),
    ("window", np.array([1, 2])),
    ("window", torch.tensor(4)),
    ("lookahead", 3),
    ("lookahead", {"causal": False, "lookahead": -1}),
    ("chunk", 0),
    ("sink_tokens", -1),
    ("sink_tokens", None),
    ("span_reach", 3),
    ("span_reach", (1, 2, 3)),
    ("span_reach", (-1, None)),
)
def test_mask(name, bad):
    with refused(name):
        pf.Mask(**bad)


def test_equal_masks_are_one_key_and_cannot_change():
    assert len({pf.Mask(window=4, span_reach=[0, None]), pf.Mask(True, 4, span_reach=(0, None)), pf.Mask()}) == 2
    with pytest.raises(AttributeError):
        pf.Mask().window = 4


@cases(
    ("query_offsets", [0, 1, 2]),
    ("query_offsets", ints(2)),
    ("query_offsets", ints(3, device="meta")),
    ("seq_lens", torch.zeros(2)),
    ("seq_lens", ints(2, 1)),
    ("page_table", ints(2)),
    ("page_table", ints(3, 4)),
    ("page_table", ints(2, 4, dtype=torch.int16)),
    ("page_table", ints(2, 4, device="meta")),
    ("spans", ints(2, 2)),
    ("spans", ints(2, 1, 3)),
    ("first_key", ints(1)),
    ("causal", True),
    ("causal", ints(1)),
    ("causal", ints(2, dtype=torch.float32)),
    ("causal", ints(2, device="meta")),
    ("sink_tokens", ints(2, 1)),
    ("sink_tokens", ints(2, dtype=torch.bool)),
    ("tree", ints(2)),
    ("tree", ints(2, 1, dtype=torch.int64)),
)
def test_batch(name, bad):
    with refused(name):
        pf.Batch(**{"query_offsets": ints(3), "seq_lens": ints(2)} | bad)


FP8_SIDES = {side: halves(3, 16, 2, 64).to(torch.float8_e4m3fn) for side in "kv"}


@cases(
    ("k", None),
    ("k", halves(3, 16, 2, 64).double()),
    ("k", halves(16, 64)),
    ("k", halves(3, 0, 2, 64)),
    ("k", halves(3, 16, 2, 577)),
    ("k", halves(3, 16, 64, 2).mT),
    ("v", halves(3, 16, 2, 64).float()),
    ("v", halves(4, 16, 2, 64)),
    ("v", halves(3, 16, 2, 513)),
    ("v", halves(3, 16, 2, 64, device="meta")),
    ("k_scale", 1.0),
    ("k_scale", FP8_SIDES | {"k_scale": 0.0}),
    ("k_scale", FP8_SIDES | {"k_scale": torch.ones(3)}),
    ("v_scale", FP8_SIDES | {"v_scale": math.nan}),
    ("v_scale", FP8_SIDES | {"v_scale": halves(2)}),
    ("v_scale", FP8_SIDES | {"v_scale": torch.ones(2, device="meta")}),
)
def test_cache(name, bad):
    with refused(name):
        pf.Cache(**{"k": halves(3, 16, 2, 64), "v": halves(3, 16, 2, 64)} | bad)


@cases(
    ("kv", None),
    ("kv", halves(3, 16, 48).double()),
    ("kv", halves(3, 16, 1, 48)),
    ("kv", halves(3, 0, 48)),
    ("kv", halves(3, 16, 577)),
    ("kv", halves(3, 48, 16).mT),
    ("v_dim", 0),
    ("v_dim", 49),
    ("v_dim", 32.0),
    ("v_dim", {"kv": halves(3, 16, 576), "v_dim": 513}),
    ("kv_scale", 1.0),
    ("kv_scale", {"kv": FP8_SIDES["k"][:, :, 0], "kv_scale": -1.0}),
    ("kv_scale", {"kv": FP8_SIDES["k"][:, :, 0], "kv_scale": torch.ones(2)}),
)
def test_latent_cache(name, bad):
    with refused(name):
        pf.Cache.latent(**{"kv": halves(3, 16, 48), "v_dim": 32} | bad)


@cases(
    ("q", halves(3, 512)),
    ("q", halves(3, 8, 32)),
    ("q", halves(3, 7, 64)),
    ("q", halves(3, 0, 64)),
    ("q", halves(3, 8, 64).bfloat16()),
    ("cache", (halves(3, 16, 2, 64),) * 2),
    ("batch", None),
    ("mask", "causal"),
    ("page_table", {"batch": pf.Batch(ints(2), ints(1))}),
    ("page_table", {"cache": pf.Cache(halves(9, 2, 64), halves(9, 2, 64))}),
    ("max_query_len", -1),
    ("max_seq_len", torch.tensor(5)),
    ("reuse", True),
)
def test_plan(name, bad):
    case = make_case([(3, 20)])
    with refused(name):
        pf.plan(**{"q": case.q, "cache": case.cache, "batch": case.batch} | bad)


@cases(
    ("q", halves(4, 8, 64)),
    ("q", halves(3, 8, 64, device="meta")),
    ("q", halves(3, 8, 64, requires_grad=True)),
    ("q", halves(3, 8, 64).to_sparse()),
    ("q", None),
    ("cache", pf.Cache(*halves(2, 4, 16, 2, 64, device="meta"))),
    ("cache", None),
    ("plan", None),
    ("plan", make_case([(3, 20)], page_size=8).plan()),
    ("q", {"plan": make_case([(2, 20)]).plan()}),
    ("scale", math.nan),
    ("scale", 1e39),
    ("scale", torch.tensor(0.1)),
    ("scale", True),
    ("scale", [1]),
    ("softcap", 0.0),
    ("softcap", math.inf),
    ("sink_logits", torch.zeros(2)),
    ("sink_logits", [0.0] * 8),
    ("sink_logits", torch.zeros(8, requires_grad=True)),
    ("alibi_slopes", torch.zeros(1, 8)),
    ("alibi_slopes", ints(8)),
    ("alibi_slopes", torch.zeros(8, device="meta")),
    ("out", halves(4, 8, 64)),
    ("out", torch.zeros(3, 8, 64)),
    ("out", halves(3, 64, 8).mT),
    ("out", halves(1, 8, 64).expand(3, 8, 64)),
    ("return_lse", 1),
)
def test_attention(name, bad):
    case, out = make_case([(3, 20)]), halves(3, 8, 64)
    good = {"q": case.q, "cache": case.cache, "plan": case.plan(), "out": out, "scale": 1, "return_lse": True}
    for _ in range(2):  # the second round meets what the first left remembered
        with refused(name):
            pf.attention(**good | bad)
        assert not out.any()
        pf.attention(**good | {"out": torch.empty_like(out)})


def test_out_may_not_share_memory_with_an_input(device):
    case = make_case([(3, 20)], device)
    before = [case.q.clone(), case.cache.v.clone()]
    for out in (case.q, case.cache.v.view(-1, 8, 64)[1:4]):
        with refused("out"):
            pf.attention(case.q, case.cache, case.plan(), out=out)
    assert_same_bits([case.q, case.cache.v], before)


def test_out_may_not_share_memory_with_the_numbers_for_each_head():
    case = make_case([(3, 20)], dtype=torch.float32)
    out, lse = torch.ones_like(case.q), torch.zeros(3, 8)
    for name in ("sink_logits", "alibi_slopes"):
        with pytest.raises(ValueError, match=f"^out .* shares memory with {name}"):
            pf.attention(case.q, case.cache, case.plan(), out=out, **{name: out[0, 0, :8]})
    with pytest.raises(ValueError, match=r"^out .* shares memory with sink_logits"):
        pf.merge([case.q, case.q], [lse, lse], sink_logits=out[0, 0, :8], out=out)
    assert (out == 1).all()


def test_tensors_that_want_gradients_are_served_where_none_is_recorded():
    case = make_case([(3, 20)])
    expected = case.run()
    case.q.requires_grad_()
    with torch.no_grad():
        assert_same_bits(case.run(), expected)


@cases(
    ("cache", None),
    ("cache.k", {"cache": pf.Cache(*[halves(3, 16, 2, 64)] * 2)}),
    ("cache.v", {"cache": pf.Cache(halves(3, 16, 2, 64), halves(1, 16, 2, 64).expand(3, -1, -1, -1))}),
    ("k", halves(3, 2, 64)),
    ("k", halves(2, 128)),
    ("k", torch.zeros(2, 2, 64)),
    ("k", halves(2, 2, 64, requires_grad=True)),
    ("v", None),
    ("v", {"cache": pf.Cache.latent(halves(3, 16, 64), 32), "k": halves(2, 1, 64)}),
    ("k", {"cache": pf.Cache.latent(halves(3, 16, 64), 32), "v": None}),
    ("cache.k", {"cache": pf.Cache.latent(halves(1, 16, 64).expand(3, -1, -1), 32), "k": halves(2, 1, 64), "v": None}),
    ("v", halves(2, 2, 32)),
    ("v", halves(2, 2, 64, device="meta")),
    ("slots", [0, 1]),
    ("slots", torch.zeros(2)),
    ("slots", ints(2, 1)),
    ("slots", ints(2, device="meta")),
)
def test_append(name, bad):
    pool, new = halves(2, 3, 16, 2, 64), halves(2, 2, 64) + 1
    good = {"cache": pf.Cache(*pool), "k": new, "v": new, "slots": torch.arange(2)}
    for _ in range(2):
        with refused(name):
            pf.append(**good | bad)
        assert not pool.any()
        pf.append(**good | {"cache": pf.Cache(*pool.clone())})


PART, LSE, ROWS = halves(3, 8, 64) + 1, torch.zeros(3, 8), halves(4, 8, 64)


@cases(
    ("outs", None),
    ("outs", {"outs": [PART], "lses": [LSE]}),
    ("outs", {"lses": [LSE] * 3}),
    ("outs[0]", {"outs": [PART[0], PART[0]]}),
    ("outs[1]", {"outs": [PART, PART.float()]}),
    ("outs[1]", {"outs": [PART, PART[:2]]}),
    ("lses[0]", {"lses": [LSE.T, LSE]}),
    ("lses[1]", {"lses": [LSE, LSE.half()]}),
    ("lses[1]", {"lses": [LSE, LSE.to("meta")]}),
    ("sink_logits", torch.zeros(3)),
    ("out", halves(3, 8, 32)),
    ("out", {"outs": [PART, ROWS[:3]], "out": ROWS[1:]}),
)
def test_merge(name, bad):
    out = halves(3, 8, 64)
    with refused(name):
        pf.merge(**{"outs": [PART, PART], "lses": [LSE, LSE], "out": out} | bad)
    assert not out.any() and not ROWS.any()


@pytest.fixture
def checked(backend, monkeypatch):
    """Index values are checked: on a CPU always, and on a GPU on request."""
    if backend.device == "cuda":
        monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    return backend.device


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("query_offsets", 0, 1),
        ("query_offsets", 2, 1),
        ("query_offsets", 2, 5),
        ("seq_lens", 1, 33),
        ("seq_lens", 1, -1),
        ("seq_lens", 1, 2**32 + 5),
        ("page_table", (1, 1), 6),
        ("page_table", (1, 0), -1),
        ("page_table", (1, 0), 2**32),
        ("first_key", 1, -1),
        ("sink_tokens", 1, -1),
        ("spans", (1, 0, 0), 9),
        ("tree", 3, 0b01),
        ("tree", 3, 0b110),
        ("tree", 2, 0),
        ("tree", 3, 0),
    ],
)
def test_index_values(checked, name, index, value):
    extras = {"first_key": [0, 0], "spans": [[(4, 8)]] * 2, "tree": [0b1, 0b11] * 2, "sink_tokens": [0, 0]}
    case = make_case([(2, 32)] * 2, checked, index_dtype=torch.int64, **extras)
    batch, out = replace(case.batch, page_table=case.batch.page_table[:, :2]), torch.zeros_like(case.q)
    getattr(batch, name)[index] = value
    with refused(name):
        pf.attention(case.q, case.cache, pf.plan(case.q, case.cache, batch), out=out)
    assert not out.any()


def test_a_tree_of_more_than_64_tokens(checked):
    case = make_case([(65, 70)], checked)
    with refused("tree"):
        pf.plan(case.q, case.cache, replace(case.batch, tree=ints(65, dtype=torch.int64, device=checked) - 1))


def test_lengths_past_a_ragged_cache(checked):
    case = make_case([(1, 5), (1, 9)], checked, page_size=None)
    case.batch.seq_lens[1] = len(case.cache.k) - 4
    with refused("seq_lens"):
        case.run()


def test_a_q_that_ends_inside_a_request(checked):
    case = make_case([(3, 20)], checked)
    with refused("q"):
        pf.attention(case.q[:2], case.cache, case.plan())


@pytest.mark.parametrize("slot", [48, -2, 2**32])
def test_a_bad_slot_stops_the_whole_append(checked, slot):
    pool, new = halves(2, 3, 16, 2, 64, device=checked), halves(2, 2, 64, device=checked) + 1
    with refused("slots"):
        pf.append(pf.Cache(*pool), new, new, torch.tensor([0, slot], device=checked))
    assert not pool.any()


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("value", [-1.0, 0.0, math.inf, math.nan])
def test_scales_in_a_tensor(checked, name, value):
    pool, new = torch.zeros(2, 3, 2, 64, device=checked).to(torch.float8_e4m3fn), halves(1, 2, 64, device=checked) + 1
    cache = pf.Cache(*pool, **{name: torch.tensor([1.0, value], device=checked)})
    offsets = torch.arange(2, device=checked)
    with refused(name):
        pf.append(cache, new, new, offsets[:1])
    with refused(name):
        pf.attention(new, cache, pf.plan(new, cache, pf.Batch(offsets, offsets[1:])))
    assert not pool.float().any()


def test_a_scale_that_wants_a_gradient():
    q, offsets = halves(1, 2, 64), torch.arange(2)
    cache = pf.Cache(*torch.zeros(2, 3, 2, 64).to(torch.float8_e4m3fn), v_scale=torch.ones(2, requires_grad=True))
    with refused("v_scale"):
        pf.attention(q, cache, pf.plan(q, cache, pf.Batch(offsets, offsets[1:])))
