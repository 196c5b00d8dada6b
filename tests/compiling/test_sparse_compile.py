"""Sparse attention and packed caches under torch.compile(fullgraph=True), and in a CUDA graph."""

import pytest
import torch
from support.cases import assert_same_bits, check_later_pairs, indices
from support.sparse_cases import make_sparse, packed_pages

import pagefold as pf


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield


@pytest.mark.parametrize(("compiler", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_a_compiled_layer_gives_the_bits_of_an_eager_one(device, compiler, dynamic):
    case = make_sparse([(None, 20)], device, tokens=2)
    (chosen,), slots = case.selections, indices([16, 17], device)
    batch = pf.Batch(*(indices(values, device) for values in ([0, 2], [2], [[1]])))
    pools = [packed_pages("fp8_584", 2, 16, device) for _ in range(2)]
    plan = pf.plan(case.q, pf.Cache.packed(pools[0], "fp8_584"), batch)

    def layer(q, raw, rows, lens, wide):
        window = pf.Cache.packed(raw, "fp8_584")
        pf.append(window, q[:, :1], None, slots)
        selection = pf.Selection(chosen.cache, rows, lens)
        _, lse = pf.sparse_attention(q, (window, plan), selection, out=wide[:, 1:], return_lse=True, **case.options)
        return wide, lse, pf.attention(q, window, plan, scale=0.05)

    compiled = torch.compile(layer, fullgraph=True, backend=compiler, dynamic=dynamic)
    results = [
        run(case.q, raw, chosen.slots, chosen.lens, case.q.new_zeros(2, 17, 512))
        for run, raw in zip((layer, compiled), pools, strict=True)
    ]
    assert_same_bits(*results)
    assert_same_bits(pools[1]._base, pools[0]._base)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_later_pair_is_read_and_checked_like_the_first(device, compiled):
    case = make_sparse([(None, 20)], device, dims=(576, 512))
    out = torch.empty_like(case.q[..., :512])

    def attend(latent, rope):
        return pf.sparse_attention((latent, rope), *case.selections, out=out, return_lse=True, **case.options)

    check_later_pairs(case, attend, compiled)


def test_a_compiled_call_checks_its_slots():
    case = make_sparse([("fp8_528", 4)], lens=False)
    attend = torch.compile(pf.sparse_attention, fullgraph=True, backend="aot_eager")
    case.check(attend(case.q, *case.selections, return_lse=True, **case.options))
    case.selections[0].slots[1, 2] = 80
    with pytest.raises(ValueError, match=r"slots\[1, 2\] is 80"):
        attend(case.q, *case.selections, return_lse=True, **case.options)


@pytest.mark.gpu
def test_a_captured_call_follows_its_slots_and_never_syncs():
    case = make_sparse([("fp8_584", 20), ("fp8_584", 110)], "cuda")
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case.run()
    for selection in case.selections:
        selection.slots.copy_(selection.slots.roll(1, 0))
        selection.lens.copy_(selection.lens.roll(1, 0))
    graph.replay()
    case.check(result)
