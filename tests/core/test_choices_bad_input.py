"""Bad blocks, biases and arguments of `key_mass` are refused by name, at a first call and at a later one."""

import re
from dataclasses import replace

import pytest
import torch
from support.cases import make_case

import pagefold as pf

IDS, VALUES = torch.zeros((3, 2, 4), dtype=torch.int32), torch.zeros(3, 8, 5)


def refused(name):
    return pytest.raises((ValueError, TypeError), match=rf"^{re.escape(name)}(?![\w.]).*: .")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("ids", lambda: pf.Blocks(IDS[0], 4)),
        ("ids", lambda: pf.Blocks(IDS.float(), 4)),
        ("ids", lambda: pf.Blocks(IDS.tolist(), 4)),
        ("size", lambda: pf.Blocks(IDS, 0)),
        ("size", lambda: pf.Blocks(IDS, 4.0)),
        ("tail", lambda: pf.Blocks(IDS, 4, tail="no")),
        ("values", lambda: pf.Bias(VALUES[0], "position")),
        ("values", lambda: pf.Bias(VALUES.bool(), "position")),
        ("by", lambda: pf.Bias(VALUES, "key")),
    ],
)
def test_constructors(name, make):
    with refused(name):
        make()


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("blocks", IDS),
        ("blocks.ids", pf.Blocks(IDS[:2], 4)),
        ("blocks.ids", pf.Blocks(IDS.repeat(1, 4, 1), 4)),
        ("blocks.ids", pf.Blocks(IDS.to("meta"), 4)),
        ("bias", VALUES),
        ("bias.values", pf.Bias(VALUES[:2], "position")),
        ("bias.values", pf.Bias(VALUES[:, :2], "position")),
        ("bias.values", pf.Bias(VALUES.to("meta"), "position")),
        ("bias.values", pf.Bias(VALUES.clone().requires_grad_(), "position")),
    ],
)
def test_calls_after_a_good_one(name, bad):
    case = make_case([(3, 20)], blocks=pf.Blocks(IDS, 4), bias=pf.Bias(VALUES, "position"))
    plan, out = case.plan(), torch.zeros_like(case.q)
    lse, options = case.run(plan)[1], case.options | {name.partition(".")[0]: bad}
    with refused(name):
        pf.attention(case.q, case.cache, plan, out=out, return_lse=True, **options)
    with refused(name):
        pf.key_mass(case.q, case.cache, plan, lse, width=20, **options)
    assert not out.any()


@pytest.mark.parametrize("name", ["blocks.ids", "bias.values"])
def test_storage_that_was_freed_since_the_last_call(name):
    case = make_case([(3, 20)], blocks=pf.Blocks(IDS.clone(), 4), bias=pf.Bias(VALUES.clone(), "position"))
    plan, (option, field) = case.plan(), name.split(".")
    lse = case.run(plan)[1]
    getattr(case.options[option], field).untyped_storage().resize_(0)
    with refused(name):
        case.run(plan)
    with refused(name):
        pf.key_mass(case.q, case.cache, plan, lse, width=20, **case.options)


def test_out_may_not_hold_the_bias():
    case = make_case([(3, 20)])
    out, plan = torch.zeros_like(case.q), case.plan()
    pf.attention(case.q, case.cache, plan, bias=pf.Bias(out.clone(), "distance"), out=out)
    with refused("out"):
        pf.attention(case.q, case.cache, plan, bias=pf.Bias(out, "distance"), out=out)


def test_a_shard_lacks_positions():
    case = make_case([(3, 20)])
    case = replace(case, batch=replace(case.batch, shard=(0, 2)))
    for name, option in {"blocks": pf.Blocks(IDS, 4), "bias": pf.Bias(VALUES, "position")}.items():
        with refused(name):
            replace(case, options={name: option}).run()
    with refused("plan"):
        pf.key_mass(case.q, case.cache, case.plan(), torch.zeros(3, 8), width=20)


@pytest.mark.parametrize(
    ("name", "bad"),
    [("lse", torch.zeros(8, 3)), ("lse", torch.zeros(3, 8).half()), ("lse", None), ("width", -1), ("width", 2.0)],
)
def test_key_mass(name, bad):
    case = make_case([(3, 20)])
    with refused(name):
        pf.key_mass(case.q, case.cache, case.plan(), **{"lse": torch.zeros(3, 8), "width": 20} | {name: bad})
