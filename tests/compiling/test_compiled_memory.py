"""A compiled function whose memory changes between calls: caches that are changed in place, and inputs that overlap."""

import gc
import weakref

import pytest
import torch
from compiling.test_compile import MODES, fresh_compiler  # noqa: F401
from mla.test_mla import make_layer
from selections.test_compressor import Stream
from support.cases import make_case
from support.indexer_cases import make_index_case
from support.sparse_cases import make_sparse
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import pagefold as pf
from pagefold._torch import prologue

NEW, SLOTS = torch.arange(1.0, 17.0).view(2, 1, 8), torch.tensor([1, 2])
CHANGED, OVERLAP = "was changed in place, as by set_ or resize_", "which overlap or interleave"
CHANGES = {
    "set_ larger": lambda tensor: tensor.set_(tensor.new_zeros(2 * len(tensor), *tensor.shape[1:])),
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "resize_": lambda tensor: tensor.resize_(len(tensor) - 1, *tensor.shape[1:]),
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
}


def compiled(function, compiler="eager", dynamic=False):
    """The checks run before any back end's code, so the quickest will do where a refusal is expected."""
    counter = CompileCounterWithBackend(compiler)
    return torch.compile(function, fullgraph=True, backend=counter, dynamic=dynamic), counter


def store(cache):
    pf.append(cache, NEW, NEW, SLOTS)


def store_and_read(k, v, seen):
    pf.append(pf.Cache(k, v), NEW, NEW, SLOTS)
    return seen + 0


def new_pool(*layers):
    return torch.zeros(*layers, 2, 4, 1, 8)


def eager_error(cache):
    with pytest.raises(ValueError, match=r"^cache\.") as refusal:
        store(cache)
    return str(refusal.value)


@pytest.mark.parametrize(("mode", "dynamic"), [("no_grad", False), ("inference_mode", True)])
def test_a_changed_cache_gets_the_error_of_an_eager_call(mode, dynamic):
    run, counter = compiled(store, dynamic=dynamic)
    with MODES[mode]():
        for change in CHANGES.values():
            for side in "kv":
                pool = new_pool(3)
                cache = pf.Cache(*pool[2])
                run(cache)
                assert torch.equal(cache.v[1:3], NEW)
                pool.zero_()
                change(getattr(cache, side))
                with pytest.raises(ValueError, match=CHANGED) as refusal:
                    run(cache)
                assert str(refusal.value).startswith(eager_error(cache)) and not pool.any()
    assert counter.frame_count == 1


@pytest.mark.parametrize("change", ["set_ larger", "freed"])
def test_a_cache_that_was_changed_before_its_first_call_is_not_compiled(change):
    run, counter = compiled(store)
    cache = pf.Cache(*new_pool())
    CHANGES.get(change, lambda tensor: tensor.untyped_storage().resize_(0))(cache.v)
    with pytest.raises(ValueError, match=r"^cache\.") as refusal:
        run(cache)
    assert str(refusal.value).startswith(eager_error(cache)) and counter.frame_count == 0


def test_a_changed_pool_is_refused_unless_it_still_holds_the_cache():
    run, _ = compiled(store, dynamic=True)
    for change in CHANGES.values():
        pool = new_pool(3)
        cache = pf.Cache(*pool[2])
        run(cache)
        change(pool.zero_())
        with pytest.raises(ValueError, match=f"^the tensor that cache.k was cut from {CHANGED}"):
            run(cache)
        assert not pool.any()
    for grow in (lambda pool: pool.resize_(5, *pool.shape[1:]), lambda pool: pool.untyped_storage().resize_(4096)):
        cache = pf.Cache(*(pool := new_pool(3))[2])
        grow(pool)
        run(cache)
        assert torch.equal(pool[2, 1, 1:3], NEW)


