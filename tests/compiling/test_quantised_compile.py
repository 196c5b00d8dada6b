"""torch.compile over caches whose scales `append` writes, and which may lie between their codes."""

import pytest
import torch
from support.cases import Case, assert_same_bits, indices
from support.codings import E4M3, stored_in, vllm_pool
from torch._dynamo.testing import CompileCounterWithBackend

import pagefold as pf

PAGES, PAGE, KV_HEADS, DIM = 3, 4, 2, 32
PLACES = (PAGES, PAGE, KV_HEADS)


def separate(k, v, k_scale, v_scale):
    return pf.Cache(k, v, k_scale=k_scale, v_scale=v_scale)


def fused(codes, scales):
    return separate(*codes.unbind(), *scales.unbind())


def two_formats_in_a_row(pool):
    """float32 keys, then NVFP4 values, and then their scales."""
    return pf.Cache.nvfp4(pool.view(torch.float32)[..., :DIM], pool[..., 128:144], None, pool.view(E4M3)[..., 144:146])


def make_pools(layout, device):
    """The tensors, and the function that makes a cache of them."""

    def zeros(*shape, dtype=torch.int8):
        return torch.zeros(shape, dtype=dtype, device=device)

    if layout == "separate":
        return [zeros(*PLACES, DIM), zeros(*PLACES, DIM, dtype=E4M3), *(zeros(*PLACES).float() for _ in "kv")], separate
    if layout == "fused":
        return [zeros(2, *PLACES, DIM), zeros(2, *PLACES).float()], fused
    if layout == "halves":  # inputs of one storage that lie apart
        return [*zeros(2, *PLACES, DIM), *zeros(2, *PLACES).float()], separate
    if layout == "mixed":
        return [zeros(*PLACES, 148, dtype=torch.uint8)], two_formats_in_a_row
    pool, cut = vllm_pool(layout, *PLACES, DIM, device)
    return [pool], cut


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1), torch.no_grad():
        yield


def step(cache, batch, q, k, v, slots):
    pf.append(cache, k, v, slots)
    plan = pf.plan(q, cache, batch)
    return *pf.attention(q, cache, plan, return_lse=True), *pf.read(cache, slots)


def check_step(run, pools, cut):
    """`run`, which is `step` less its cache, leaves the pools as eager code does and gives the same results."""
    device = pools[0].device
    batch = pf.Batch(indices([0, 5], device), indices([5], device), indices([[2, 0]], device))
    q, k, v = torch.randn(3, 5, KV_HEADS, DIM, device=device)
    arguments, copies = (batch, q, k, v, indices([8, 9, 10, 11, 0], device)), [pool.clone() for pool in pools]
    pf.append(expected := cut(*copies), *arguments[2:])
    results = run(*arguments)
    assert_same_bits(pools, copies)
    Case(q, expected, batch, pf.Mask()).check(results[:2])
    assert_same_bits(results[2:], pf.read(expected, arguments[-1]))


@pytest.mark.parametrize(
    ("layout", "built"),
    [
        *((layout, "outside") for layout in ("separate", "int8_per_token", "nvfp4", "mixed")),
        *((layout, "inside") for layout in ("fused", "halves", "int8_per_token", "nvfp4", "mixed")),
    ],
)
def test_a_step_runs_in_the_callers_memory(backend, layout, built, on_call):
    pools, cut = make_pools(layout, backend.device)
    if built == "outside":
        run, given = torch.compile(step, fullgraph=True), cut(*pools)
    else:
        run, given = torch.compile(lambda pools, *rest: step(cut(*pools), *rest), fullgraph=True), pools
    seen, is_copied = (
        [],
        (layout, built) == ("int8_per_token", "inside") and torch.__version__ < "2.13",
    )  # as documented

    def watched(*arguments):
        on_call(lambda call: hasattr(call, "pool") and seen.append(call.pool))
        results = run(given, *arguments)
        views = [view for pool in seen for view in (pool.k, pool.v, *pool.token_scales().values())]
        used, own = ({each.untyped_storage().data_ptr() for each in tensors} for tensors in (views, pools))
        assert used == own or is_copied
        return results

    check_step(watched, pools, cut)


