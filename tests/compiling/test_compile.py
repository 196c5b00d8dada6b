"""torch.compile(fullgraph=True) over append, attention and merge, with no copy of the cache."""

import copy
import math
import pickle

import pytest
import torch
from support.cases import Case, make_case
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import metrics
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile

import pagefold as pf

PAGES, PAGE, HEADS, KV_HEADS, DIM = 512, 16, 8, 2, 64
SIDE = (PAGES, PAGE, KV_HEADS, DIM)
DTYPE = torch.float16

# The shapes of the pools, and how each layer's K and V are cut from them.
LAYOUTS = {
    "k-then-v": ([(2, *SIDE)], lambda pool: [(pool[0], pool[1])]),
    "by-page": ([(PAGES, 2, *SIDE[1:])], lambda pool: [pool.unbind(1)]),
    "by-row": ([(PAGES, KV_HEADS, PAGE, 2 * DIM)], lambda pool: [pool.transpose(1, 2).split(DIM, dim=-1)]),
    "layers": ([(2, 2, *SIDE)], lambda pool: [(pool[layer, 0], pool[layer, 1]) for layer in range(2)]),
    "layers-by-page": ([(PAGES, 2, 2, *SIDE[1:])], lambda pool: [layer.unbind(1) for layer in pool.unbind(1)]),
    "separate": ([SIDE, SIDE], lambda k, v: [(k, v)]),
}
MODES = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    metrics.reset()
    torch.manual_seed(0)
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield


def make_pools(layout, device, dtype=DTYPE):
    shapes, cut = LAYOUTS[layout]
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes], cut