def test_views_may_outlive_their_pool():
    k, v = pool = new_pool()
    pool.set_(new_pool())
    compiled(store, "aot_eager")[0](pf.Cache(k, v))
    assert torch.equal(v[1:3], NEW) and not pool.any()


@pytest.mark.parametrize("changed", ["k_scale", "kv", "raw"])
def test_every_tensor_that_a_cache_was_given_is_watched(changed):
    new = torch.ones(2, 1, 128)
    if changed == "k_scale":
        cache = pf.Cache(*torch.zeros(2, 4, 1, 128, dtype=torch.float8_e4m3fn), k_scale=(given := torch.ones(1)))
    elif changed == "kv":
        cache = pf.Cache.latent(given := torch.zeros(4, 128), 64)
    else:
        cache = pf.Cache.packed(given := torch.zeros(2, 1, 4, 132, dtype=torch.uint8)[1], "fp8_132")
    run, _ = compiled(lambda: pf.append(cache, new, new if changed == "k_scale" else None, SLOTS))
    run()
    CHANGES["set_"](given)
    with pytest.raises(ValueError, match=rf"^cache\.{changed} {CHANGED}"):
        run()


def reader(call):
    """A cache, and a function that reads it."""
    if call in ("attention", "cache.k"):
        plan = (case := make_case([(3, 37)])).plan()
        return case.cache, (lambda: case.run(plan)) if call == "attention" else lambda: case.cache.k + 0
    if call == "sparse_attention":
        case = make_sparse([("fp8_528", 4)])
        return case.selections[0].cache, lambda: pf.sparse_attention(case.q, *case.selections, scale=0.1)
    if call == "top_k":
        case = make_index_case([(2, 30)], "cpu")
        return case.cache, lambda: case.top_k(5)
    if call == "compress":
        arguments = Stream("cpu", 20, 4, 2, 8).arguments([range(20), range(8)])
        return arguments["state"], lambda: pf.compress(**arguments)
    plan = (layer := make_layer([(5, 40)])).plan(form=call)
    return layer.latents.cache, lambda: layer.run(plan)


@pytest.mark.parametrize(
    "call", ["attention", "sparse_attention", "absorbed", "expanded", "top_k", "compress", "cache.k"]
)
def test_every_reader_refuses_a_changed_cache(call):
    cache, read = reader(call)
    run, _ = compiled(read)
    run()
    CHANGES["data"](cache.k)
    with pytest.raises(ValueError, match=CHANGED):
        run()


def test_a_cache_that_the_function_changes_is_refused():
    def step(cache, k, other):
        k.data = other
        return cache.k + 0

    cache = pf.Cache(*new_pool())
    with pytest.raises(ValueError, match=r"^L\['k'\] was changed in place"):
        compiled(step)[0](cache, cache.k, torch.ones(4, 1, 8))


def test_each_call_of_a_nested_region_has_its_cache_checked():
    layer = torch.compiler.nested_compile_region(lambda cache, x: x + cache.k.sum())
    caches = [pf.Cache(*new_pool()) for _ in range(2)]
    run, _ = compiled(lambda x: layer(caches[1], layer(caches[0], x)))
    run(NEW)
    CHANGES["set_"](caches[1].k)
    with pytest.raises(ValueError, match=CHANGED):
        run(NEW)


def test_a_cache_that_a_graph_made_is_watched_from_its_first_call():
    kv, new = torch.zeros(4, 8), torch.ones(2, 1, 8)
    cache = compiled(lambda: pf.Cache.latent(kv, 4))[0]()
    run, _ = compiled(lambda: pf.append(cache, new, None, SLOTS))
    run()
    assert kv[1:3].all()
    CHANGES["set_"](kv)
    with pytest.raises(ValueError, match=CHANGED):
        run()


def test_a_dispatch_mode_refuses_a_changed_cache():
    cache = pf.Cache(*new_pool())
    CHANGES["set_"](cache.k)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match=CHANGED):
        store(cache)


