"""Whole steps, planning included, under torch.compile(fullgraph=True) as lengths change; and opcheck."""

import collections
import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from compiling.test_compile import fresh_compiler  # noqa: F401
from mla.test_mla import MIXED, forms, make_layer
from selections.test_compressor import Stream
from support.cases import assert_same_bits, indices, make_case
from support.indexer_cases import make_index_case
from support.sparse_cases import make_sparse
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import pagefold as pf
from pagefold.compat import flash_attn

STEPS = [[(5, 40), (1, 17)], [(9, 70), (3, 3), (1, 20)], [(2, 9), (20, 100), (1, 0), (1, 35)], [(7, 50)] * 5]


@pytest.fixture(autouse=True)
def one_trace_for_each_graph():
    """torch would assume that equal sizes stay equal, and trace twice to learn that a float is constant."""
    with torch.fx.experimental._config.patch(use_duck_shape=False), torch._dynamo.config.patch(specialize_float=True):
        yield


def assert_compilations(counter, most):
    assert 1 <= counter.frame_count <= most, list(torch._dynamo.guard_failures.values())


def compiled(function, backend="aot_eager", dynamic=True):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, backend=counter, dynamic=dynamic), counter


def test_a_step_from_its_lengths_to_a_merge(backend):
    def step(q, cache, lengths, new, slots, longest):
        batch, mask = pf.Batch(*lengths), pf.Mask(window=30, sink_tokens=2)
        plan = pf.plan(q, cache, batch, mask, max_query_len=longest)
        pf.append(cache, new, new, slots)
        dense = pf.attention(q, cache, plan, scale=0.125, return_lse=True)
        sparse = pf.sparse_attention(q, (cache, plan), scale=0.125, return_lse=True)
        return dense, sparse, pf.merge(*zip(dense, sparse, strict=True))

    run, counter = compiled(step, "aot_eager" if backend.interpreted else "inductor")
    for requests in [[(2, 20), (1, 3)], [(1, 35), (3, 3), (1, 1)]] if backend.interpreted else STEPS:
        case = make_case(requests, backend.device, heads=(4, 2), mask=pf.Mask(window=30, sink_tokens=2))
        lengths = case.batch.query_offsets, case.batch.seq_lens, case.batch.page_table
        new, longest = torch.randn_like(case.q[:1, :2]), max(requests)[0]
        dense, sparse, merged = run(case.q, case.cache, lengths, new, lengths[2][:1, 0] * 16, longest)
        assert torch.equal(case.cache.v[lengths[2][0, 0], :1], new)
        case.check(dense)
        case.check(sparse)
        assert_same_bits(merged, pf.merge(*zip(dense, sparse, strict=True)))
    assert_compilations(counter, 3 if backend.device == "cuda" else 1)  # for decodes, prefills and both


@pytest.mark.parametrize(
    "arguments",
    [{"latent": True, "kv_dtype": torch.float8_e4m3fn}, {"page_size": None}, {"invariant": True}, {"options": True}],
    ids=lambda arguments: next(iter(arguments)),
)
def test_each_kind_of_plan(arguments):
    arguments = dict(arguments)
    invariant, options = arguments.pop("invariant", False), arguments.pop("options", False)

    def step(case):
        plan = pf.plan(case.q, case.cache, case.batch, case.mask, invariant=invariant)
        return plan, pf.attention(case.q, case.cache, plan, return_lse=True, **case.options)

    run, counter = compiled(step, dynamic=None)
    for requests in STEPS:
        if options:
            tree = [(2 << index) - 1 for new, _ in requests for index in range(new)]
            arguments = {"spans": [[(2, 8)]] * len(requests), "first_key": [1] * len(requests), "tree": tree}
        elif invariant:
            own = {"causal": [False] * len(requests), "sink_tokens": [3] * len(requests)}
            arguments = own | {"mask": pf.Mask(window=4)}
        case = make_case(requests, **arguments)
        case.batch = replace(case.batch, shard=(1, 2) if options else None)
        if options:
            case.batch = replace(case.batch, page_table=case.batch.page_table[:, 1::2])
        plan, result = run(case)
        assert_same_bits(result, case.run(case.plan(invariant=invariant)))
        assert_same_bits(case.run(plan), result)  # it serves eager calls too
        assert plan.explain() == case.plan(invariant=invariant).explain()
    assert_compilations(counter, 3)


