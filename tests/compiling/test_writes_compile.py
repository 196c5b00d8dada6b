"""torch.compile over `copy_slots`, and `append` with rotary."""

import pytest
import torch
from compiling.test_quantised_compile import DIM, KV_HEADS, fresh_compiler, make_pools  # noqa: F401 (a fixture)
from support.cases import assert_same_bits, indices
from support.writes import table

import pagefold as pf


def step(caches, qkv, slots, cos_sin):
    q, k, v = (qkv * 2).split(KV_HEADS, 1)
    pf.append(caches[0], k, v, slots, rotary=pf.Rotary(cos_sin, slots, interleaved=True, last=True), q=q)
    pf.copy_slots(caches, slots, slots.flip(0))
    return q + 1, k + 1, *pf.read(caches[0], slots)


def check(layout, built, device, backend):
    pools, cut = make_pools(layout, device)
    other = torch.randn(12, 24, device=device)
    copies, pools = [each.clone() for each in (other, *pools)], [other, *pools]

    def caches_of(latents, *rest):
        return [cut(*rest), pf.Cache.latent(latents, 8), cut(*rest)]

    def inside(pools, *arguments):
        return step(caches_of(*pools), *arguments)

    run = torch.compile(inside if built == "inside" else step, fullgraph=True, backend=backend)
    for slots in ([8, 9, 0], [1, 2, 3, 11]) if layout == "fused" else ([8, 9, 0],):
        qkv = torch.randn(len(slots), 3 * KV_HEADS, DIM, device=device)
        arguments = qkv, indices(slots, device), table(12, 8).to(device)
        results = run(pools if built == "inside" else caches_of(*pools), *arguments)
        assert_same_bits([*results, *pools], [*inside(copies, *arguments), *copies])


def test_a_step_writes_what_eager_code_does():
    check("int8_per_token", "outside", "cpu", "aot_eager")


@pytest.mark.gpu
@pytest.mark.parametrize("built", ["outside", "inside"])
@pytest.mark.parametrize("layout", ["separate", "fused", "halves", "mixed", "int8_per_token", "nvfp4"])
def test_every_layout_under_inductor(device, layout, built):
    check(layout, built, device, "inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("built", ["outside", "inside"])
def test_inductor_swaps_in_the_callers_memory_and_once(device, built, mode, on_call):
    def caches_of(pool):
        return [pf.Cache(*layer.unbind(1)) for _ in range(2) for layer in pool.unbind(1)]

    def swap(given, slots):
        pf.copy_slots(caches_of(given) if built == "inside" else given, slots, slots.flip(0))

    with mode():
        pool, copies = torch.randn(2, 3, 2, 1, 2, 16, device=device), []
        expected, given = pool.flip(0), pool if built == "inside" else caches_of(pool)
        on_call(copies.append)
        torch.compile(swap, fullgraph=True)(given, indices([0, 1], device))
    (call,) = copies
    assert {each.untyped_storage().data_ptr() for each in call.stored} == {pool.data_ptr()}
    assert_same_bits(pool, expected)
