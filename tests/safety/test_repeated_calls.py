"""What is remembered of one call never stands in for something that differs in the next."""

import threading
from dataclasses import replace

import pytest
import torch
from support.cases import Guarded, assert_same_bits, make_case

import pagefold as pf
from pagefold._core import append, attention, memo

E4M3 = torch.float8_e4m3fn


def test_a_repeated_call_is_checked_once(monkeypatch):
    checked, check = [], attention._checked
    memo.checked_calls.clear()
    monkeypatch.setattr(attention, "_checked", lambda *given, **named: checked.append(1) or check(*given, **named))
    for seed in range(3):
        make_case([(3, 20)], seed=seed).check()
    assert len(checked) == 1


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
def test_calls_of_one_layout_read_their_own_tensors(backend, kv_dtype):
    def case(seed, lengths):
        sinks = torch.randn(8, generator=torch.Generator().manual_seed(seed)).half()
        shape = {"dims": (128, 128), "kv_dtype": kv_dtype, "index_dtype": (torch.int32, torch.int64)[seed // 2]}
        return make_case([(1, length) for length in lengths], backend.device, seed=seed, sink_logits=sinks, **shape)

    cases = [case(0, [20, 40]), case(1, [33, 17]), case(2, [1, 64])]  # of five pages each
    for each in cases:
        each.check()


def test_one_layout_at_another_alignment(backend):
    case = make_case([(2, 20)], backend.device)
    memory, plan = case.q.new_empty(case.q.numel() + 1), case.plan()
    for q in (memory[:-1], memory[1:], memory[:-1]):
        case.check(replace(case, q=q.view_as(case.q).copy_(case.q)).run(plan))


@pytest.mark.parametrize("through_operator", [False, True])
def test_each_option_and_stride_counts(backend, through_operator, monkeypatch):
    if through_operator:
        monkeypatch.setattr(attention, "traced", lambda *_: True)
    case = make_case([(2, 20)], backend.device)
    slopes = torch.linspace(0.1, 1, 8, device=backend.device)
    for options in ({}, {"scale": 0.3}, {"scale": -0.3}, {"softcap": 0.5}, {"alibi_slopes": slopes}, {}):
        replace(case, options=options).check()
    replace(case, q=Guarded(case.q).view).check()
    replace(case, cache=pf.Cache(Guarded(case.cache.k).view, Guarded(case.cache.v).view)).check()


@pytest.mark.parametrize("name", ["q", "cache.k", "cache.v", "sink_logits", "alibi_slopes"])
@pytest.mark.parametrize("end", ["first", "last"])
def test_an_out_that_shares_one_element_is_refused_after_one_that_does_not(name, end):
    case = make_case([(3, 20)], dtype=torch.float32)
    given = {"q": case.q, "cache.k": case.cache.k, "cache.v": case.cache.v}
    given |= {"sink_logits": torch.ones(8), "alibi_slopes": torch.ones(8)}
    size, count = case.q.numel(), given[name].numel()
    memory = torch.zeros(2 * size + count)
    given[name] = memory[size:-size].view_as(given[name]).copy_(given[name])
    q, cache = given.pop("q"), pf.Cache(given.pop("cache.k"), given.pop("cache.v"))
    beside, inside = (0, 1) if end == "first" else (size + count, size + count - 1)
    pf.attention(q, cache, case.plan(), out=memory[beside:][:size].view_as(q), **given)
    with pytest.raises(ValueError, match=f"^out .* shares memory with {name}"):
        pf.attention(q, cache, case.plan(), out=memory[inside:][:size].view_as(q), **given)


@pytest.mark.parametrize("name", ["q", "k"])
def test_a_gradient_is_refused_after_a_call_that_wanted_none(name):
    case = make_case([(3, 20)])
    case.run()
    {"q": case.q, "k": case.cache.k}[name].requires_grad_()
    with torch.no_grad():
        case.run()
    with pytest.raises(ValueError, match=f"^{name} has requires_grad"):
        case.run()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["q", "out"])
@pytest.mark.parametrize(
    "convert",
    [lambda dense: torch.nested.nested_tensor(list(dense)), torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse],
    ids=["nested", "csr", "coo"],
)
def test_a_tensor_without_strides_is_refused_after_a_dense_one(name, convert):
    case = make_case([(3, 20)])
    good = {"q": case.q, "cache": case.cache, "plan": case.plan(), "out": torch.ones_like(case.q)}
    pf.attention(**good)
    with pytest.raises(TypeError, match=f"^{name} is .*: pass a dense tensor"):
        pf.attention(**good | {name: convert(torch.ones_like(case.q))})


def test_alibi_is_refused_on_a_shard_after_a_plan_without_one():
    case = make_case([(3, 20)], alibi_slopes=torch.ones(8))
    case.run()
    with pytest.raises(ValueError, match=r"^alibi_slopes"):
        replace(case, batch=replace(case.batch, shard=(0, 2))).run()


CHANGES = {
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
    "resize_": lambda tensor: tensor.resize_(len(tensor) + 1, *tensor.shape[1:]),
    "as_strided_": lambda tensor: tensor.as_strided_(tensor.shape, [0] * tensor.ndim),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["k", "v", "k_scale", "kv", "kv_scale"])
@pytest.mark.parametrize("used", [False, True])
def test_a_cache_whose_tensor_was_changed_in_place_is_refused(change, name, used):
    sides = {side: torch.zeros(2, 4, 1, 8).to(E4M3) for side in ("k", "v")} | {"k_scale": torch.ones(1)}
    latent = {"kv": torch.zeros(2, 4, 8).to(E4M3), "kv_scale": torch.ones(1)}
    cache = pf.Cache(**sides) if name in sides else pf.Cache.latent(v_dim=4, **latent)
    q, ramp = torch.ones(1, 1, 8), torch.arange(2)
    plan = pf.plan(q, cache, pf.Batch(ramp, ramp[1:], ramp[None]))
    calls = [
        lambda: pf.append(cache, q, q if name in sides else None, ramp[:1]),
        lambda: pf.attention(q, cache, plan, scale=1.0),
    ]
    for call in calls * used:
        call()
    CHANGES[change]((sides | latent)[name])
    for call in calls:
        with pytest.raises(ValueError, match=rf"^cache\.{name} was changed in place.*: make a new Cache"):
            call()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_freed_cache_is_refused_until_it_has_memory_again(device, compiled):
    case = make_case([(3, 20)], device)
    attention = torch.compile(pf.attention, fullgraph=True, backend="eager") if compiled else pf.attention
    plan, v = case.plan(), case.cache.v
    expected, saved, size = attention(case.q, case.cache, plan), v.clone(), v.untyped_storage().nbytes()
    v.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^cache\.v lies outside its storage.* 0 bytes"):
        attention(case.q, case.cache, plan)
    with pytest.raises(ValueError, match=r"^cache\.v lies outside its storage"):
        pf.append(case.cache, case.q[:, :2], case.q[:, :2], torch.arange(3, device=device))
    decoy = torch.zeros_like(saved)  # likely at the old address
    v.untyped_storage().resize_(size)
    v.copy_(saved)
    assert_same_bits(attention(case.q, case.cache, plan), expected)
    assert not decoy.any()


def test_threads_share_what_is_remembered_while_it_overflows(device, monkeypatch):
    monkeypatch.setattr(memo, "_CAPACITY", 2)
    cases = [make_case([(1 + seed % 3, 20)], device, seed=seed) for seed in range(6)]
    expected, results = [case.run() for case in cases], [[] for _ in cases]
    threads = [
        threading.Thread(target=lambda case=case, own=own: own.extend(case.run() for _ in range(50)))
        for case, own in zip(cases, results, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for wanted, own in zip(expected, results, strict=True):
        assert len(own) == 50
        for result in own:
            assert_same_bits(result, wanted)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_freed_weight_is_refused_and_not_taken_for_an_absent_one(device, compiled):
    case = make_case([(3, 20)], device, dtype=torch.float32)
    (out, lse), plan, table = case.run(), case.plan(), case.batch.page_table
    state = pf.Cache(case.cache.k[:, :, :1, :8], case.cache.v[:, :, :1, :8])
    calls = [
        ("sink_logits", lambda w: pf.attention(case.q, case.cache, plan, sink_logits=w)),
        ("alibi_slopes", lambda w: pf.attention(case.q, case.cache, plan, alibi_slopes=w)),
        ("sink_logits", lambda w: pf.sparse_attention(case.q, (case.cache, plan), scale=1.0, sink_logits=w)),
        ("sink_logits", lambda w: pf.merge([out, out], [lse, lse], sink_logits=w)),
        ("bias", lambda w: pf.compress(state, case.batch, table, 16, ratio=1, tokens=3, bias=w)),
    ]
    for name, call in calls:
        call = torch.compile(call, fullgraph=True, backend="eager") if compiled else call
        freed = torch.ones((1, 8) if name == "bias" else 8, device=device)
        call(freed)
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=(r"^L\['w'\]" if compiled else f"^{name}") + " lies outside its storage"):
            call(freed)


def ramp_of(tokens, device="cpu"):
    return torch.arange(1.0, 1 + tokens * 32, device=device).view(tokens, 2, 16)


@pytest.mark.parametrize("counts", [(0, 1, 2, 7, 3), (7, 2, 3, 1, 0)], ids=str)
def test_append_is_checked_once_for_all_counts_of_several_tokens(backend, counts, monkeypatch):
    checked, check = [], append._check
    memo.checked_calls.clear()
    monkeypatch.setattr(append, "_check", lambda *given: checked.append(len(given[1])) or check(*given))
    memory, slots = ramp_of(9, backend.device), torch.arange(7, device=backend.device)
    for tokens, shift in zip(counts, (0, 0, 1, 0, 1), strict=True):
        pool, k = torch.zeros(2, 8, 2, 16, device=backend.device), memory.view(-1)[shift:][: 7 * 32].view(7, 2, 16)
        new = k[:tokens], memory[2:][:tokens]
        pf.append(pf.Cache(*pool), *new, slots[:tokens])
        assert torch.equal(pool[:, :tokens], torch.stack(new)) and not pool[:, tokens:].any()
    assert sorted(min(tokens, 2) for tokens in checked) == [0, 1, 2]


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["k", "v", "slots"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good: good[:4], "has shape"),
        (lambda good: good.flatten()[0], "has shape"),
        (lambda good: good.double(), "has dtype"),
        (lambda good: good.to("meta"), "is on meta"),
        (lambda good: good.tolist(), "is a list"),
        (lambda good: good.to_sparse(), "pass a dense tensor"),
        (lambda good: torch.nested.nested_tensor([good]), "pass a dense tensor"),
        (torch._neg_view, "lazily negated"),
        (shrunk, "lies outside its storage"),
    ],
)
def test_a_bad_append_is_refused_after_a_shorter_good_one(name, spoil, message):
    cache, good = pf.Cache(*torch.zeros(2, 8, 2, 16)), {"k": ramp_of(5), "v": ramp_of(5), "slots": torch.arange(5)}
    pf.append(cache, **{key: each[:2] for key, each in good.items()})
    with pytest.raises((TypeError, ValueError), match=message):
        pf.append(cache, **good | {name: spoil(good[name])})
    assert not cache.k[2:].any()


def test_a_longer_append_notices_that_its_last_tokens_lie_in_the_cache():
    memory = ramp_of(12)
    cache, expected = pf.Cache(memory[4:], torch.zeros(8, 2, 16)), memory[:6].clone()
    for tokens in (2, 6):
        memory.copy_(ramp_of(12))
        pf.append(cache, new := memory[:tokens], new, torch.arange(tokens))
    assert torch.equal(cache.k[:6], expected) and torch.equal(cache.v[:6], expected)