@pytest.mark.parametrize("compiler", ["inductor", "aot_eager"])
def test_refills_and_calls_keep_their_order(device, compiler):
    case = make_case(STEPS[0], device, poison=0.0)
    plan, masks = case.plan(), [pf.Mask(window=3), pf.Mask(window=20)]
    rows = plan._schedule.rows.data_ptr()

    def step(q, cache, batch):
        return [pf.attention(q, cache, pf.plan(q, cache, batch, mask, reuse=plan), return_lse=True) for mask in masks]

    run, counter = compiled(step, compiler, dynamic=False)
    for seq_lens in ([40, 17], [33, 2]):
        case.batch = replace(case.batch, seq_lens=indices(seq_lens, device), page_table=case.batch.page_table.clone())
        for mask, result in zip(masks, run(case.q, case.cache, case.batch), strict=True):
            replace(case, mask=mask).check(result)
        assert_same_bits(case.run(plan), result)
    assert counter.frame_count == 1 and (device == "cpu" or plan._schedule.rows.data_ptr() == rows)


def test_a_compiled_plan_checks_its_values():
    case = make_case(STEPS[0])
    run, _ = compiled(lambda: case.run(), dynamic=False)
    case.check(run())
    case.batch.seq_lens[1] = -4
    with pytest.raises(ValueError, match=r"^seq_lens\[1\] is -4"):
        run()


def test_threads_share_a_compiled_step_and_not_its_plans(device, force_splits):
    force_splits(3)
    cases = [make_case([(3, 400), (3, 60)], device, seed=seed) for seed in range(2)]
    for case, seq_lens in zip(cases, ([400, 60], [310, 7]), strict=True):
        case.batch.seq_lens.copy_(indices(seq_lens))
    run, counter = compiled(lambda case: case.run(), dynamic=False)
    alone = [run(case) for case in cases]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda case: [run(case) for _ in range(20)], cases))
    for case, expected, results in zip(cases, alone, together, strict=True):
        case.check(expected)
        for result in results:
            assert_same_bits(result, expected)
    assert_compilations(counter, 2)  # a new thread may have another count of threads


def test_selected_slots_of_changing_shapes(device):
    def step(q, cache, slots, lens):
        return pf.sparse_attention(q, pf.Selection(cache, slots, lens), scale=0.05, return_lse=True)

    run, counter = compiled(step)
    for tokens, width in ((2, 20), (7, 33), (3, 90)):
        case = make_sparse([("fp8_584", width)], device, tokens=tokens)
        arguments = case.q, *vars(case.selections[0]).values()
        assert_same_bits(run(*arguments), step(*arguments))
    assert_compilations(counter, 1)


def test_mla_plans_in_the_graph_if_absorbed(device):
    run, counter = compiled(lambda layer: layer.run(layer.plan(form="absorbed")))
    pair = collections.namedtuple("Weights", "keys values")
    for requests in STEPS:
        layer = make_layer(requests, device)
        layer.weights = pair(*layer.weights)
        layer.check(run(layer))
    assert_compilations(counter, 3 if device == "cuda" else 1)


@pytest.mark.parametrize(("compiler", "kv_dtype"), [("inductor", None), ("aot_eager", torch.float8_e4m3fn)])
def test_mla_takes_a_plan_of_any_form(device, compiler, kv_dtype):
    def step(q, cache, weights, plan, wide):
        return pf.mla.attention(q, cache, weights, plan, scale=0.25, out=wide[:, 1:], return_lse=True)

    run, counter = compiled(step, compiler)
    for requests, options in ((MIXED, {}), (STEPS[1], {"form": "expanded"}), (MIXED[1:], {"workspace_bytes": 16_000})):
        layer = make_layer(requests, device, kv_dtype=kv_dtype, padding=2)
        plan, wide = layer.plan(**options), layer.q.new_zeros(len(layer.q), 5, 12)
        assert "expanded" in forms(plan)
        assert_same_bits(run(layer.q, layer.latents.cache, layer.weights, plan, wide), layer.run(plan))
        assert wide[:, 1:].any() and not wide[:, 0].any()
    assert_compilations(counter, 1)

    expected, plan = layer.run(plan), copy.deepcopy(plan)
    gc.collect()
    assert_same_bits(run(layer.q, layer.latents.cache, layer.weights, plan, wide.zero_()), expected)


