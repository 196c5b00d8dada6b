"""Blocks, biases and `key_mass` in compiled functions and in CUDA graphs."""

import pytest
import torch
from support.cases import assert_same_bits, make_case
from support.choices import with_bias, with_blocks

import pagefold as pf


def layer(q, cache, plan, blocks=None, bias=None):
    out, lse = pf.attention(q, cache, plan, blocks=blocks, bias=bias, return_lse=True)
    return out, lse, pf.key_mass(q, cache, plan, lse, width=50, blocks=blocks, bias=bias)


def test_a_compiled_layer_has_the_bits_of_eager_code(device):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compiled(q, cache, batch, ids, values):
        return layer(q, cache, pf.plan(q, cache, batch), pf.Blocks(ids, 4, tail=True), pf.Bias(values, "distance"))

    for requests in ([(3, 40), (2, 9)], [(7, 50), (4, 20), (2, 33)]):
        case = with_bias(with_blocks(make_case(requests, device), 4, 5, tail=True), "distance", 20)
        result = compiled(case.q, case.cache, case.batch, case.options["blocks"].ids, case.options["bias"].values)
        case.check(result[:2])
        assert_same_bits(result, layer(case.q, case.cache, case.plan(), **case.options))


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["blocks", "bias"])
def test_a_replay_reads_new_values(gpu_backend, option):
    case = make_case([(1, 300), (9, 200)], "cuda", poison=0.0)
    case = with_blocks(case, 16, 5) if option == "blocks" else with_bias(case, "distance", 70)
    for side in (case.cache.k, case.cache.v):
        side.nan_to_num_(1.0)
    plan, graph = case.plan(), torch.cuda.CUDAGraph()
    layer(case.q, case.cache, plan, **case.options)
    with torch.cuda.graph(graph):
        result = layer(case.q, case.cache, plan, **case.options)
    changed = case.options["blocks"].ids if option == "blocks" else case.options["bias"].values
    for _ in range(2):
        changed.copy_(changed.roll(1, 0))
        graph.replay()
        case.check(result[:2])
        assert_same_bits(result, layer(case.q, case.cache, plan, **case.options))