def make_step(requests, device):
    """The batch, and `(q, k, v, slots)` cut from one projection, for `(query_len, seq_len)` requests."""
    query_lens, seq_lens = torch.tensor(requests).T
    table = torch.randperm(PAGES)[: len(requests) * -(-int(seq_lens.max()) // PAGE)].view(len(requests), -1)
    offsets = torch.nn.functional.pad(query_lens.cumsum(0), (1, 0))
    slots = [
        int(table[request, key // PAGE]) * PAGE + key % PAGE
        for request, (query_len, seq_len) in enumerate(requests)
        for key in range(seq_len - query_len, seq_len)
    ]
    qkv = torch.randn(len(slots), HEADS + 2 * KV_HEADS, DIM, dtype=DTYPE, device=device)
    batch = pf.Batch(offsets.to(device), seq_lens.to(device), table.to(device))
    return batch, (*qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1), torch.tensor(slots, device=device))


def run_layers(caches, plan, q, k, v, slots):
    results = []
    for cache in caches:
        pf.append(cache, k, v, slots)
        results.append(pf.attention(q, cache, plan, return_lse=True))
    return results


def check_step(run, pools, cut, requests=((5, 40), (1, 17)), **scales):
    """`run(plan, q, k, v, slots)` must leave `pools` as eager code does, and match the reference."""
    batch, (q, k, v, slots) = make_step(requests, pools[0].device)
    expected_pools = [pool.clone() for pool in pools]
    expected = [pf.Cache(*sides, **scales) for sides in cut(*expected_pools)]
    for cache in expected:
        pf.append(cache, k, v, slots)
    plan = pf.plan(q, expected[0], batch)
    results = run(plan, q, k, v, slots)
    for pool, expected_pool in zip(pools, expected_pools, strict=True):
        assert torch.equal(pool.view(torch.uint8), expected_pool.view(torch.uint8))
    for result, cache in zip(results, expected, strict=True):
        Case(q, cache, batch, pf.Mask()).check(result)
    return lambda: run(plan, q, k, v, slots)


def assert_no_copy(call, pools, on_call):
    """The kernels get the caller's memory, and nothing else allocates or moves as much as one layer's keys."""
    seen = []
    on_call(lambda call: hasattr(call, "pool") and seen.append(call.pool))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, record_shapes=True) as trace:
        call()
    storages = {side.untyped_storage().data_ptr() for pool in seen for side in (pool.k, pool.v)}
    assert storages == {pool.untyped_storage().data_ptr() for pool in pools}, "a kernel ran on a copy"
    for event in trace.events():
        assert max(event.cpu_memory_usage, event.device_memory_usage) < math.prod(SIDE), f"{event.name} made a copy"
        assert event.name != "aten::copy_" or math.prod(event.input_shapes[0]) < math.prod(SIDE), "a copy went back"


def compiled_step(pools, cut, built, backend="inductor", dynamic=None, **scales):
    """With the caches built `inside` or `outside` the compiled function."""

    def build(pools):
        return [pf.Cache(k, v, **scales) for k, v in cut(*pools)]

    options = {"fullgraph": True, "backend": backend, "dynamic": dynamic}
    if built == "outside":
        caches, compiled = build(pools), torch.compile(run_layers, **options)
        return lambda *step: compiled(caches, *step)
    compiled = torch.compile(lambda pools, *step: run_layers(build(pools), *step), **options)
    return lambda *step: compiled(pools, *step)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("built", ["outside", "inside"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_does_not_copy_the_pool(device, layout, built, mode, on_call):
    with MODES[mode]():
        pools, cut = make_pools(layout, device)
        assert_no_copy(check_step(compiled_step(pools, cut, built), pools, cut), pools, on_call)
    assert metrics.generated_kernel_count == 0  # a copy by the compiler would be one


def test_the_check_sees_a_copy(device, on_call):
    pools, cut = make_pools("k-then-v", device)
    call = check_step(compiled_step(pools, cut, "outside", backend="aot_eager"), pools, cut)  # it clones what it writes
    with pytest.raises(AssertionError, match="copy"):
        assert_no_copy(call, pools, on_call)


@pytest.mark.parametrize("built", ["outside", "inside"])
def test_fp8_with_scales(device, built, on_call):
    pools, cut = make_pools("by-page", device, torch.float8_e4m3fn)
    scales = {"k_scale": torch.tensor([0.5, 2.0], device=device), "v_scale": 0.25}
    run = compiled_step(pools, cut, built, **scales)
    check_step(run, pools, cut, **scales)
    scales["k_scale"].mul_(0.5)
    assert_no_copy(check_step(run, pools, cut, **scales), pools, on_call)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("built", ["outside", "inside"])
def test_one_compiled_layer_serves_every_layer_of_a_pool(device, built, mode, on_call):
    counter = CompileCounterWithBackend("inductor")
    with MODES[mode]():
        pool = torch.randn(5, 2, *SIDE, device=device).to(DTYPE)

        def cut(pool):
            return [(layer[0], layer[1]) for layer in pool]

        layers = [compiled_step([layer], LAYOUTS["k-then-v"][1], built, counter) for layer in pool]
        call = check_step(lambda *step: [layer(*step)[0] for layer in layers], [pool], cut)
        assert_no_copy(call, [pool], on_call)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("layout", ["k-then-v", "separate"])
def test_inputs_may_be_parts_of_a_larger_pool(device, layout, dynamic, on_call):
    pool, cut = torch.randn(3, 2, *SIDE, device=device).to(DTYPE), LAYOUTS[layout][1]
    for layer in (1, 2):
        run = compiled_step(
            [pool[layer]] if layout == "k-then-v" else list(pool[layer]), cut, "inside", dynamic=dynamic
        )
        call = check_step(run, [pool], lambda pool, layer=layer: [pool[layer].unbind()])
    assert_no_copy(call, [pool], on_call)


def test_out_may_be_a_view_made_in_the_graph(device):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(q, cache, plan, outs):
        out, lse = pf.attention(q, cache, plan, out=outs[1], return_lse=True)
        pf.merge([out, q], [lse, lse], out=outs[2])
        return lse

    case = make_case([(3, 37), (1, 5)], device)
    outs = case.q.new_zeros((5, *case.q.shape))
    lse = step(case.q, case.cache, case.plan(), outs[1:])
    case.check((outs[2], lse))
    assert torch.equal(outs[3], pf.merge([outs[2], case.q], [lse, lse])[0]) and not outs[[0, 1, 4]].any()


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("built", ["outside", "inside"])
def test_new_plans_and_shapes_stop_recompiling(device, built, dynamic, on_call):
    counter = CompileCounterWithBackend("inductor")
    pools, cut = make_pools("by-page", device)
    run = compiled_step(pools, cut, built, counter, dynamic)
    for requests in ([(5, 40), (1, 17)], [(9, 70), (3, 3), (1, 20)], [(1, 9)], [(1, 30), (1, 50), (1, 5)]):
        check_step(run, pools, cut, requests)
    warm = counter.frame_count
    for count in range(4, 9):
        call = check_step(run, pools, cut, [(count + 7, 30 * count)] + [(1, 11)] * count)
    assert counter.frame_count <= warm + 1 <= 6
    assert_no_copy(call, pools, on_call)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("through", ["pool", "cache", "new cache"])
def test_reads_in_the_graph_see_the_append(device, through, mode, on_call):
    @torch.compile(fullgraph=True)
    def step(pool, cache, k, v, slots):
        cache = pf.Cache(pool[:, 0], pool[:, 1]) if through == "new cache" else cache
        values = cache.v if through == "cache" else pool[:, 1]
        before = values[3, :4].clone()
        pf.append(cache, k, v, slots)
        return before, values[3, :4].clone()

    with MODES[mode]():
        (pool,), _ = make_pools("by-page", device)
        cache = pf.Cache(pool[:, 0], pool[:, 1])
        for _ in range(2):
            k, v = torch.randn(2, 4, KV_HEADS, DIM, device=device).to(DTYPE)
            old, slots = pool[3, 1, :4].clone(), torch.arange(4, device=device) + 3 * PAGE
            before, after = step(pool, cache, k, v, slots)
            assert torch.equal(before, old) and torch.equal(after, v) and torch.equal(pool[3, 0, :4], k)
        assert_no_copy(lambda: step(pool, cache, k, v, slots), [pool], on_call)


def test_every_option_and_merge(device):
    sinks, slopes = torch.rand(2, HEADS, device=device)
    case = make_case([(3, 37), (1, 5)], device, scale=0.2, softcap=5.0, sink_logits=sinks, alibi_slopes=slopes)

    def step(q, cache, plan, out):
        _, lse = pf.attention(q, cache, plan, out=out, return_lse=True, **case.options)
        first, second = (pf.attention(q, cache, plan, scale=scale, return_lse=True) for scale in (0.1, 0.3))
        return lse, *pf.merge([first[0], second[0]], [first[1], second[1]], sink_logits=sinks, out=first[0])

    plan, out = case.plan(), torch.full_like(case.q, math.nan)
    results = torch.compile(step, fullgraph=True)(case.q, case.cache, plan, out)
    case.check((out, results[0]))
    assert all(map(torch.equal, results, step(case.q, case.cache, plan, out)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicated_cache_is_written_in_its_own_memory(duplicate):
    pool, new = torch.zeros(2, 3, KV_HEADS, DIM), torch.ones(1, KV_HEADS, DIM)
    cache = duplicate(pf.Cache(*pool))
    torch.compile(pf.append, fullgraph=True, backend="aot_eager")(cache, new, 2 * new, torch.tensor([1]))
    assert cache.k[:, 0, 0].tolist() == [0, 1, 0] and cache.v[:, 0, 0].tolist() == [0, 2, 0]
    assert not pool.any()


def test_compiled_calls_check_overlap(device):
    keys = torch.zeros(SIDE, dtype=DTYPE, device=device)
    _, (_, k, v, slots) = make_step([(2, 2)], device)
    with pytest.raises(ValueError, match=r"shares memory with cache\.v"):
        torch.compile(pf.append, fullgraph=True)(pf.Cache(keys, keys[:]), k, v, slots)
    assert not keys.any()


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("call", ["merge in place", "merge", "attention", "append"])
def test_written_inputs_that_overlap_are_refused_and_their_base_will_do(call, dynamic):
    """torch would keep the first call's offsets, and write each later layer's result into the first."""
    q, lse, slots = torch.randn(4, 2, 8), torch.zeros(4, 2), torch.arange(4)
    cache = pf.Cache(*torch.randn(2, 6, 2, 8))
    plan = pf.plan(q, cache, pf.Batch(torch.tensor([0, 4]), torch.tensor([6])))

    def step(first, second):
        if call == "attention":
            pf.attention(first, cache, plan, out=second)
        elif call == "append":
            pf.append(pf.Cache(first, second), q, 2 * q, slots)
        else:
            pf.merge([first, q], [lse, lse], out=second)

    def cut(layer):
        return layer[:, 0], layer[:, 0 if call == "merge in place" else 1]

    pool, options = torch.randn(3, 4, 2, 2, 8), {"fullgraph": True, "backend": "aot_eager", "dynamic": dynamic}
    expected = pool.clone()
    with pytest.raises(RuntimeError, match=r"writes into the storage of L\['\w+'\] and L\['\w+'\], which overlap"):
        torch.compile(step, **options)(*cut(pool[1]))
    assert torch.equal(pool, expected)
    compiled = torch.compile(lambda layer: step(*cut(layer)), **options)
    for layer in (1, 2):
        compiled(pool[layer]), step(*cut(expected[layer]))
        assert torch.equal(pool, expected)


@pytest.mark.parametrize("other", ["a view of a view", "read by torch", "beside a cache", "mla"])
def test_overlap_is_refused_wherever_the_other_input_goes(other):
    pool, lse, slots = torch.randn(4, 2, 2, 8), torch.zeros(4, 2), torch.arange(4)
    before, new, cache = pool.clone(), torch.randn(4, 2, 8), pf.Cache(*pool.unbind(1))
    layer = new, pf.Cache.latent(torch.randn(1, 4, 6), 4), (torch.randn(2, 6, 4), torch.randn(2, 8, 4))
    plan = pf.mla.plan(*layer, pf.Batch(slots[:2], slots[1:2], slots[None, :1]), form="absorbed")

    def step(first, second):
        if other == "a view of a view":
            pf.append(pf.Cache(first[:, :1], second[:, :1]), new[:, :1], new[:, 1:], slots)
        elif other == "read by torch":
            pf.merge([new, new], [lse, lse], out=first)
        elif other == "mla":
            pf.mla.attention(*layer, plan, scale=1.0, out=first)
        else:
            pf.append(cache, new, new, slots)
        return second + 1

    with pytest.raises(RuntimeError, match="which overlap or interleave"):
        torch.compile(step, fullgraph=True, backend="aot_eager")(*pool.unbind(1))
    assert torch.equal(pool, before)


@pytest.mark.parametrize(("latent", "mode", "dynamic"), [(False, "no_grad", None), (True, "inference_mode", True)])
def test_a_function_may_read_each_cache_that_it_appends_to(latent, mode, dynamic):
    def step(cache, k, v):
        pf.append(cache, k, None if latent else v, torch.tensor([5]))
        return cache.k[1].clone(), cache.v[1].clone()

    def layers(pool):
        return [
            pf.Cache.latent(each[:, 0, :, 0], 6) if latent else pf.Cache(*each.unbind(1)) for each in pool.unbind(1)
        ]

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with MODES[mode]():
        pool = torch.randn(3, 4, 2, 4, 1, 8)
        expected = pool.clone()
        for cache, twin in zip(layers(pool), layers(expected), strict=True):
            new = torch.randn(1, 1, 8), torch.randn(1, 1, 8)
            assert all(map(torch.equal, compiled(cache, *new), step(twin, *new))) and torch.equal(pool, expected)


def test_views_of_a_whole_storage_do_not_stand_for_parts_of_a_larger_one():
    new, slots = torch.ones(1, 1, 8), torch.tensor([1])

    def step(cache, pool):
        pf.append(cache or pf.Cache(*pool[0].unbind(1)), new, new, slots)
        return pool[1].clone()

    run = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=False)
    with torch.inference_mode():
        alone, layers = torch.zeros(4, 2, 1, 8), torch.zeros(3, 4, 2, 1, 8)
        assert run(pf.Cache(*alone.unbind(1)), [None, alone])[1].all()
        with pytest.raises(RuntimeError, match="which overlap"):
            run(pf.Cache(*layers[2].unbind(1)), [None, layers[2]])
        with pytest.raises(RuntimeError, match="which overlap"):
            run(None, [alone, alone.flatten()])


def test_overlap_is_found_across_storages(device):
    case = make_case([(3, 37)], device)
    twin = torch.from_dlpack(case.q[1:])  # a storage of its own, over the same memory
    assert twin.untyped_storage().data_ptr() != case.q.untyped_storage().data_ptr()
    with pytest.raises(ValueError, match="shares memory with q"):
        pf.attention(case.q[:2], case.cache, case.plan(), out=twin)
    cache = pf.Cache(case.cache.k[:-1], torch.from_dlpack(case.cache.k[1:]))
    _, (_, k, v, slots) = make_step([(2, 2)], device)
    for _ in range(2):  # only a good verdict is remembered
        with pytest.raises(ValueError, match=r"shares memory with cache\.v"):
            pf.append(cache, k, v, slots % PAGE)


def test_eager_calls_bypass_the_dispatcher(device):
    pools, cut = make_pools("k-then-v", device)
    caches = [pf.Cache(*sides) for sides in cut(*pools)]
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        check_step(lambda *step: run_layers(caches, *step), pools, cut)
    assert not [event.name for event in trace.events() if event.name.startswith("pagefold::")]


def test_fake_tensors_and_tracers_reach_the_operators(device):
    case = make_case([(3, 37)], device)
    plan = case.plan()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        out = pf.attention(mode.from_tensor(case.q), case.cache, plan)
    assert out.shape == case.q.shape
    traced = make_fx(lambda q: pf.attention(q, case.cache, plan, return_lse=True))(torch.zeros_like(case.q))
    case.check(traced(case.q))


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (torch.jit.trace, "torch.jit.trace"),
        (with_a_tangent, "forward-mode AD"),
        (lambda function, x: torch.func.functionalize(function)(x), "torch.func"),
        (lambda function, x: torch.vmap(function)(x[None]), "torch.func"),
    ],
    ids=["jit", "dual", "functionalize", "vmap"],
)
def test_transforms_that_cannot_see_a_kernel_are_refused(transform, message):
    case = make_case([(3, 37)])
    plan, lse, slots = case.plan(), torch.zeros(3, HEADS), torch.arange(3)
    pool = torch.zeros(2, 3, HEADS, DIM, dtype=DTYPE)
    cache = pf.Cache(*pool)
    for call in (
        lambda x: pf.attention(x, case.cache, plan),
        lambda x: pf.merge([x, x], [lse, lse]),
        lambda x: pf.append(cache, x, x, slots),
    ):
        with pytest.raises(ValueError, match=f"^{message}"):
            transform(call, case.q)
    assert not pool.any()


def test_tracers_that_would_leave_planning_out_are_refused():
    case = make_case([(3, 37)])
    with pytest.raises(ValueError, match="plan outside the trace"):
        make_fx(lambda q: pf.attention(q, case.cache, case.plan()))(case.q)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(ValueError, match="plan outside the trace"):
        case.plan()
    seq_lens = FakeTensorMode().from_tensor(case.batch.seq_lens)
    with pytest.raises(TypeError, match=r"^seq_lens is a FakeTensor"):
        pf.plan(case.q, case.cache, pf.Batch(case.batch.query_offsets, seq_lens, case.batch.page_table))