@pytest.mark.parametrize("format", ["fp8_per_token", "nvfp4"])
def test_one_graph_serves_each_layer_of_a_pool_and_sees_the_scales_that_it_wrote(backend, format):
    pool, cut = vllm_pool(format, 4 * PAGES, PAGE, KV_HEADS, DIM, backend.device)
    counter, slots = CompileCounterWithBackend("aot_eager"), indices([5], backend.device)

    @torch.compile(fullgraph=True, backend=counter)
    def store(cache, new):
        pf.append(cache, new, -2 * new, slots)
        scales = cache.v_block_scales if format == "nvfp4" else cache.v_scale
        return scales.clone(), cache.nbytes

    expected = pool.clone()
    for layer, twin in zip(pool.split(PAGES), expected.split(PAGES), strict=True):
        new = torch.randn(1, KV_HEADS, DIM, device=pool.device)
        scales, nbytes = store(cut(layer), new)
        pf.append(cut(twin), new, -2 * new, slots)
        assert_same_bits([pool, scales], [expected, stored_in(cut(twin))[-1]])
        assert nbytes == layer.nbytes
    assert counter.frame_count <= 2


def test_sparse_attention_takes_the_scales_of_each_selection(backend):
    device, caches = backend.device, []
    for layout in ("int8_per_token", "nvfp4"):
        pools, cut = make_pools(layout, device)
        caches.append(cut(*pools))
        pf.append(caches[-1], *torch.randn(2, 3, KV_HEADS, DIM, device=device), indices([1, 5, 6], device))

    def attend(q, slots):
        return pf.sparse_attention(q, *[pf.Selection(cache, slots) for cache in caches], scale=0.2)

    arguments = torch.randn(1, KV_HEADS, DIM, device=device), indices([[5, 1, -1]], device)
    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(*arguments)
    assert out.isfinite().all() and torch.equal(out, attend(*arguments))


def test_a_cache_may_be_allocated_in_the_graph(backend):
    def round_trip(new, slots):
        cache = pf.Cache.zeros((*PLACES, DIM), ("int8_per_token", "nvfp4"), device=new.device)
        pf.append(cache, new, new, slots)
        return pf.read(cache, slots, dtype=torch.bfloat16)

    arguments = torch.randn(2, KV_HEADS, DIM, device=backend.device), indices([7, 2], backend.device)
    assert_same_bits(torch.compile(round_trip, fullgraph=True, backend="aot_eager")(*arguments), round_trip(*arguments))


def test_parts_that_torch_would_write_over_each_other_are_refused():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def store(pool, new):
        k, v = pool[..., : DIM + 4], pool[..., DIM + 4 :]
        codes, scales = (
            [side.view(torch.int8)[..., :DIM] for side in (k, v)],
            [side.view(torch.float32) for side in (k, v)],
        )
        pf.append(separate(*codes, scales[0][..., -1], scales[1][..., -1]), new, new, indices([0]))

    pool = torch.zeros(*PLACES, 2 * DIM + 8, dtype=torch.uint8)
    with pytest.raises(Exception, match="make the Cache outside the compiled function"):
        store(pool, torch.ones(1, KV_HEADS, DIM))
    assert not pool.any()


def test_a_compiled_function_refuses_scales_that_were_changed_in_place(backend):
    pools, cut = make_pools("separate", backend.device)
    cache, slots = cut(*pools), indices([0], backend.device)
    read = torch.compile(pf.read, fullgraph=True, backend="aot_eager")
    read(cache, slots)
    pools[3].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^cache\.v_scale lies outside its storage"):
        read(cache, slots)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["separate", "int8_per_token", "nvfp4"])
def test_a_cuda_graph_replays_a_step(layout):
    pools, cut = make_pools(layout, "cuda")
    cache = cut(*pools)

    def replayed(batch, q, k, v, slots):
        held = [torch.zeros_like(each) for each in (q, k, v)] + [torch.full_like(slots, -1)]
        step(cache, batch, *held)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(cache, batch, *held)
        for target, source in zip(held, (q, k, v, slots), strict=True):
            target.copy_(source)
        graph.replay()
        return results

    check_step(replayed, pools, cut)