@pytest.mark.parametrize("mode", MODES)
def test_a_storage_may_be_offloaded_between_calls(mode):
    run, counter = compiled(store, "aot_eager")
    with MODES[mode]():
        cache = pf.Cache(*(pool := new_pool()))
        run(cache)
        pool.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=r"^cache\.k lies outside its storage"):
            run(cache)
        pool.untyped_storage().resize_(pool.nbytes)
        pool.zero_()
        run(cache)
    assert torch.equal(pool[1, 1:3], NEW) and counter.frame_count == 1


def test_a_freed_tensor_is_refused_before_the_graph_copies_it():
    run, _ = compiled(store_and_read, "aot_eager")
    k, v, seen = map(torch.clone, new_pool(2).flatten(0, 1)[:3])
    run(k, v, seen)
    v.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^L\['v'\] lies outside its storage"):
        run(k, v, seen)


@pytest.mark.parametrize(("mode", "dynamic"), [("no_grad", False), ("inference_mode", True)])
def test_a_function_compiled_for_separate_inputs_refuses_overlapping_ones(mode, dynamic):
    run, counter = compiled(store_and_read, dynamic=dynamic)
    with MODES[mode]():
        run(*map(torch.clone, torch.zeros(3, 4, 1, 8)))
        rows, v = torch.zeros(12, 1, 8), torch.zeros(4, 1, 8)
        k = rows[4:8]
        for seen in (k[:], rows[1:5], rows[7:11], v[:], torch.from_dlpack(k)):
            with pytest.raises(ValueError, match=rf"^pagefold::append writes .* L\['seen'\], {OVERLAP}"):
                run(k, v, seen)
            assert not rows.any() and not v.any()
        for seen in (rows[:4], rows[8:]):  # neighbours
            assert not run(k, v, seen).any() and torch.equal(k[1:3], NEW)
    assert counter.frame_count == 1


def test_dynamic_inputs_are_measured_at_each_call():
    run, counter = compiled(lambda k, v, seen: store_and_read(k, v, seen[:, 0]), dynamic=True)
    rows, v = torch.zeros(40, 1, 8), torch.zeros(4, 1, 8)
    run(rows[20:24].clone(), v, rows[:6:2])
    run(rows[20:24], v, rows[:20:2])
    with pytest.raises(ValueError, match=OVERLAP):
        run(rows[20:24], v, rows[:22:2])
    assert counter.frame_count == 1


@pytest.mark.parametrize("call", ["attention", "sparse_attention", "merge", "absorbed", "expanded", "cache"])
def test_every_writer_refuses_a_later_overlap(call):
    case, layer = make_case([(3, 37)]), make_layer([(3, 37)])
    plan, lse = layer.plan(form=call) if call in ("absorbed", "expanded") else case.plan(), torch.zeros(3, 8)
    cache = pf.Cache(*new_pool())

    def step(out, seen):
        if call == "attention":
            pf.attention(case.q, case.cache, plan, out=out)
        elif call == "sparse_attention":
            pf.sparse_attention(case.q, (case.cache, plan), scale=0.1, out=out)
        elif call == "merge":
            pf.merge([case.q, case.q], [lse, lse], out=out)
        elif call == "cache":
            store(cache)
        else:
            pf.mla.attention(layer.q, layer.latents.cache, layer.weights, plan, scale=0.25, out=out)
        return seen + 0

    out = {"absorbed": layer.q[..., :12], "expanded": layer.q[..., :12]}.get(call, case.q).clone()
    out = cache.v if call == "cache" else out
    run, _ = compiled(step)
    run(out, out.clone())
    with pytest.raises(ValueError, match=OVERLAP):
        run(out.zero_(), out[:])
    assert not out.any()


def test_overlap_is_found_inside_a_tensor_subclass():
    run, _ = compiled(store_and_read)
    k, v, other, another = map(torch.clone, torch.zeros(4, 4, 1, 8))
    run(k, v, TwoTensor(other, another))
    with pytest.raises(ValueError, match=rf"L\['seen'\]\.b, {OVERLAP}"):
        run(k, v, TwoTensor(other, k[:]))


