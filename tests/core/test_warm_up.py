"""After `warm_up`, no length compiles a kernel."""

import json

import pytest
import torch
from support import output_of
from support.cases import assert_same_bits, indices, make_case

import pagefold as pf
from pagefold._backends.hopper import compiler


@pytest.mark.parametrize("kind", [{}, {"page_size": None}, {"latent": True, "kv_dtype": torch.float8_e4m3fn}], ids=str)
def test_it_leaves_the_cache_alone_and_reads_no_index(device, kind):
    case = make_case([(1, 5), (3, 20)], device, **kind)
    before = [side.clone() for side in (case.cache.k, case.cache.v)]
    case.batch.seq_lens.fill_(-7)
    pf.warm_up(case.q[:0].to("meta"), case.cache, case.batch, **case.options)
    assert_same_bits([case.cache.k, case.cache.v], before)
    assert case.batch.seq_lens.tolist() == [-7, -7]


def test_blocks_and_a_bias_lend_only_their_layouts(on_call):
    case, seen = make_case([(1, 5)]), []
    blocks = pf.Blocks(torch.empty((0, 2, 3), dtype=torch.int64, device="meta"), 4, tail=True)
    bias = pf.Bias(torch.empty((7, 1, 9), device="meta"), "distance")
    on_call(lambda call: seen.append(call) if hasattr(call, "blocks") else None)
    pf.warm_up(case.q, case.cache, case.batch, blocks=blocks, bias=bias)
    layouts = [(c.blocks.ids.shape[1:], *c.blocks[1:], c.bias.values.shape[1:], c.bias.by_distance) for c in seen]
    assert layouts == [((2, 3), 4, True, (1, 9), True)] * 3


def test_it_refuses_what_serving_would():
    case = make_case([(1, 5)], latent=True)
    with pytest.raises(ValueError, match=r"^scale=None"):
        pf.warm_up(case.q, case.cache, case.batch)
    with pytest.raises(TypeError, match=r"^batch is a NoneType"):
        pf.warm_up(case.q, case.cache, None, scale=1.0)


def test_triton_needs_no_other_variant_afterwards():
    pytest.importorskip("triton")
    for model, (warm, later) in json.loads(output_of("-m", "programs.warm_triton")).items():
        assert len({*warm}) == 4 + (model in ("llama", "extras")) and later == [], model


@pytest.mark.gpu
def test_nothing_compiles_afterwards(gpu_backend, monkeypatch):
    import triton

    compiled, cubin_of = [], compiler.cubin_of
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda *, src, **_: compiled.append(src.name))
    monkeypatch.setattr(compiler, "cubin_of", lambda *arguments: compiled.append(arguments) or cubin_of(*arguments))
    heads = (18, 2) if gpu_backend.backend == "hopper" else (22, 2)  # which no other test has compiled for
    case = make_case([(1, 1)], "cuda", heads=heads)
    pf.warm_up(case.q, case.cache, case.batch)
    assert compiled
    compiled.clear()
    for requests in ([(1, 1)], [(1, 16)] * 3, [(1, 1000)] * 17, [(1, 50000)] * 3, [(200, 300)], [(1, 90), (40, 40)]):
        case = make_case(requests, "cuda", heads=heads)
        pf.append(case.cache, case.q[:1, :2], case.q[:1, :2], indices([-1], "cuda"))
        case.check()
    assert compiled == []