def test_mla_reads_lengths_between_graphs():
    layer = make_layer(MIXED)
    with pytest.raises(RuntimeError, match='plan outside, or pass form="absorbed"'):
        compiled(lambda: layer.run(), "eager")[0]()
    assert_same_bits(torch.compile(lambda: layer.run(), backend="eager")(), layer.run())


def operator_calls(function):
    """The arguments of each operator's last call, as `function` runs compiled."""
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "pagefold":
                calls[operator] = args
            return operator(*args, **(kwargs or {}))

    def recording(graph, _):
        def run(*inputs):
            with Recorder():
                return graph(*inputs)

        return run

    torch.compile(function, fullgraph=True, backend=recording)()
    return calls


def test_every_operator_passes_opcheck(device, force_splits):
    force_splits(1)  # split results go to scratch, which is not declared as written
    case, layer = make_case(STEPS[0], device, poison=0.0), make_layer(STEPS[0], device, poison=0.0)
    case.cache = pf.Cache(*torch.stack([case.cache.k, case.cache.v], 1).unbind(1))
    index, state = make_index_case([(2, 30)], device), Stream(device, 20, 4, 2, 8).arguments([range(20), range(8)])
    expanded, slots = layer.plan(form="expanded"), indices([3], device)
    bounds = pf.Cache.zeros((len(case.cache.k), 4, *case.cache.k.shape[2:]), case.q.dtype, device=device)

    def everything():
        pf.append(case.cache, case.q[:1, :2], case.q[:1, 2:4], slots)
        rotary = pf.Rotary(case.q.new_ones(4, 8), slots)
        pf.append(case.cache, case.q[:1, :2], case.q[:1, 2:4], slots, rotary=rotary, q=case.q[:1].clone())
        pf.copy_slots([case.cache], slots, slots + 1)
        pf.read(case.cache, slots)
        out, lse = case.run(plan := case.plan())
        pf.sparse_attention(case.q, (case.cache, plan), scale=0.1)
        pf.merge([out, out + 1], [lse, lse + 1])
        pf.key_mass(case.q, case.cache, plan, lse, width=9)
        pf.indexer.update_bounds(bounds, case.cache, case.batch, block_size=4, tokens=len(case.q))
        pf.indexer.top_blocks(case.q, bounds, case.batch, 2, block_size=4, score="bounds")
        layer.run(layer.plan(form="absorbed")), layer.run(expanded)
        index.top_k(5), pf.indexer.scores(*index.arguments, width=31), pf.compress(**state)
        pf.indices.positions(case.batch, tokens=len(case.q)), pf.indices.slots(case.batch, 16, tokens=len(case.q))
        pf.indices.tree(slots - 4, indices([0, 1], device))
        new = case.q[None, :1, :2]
        flash_attn.flash_attn_with_kvcache(new, case.cache.k, case.cache.v, new, new, cache_seqlens=slots)
        counts = torch.ones(1, 2, 1, dtype=torch.int32, device=device)
        flash_attn.vllm.sparse_attn_func(new, new, new, *[counts, counts[..., None] - 1] * 2)

    calls = operator_calls(everything)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("pagefold::")}
    if device == "cpu":  # whose plans have no buffers
        choice = torch.ops.pagefold.choose_kernels.default
        calls[torch.ops.pagefold.model_buffers.default] = (*calls[choice], *calls[torch.ops.pagefold.plan.default][:2])
    assert {operator.name() for operator in calls} == registered
    for operator, arguments in calls.items():
        torch.library.opcheck(operator, arguments)