def test_the_checks_stay_where_guards_are_dropped():
    def step(cache, seen):
        store(cache)
        return seen + 0

    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    run = torch.compile(step, fullgraph=True, backend=lambda graph, _, **__: graph, options=options)
    cache, seen = pf.Cache(*new_pool()), torch.zeros(4, 1, 8)
    run(cache, seen)
    with pytest.raises(ValueError, match=OVERLAP):
        run(cache, cache.k[:])
    CHANGES["set_ larger"](cache.k)
    with pytest.raises(ValueError, match=CHANGED):
        run(cache, seen)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cache_may_be_passed_beside_its_pool_under_inference_mode(dynamic):
    def step(cache, pool):
        before = pool[1].clone()
        store(cache)
        return before, pool[1].clone()

    run, counter = compiled(step, "aot_eager", dynamic)
    with torch.inference_mode():
        for pool in (new_pool(), new_pool()):
            before, after = run(pf.Cache(*pool), pool)
            assert not before.any() and torch.equal(after[1:3], NEW) and torch.equal(after, pool[1])
        assert counter.frame_count == 1
        assert (run(pf.Cache(*new_pool()), new_pool() + 7)[1] == 7).all()  # another pool than the cache's


@pytest.mark.parametrize(("mode", "dynamic"), [("no_grad", False), ("inference_mode", True)])
def test_torch_may_write_a_part_of_the_pool_beside_a_cache(mode, dynamic):
    def step(cache, values):
        values.add_(1)
        return cache.v + 0

    run, _ = compiled(step, "aot_eager", dynamic)
    with MODES[mode]():
        pool, expected = new_pool(3), new_pool(3)
        for layer in (1, 2):
            expected[layer, 1] = 1
            assert run(pf.Cache(*pool[layer]), pool[layer, 1]).all() and torch.equal(pool, expected)
        cache = pf.Cache(*pool[0])
        assert not run(cache, torch.zeros(4, 1, 8)).any()
        with pytest.raises(ValueError, match=f"^the function writes .* {OVERLAP}"):
            run(cache, cache.v[:])


def test_a_compiled_function_keeps_no_cache_alive():
    run, _ = compiled(store)
    run(pf.Cache(*(pool := new_pool())))
    alive, pool = weakref.ref(pool), None
    gc.collect()
    assert alive() is None


def test_inputs_that_lie_apart_are_not_compared_in_pairs(monkeypatch):
    def step(caches, weights):
        for cache in caches:
            store(cache)
        return torch.stack(weights)

    reads, pool = [], new_pool(8)
    monkeypatch.setattr(prologue, "overlap", lambda *pair: reads.append(pair))
    compiled(step)[0]([pf.Cache(*layer) for layer in pool], [*torch.zeros(20, 2)])
    assert pool[:, :, 1].all() and not reads


@pytest.mark.gpu
def test_a_replayed_graph_refuses_a_changed_cache_and_overlap():
    def step(cache, new, slots, seen):
        pf.append(cache, new, new, slots)
        return seen + 0

    pool, new, slots, seen = (each.cuda() for each in (new_pool(), NEW, SLOTS, torch.zeros(4, 1, 8)))
    torch._dynamo.mark_static_address(pool)  # or torch would not capture a graph that writes it
    cache, run = pf.Cache(*pool), torch.compile(step, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for factor in range(1, 5):  # warmed up, captured, replayed
        run(cache, new * factor, slots, seen)
        assert torch.equal(pool[1, 1:3], new * factor)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with pytest.raises(ValueError, match=OVERLAP):
        run(cache, new, slots, cache.k[:])
    CHANGES["set_"](cache.k)
    with pytest.raises(ValueError, match=CHANGED):
        run(cache, new, slots, seen)
