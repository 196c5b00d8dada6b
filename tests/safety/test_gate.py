"""Every tensor of every call passes one gate, eager and compiled, and what is written tells autograd."""

import itertools

import pytest
import torch
from support.cases import assert_same_bits, indices, make_case

import pagefold as pf


def tensors_and_calls(device):
    """Each tensor has a storage of its own. A call comes with the tensors that it takes, and those that it writes."""
    case = make_case([(2, 20), (1, 9)], device, dtype=torch.float32, poison=0.0, first_key=[0, 1], spans=[[(2, 4)]] * 2)
    cache, batch, plan = pf.Cache(case.cache.k.clone(), case.cache.v.clone()), case.batch, case.plan()
    part, lse = case.run(plan)
    t = {"q": case.q, "out": part.clone(), "part": part, "lse": lse, "sink_logits": lse[0].clone()}
    t |= {"k": part[:, :2].clone(), "v": part[:, 2:4].clone(), "cache.k": cache.k, "cache.v": cache.v}
    t |= {"slots": indices([1, -1, 5], device), "lens": indices([1, 2, 0], device)}
    t |= {"cos_sin": part[0, :, :4].clone(), "positions": indices([0, 1, 2], device), "rotated": case.q.clone()}
    t |= {"source": indices([1, 2], device), "target": indices([1, -1], device)}
    t |= {"chosen": indices([[1, 2]] * 3, device)}
    t |= {name: value for name, value in vars(batch).items() if value is not None}
    chosen, ends = pf.Selection(cache, t["chosen"], t["lens"]), {"out": t["out"], "sink_logits": t["sink_logits"]}
    attended, sides = "q cache.k cache.v sink_logits out", "cache.k cache.v"
    new, rotary = (t["k"], t["v"], t["slots"]), pf.Rotary(t["cos_sin"], t["positions"])
    calls = {
        "plan": (lambda: pf.plan(t["q"], cache, batch), "query_offsets seq_lens page_table spans first_key", ""),
        "attention": (lambda: pf.attention(t["q"], cache, plan, **ends), attended, "out"),
        "sparse": (lambda: pf.sparse_attention(t["q"], chosen, scale=1.0, **ends), attended + " chosen lens", "out"),
        "reference": (lambda: pf.reference.attention(t["q"], cache, batch), "q cache.k cache.v seq_lens", ""),
        "merge": (lambda: pf.merge([part, part], [lse, lse], **ends), "part lse sink_logits out", "out"),
        "append": (lambda: pf.append(cache, t["k"], t["v"], t["slots"]), "k v slots " + sides, sides),
        "rotary": (
            lambda: pf.append(cache, *new, rotary=rotary, q=t["rotated"]),
            "k cos_sin positions rotated cache.k",
            sides + " rotated",
        ),
        "copy": (lambda: pf.copy_slots([cache], t["source"], t["target"]), "source target " + sides, sides),
    }
    return t, calls


CALLS = ["plan", "attention", "sparse", "merge", "append", "rotary", "copy"]
NAMES = {"chosen": "slots", "part": "outs", "lse": "lses", "rotated": "q"}


def prepared(device, name, compiled):
    tensors, calls = tensors_and_calls(device)
    call, taken, written = calls[name]
    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, backend="eager", fullgraph=True)
    call(), call()
    return tensors, call, taken.split(), written.split()


@pytest.mark.parametrize(("name", "compiled"), [*itertools.product(CALLS, [False, True]), ("reference", False)])
def test_a_freed_or_shrunk_storage_is_refused_until_it_is_restored(device, name, compiled):
    tensors, call, taken, _ = prepared(device, name, compiled)
    expected = tensors["out"].clone()
    for argument in taken:
        tensor = tensors[argument]
        values, storage = tensor.clone(), tensor.untyped_storage()
        size = storage.nbytes()
        for left in (0, tensor.nbytes // 2):
            storage.resize_(left)
            named = "" if compiled else NAMES.get(argument, argument)
            with pytest.raises((ValueError, RuntimeError) if compiled else ValueError, match=f"{named}.* lies outside"):
                call()
        storage.resize_(size)
        tensor.copy_(values)
        call()
        assert_same_bits(tensors["out"], expected)


def test_a_compiled_function_refuses_a_freed_tensor_before_it_converts_it():
    parts, lses, sinks = torch.ones(2, 3, 4, 16)[..., ::2], torch.zeros(2, 3, 4), torch.zeros(4).bfloat16()
    call = torch.compile(lambda: pf.merge(parts, lses, sink_logits=sinks), backend="aot_eager", fullgraph=True)
    call()
    for name, tensor in (("parts", parts), ("sinks", sinks)):
        size = tensor.untyped_storage().nbytes()
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"{name}.* lies outside"):
            call()
        tensor.untyped_storage().resize_(size)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CALLS[1:])
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(device, name, compiled):
    tensors, call, _, written = prepared(device, name, compiled)
    weight = torch.ones((), device=device, requires_grad=True)
    for argument in written:
        loss = (weight * tensors[argument][:1]).sum()
        call()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("name", ["query_offsets", "seq_lens", "page_table", "first_key"])
def test_a_batch_whose_tensor_was_resized_is_refused(name):
    case = make_case([(1, 9)] * 3, first_key=[0] * 3)
    tensor = getattr(case.batch, name)
    tensor.resize_(2, *tensor.shape[1:])
    for call in (case.plan, case.exact, lambda: pf.indices.window_slots(case.batch, case.mask, 16, tokens=3, width=9)):
        with pytest.raises(ValueError, match=r"has shape .* seq_lens"):
            call()


def test_planning_reads_no_memory_of_q_or_the_cache():
    case = make_case([(1, 9)])
    q, k = case.q.clone(), case.cache.k.clone()
    for tensor in (q, k):
        tensor.untyped_storage().resize_(0)
    case.check(case.run(pf.plan(q, pf.Cache(k, k), case.batch)))


@pytest.mark.parametrize("name", ["q", "sink_logits"])
def test_a_lazily_negated_view_is_refused(name):
    case = make_case([(1, 9)], dtype=torch.float32)
    plan, given = case.plan(), {"q": case.q, "sink_logits": torch.ones(8)}
    pf.attention(cache=case.cache, plan=plan, **given)
    with pytest.raises(ValueError, match=f"^{name} is a lazily negated view"):
        pf.attention(cache=case.cache, plan=plan, **given | {name: torch._neg_view(given[name])})


def test_a_write_over_the_scales_is_refused():
    case = make_case([(1, 9)], dtype=torch.float32, kv_dtype=torch.float8_e4m3fn)
    out = torch.ones_like(case.q)
    cache, plan = pf.Cache(case.cache.k, case.cache.v, k_scale=out[0, 0, :1]), case.plan()
    pf.attention(case.q, cache, plan, out=out.clone())
    with pytest.raises(ValueError, match=r"^out is written but shares memory with cache\.k_scale"):
        pf.attention(case.q, cache, plan, out=out)


def test_slots_that_lie_in_the_cache_are_read_before_it_is_written():
    k, v = torch.zeros(2, 4, 1, 4)
    slots = k.view(torch.int32)[0, 0, :2].copy_(torch.tensor([0, 3]))
    pf.append(pf.Cache(k, v), torch.ones(2, 1, 4), torch.ones(2, 1, 4), slots)
    assert k[:, 0, 0].tolist() == v[:, 0, 0].tolist() == [1, 0, 0, 1]
