"""`pagefold.mla` against a float64 MLA that is written from the definition."""

import math
import random
import re
from dataclasses import dataclass, replace

import pytest
import torch
from support.cases import Case, Guarded, assert_same_bits, indices, make_case, random_step
from support.sharding import shard_of

import pagefold as pf
from pagefold._tools.bench.memory import extra_bytes
from pagefold.reference._masks import visibility

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
DEEPSEEK = {"rank": 512, "rope": 64, "nope": 128, "v_dim": 128}
MIXED = [(1, 90), (70, 70), (2, 40), (0, 9), (33, 33), (3, 0), (60, 200), (1, 17)]


@dataclass
class Layer:
    latents: Case  # its cache, batch and mask
    q: torch.Tensor
    weights: tuple
    scale: float

    def plan(self, **options):
        return pf.mla.plan(self.q, self.latents.cache, self.weights, self.latents.batch, self.latents.mask, **options)

    def run(self, plan=None, **options):
        out = self.q.new_full((*self.q.shape[:2], self.weights[1].shape[1]), math.nan)
        options = {"scale": self.scale, "out": out, "return_lse": True} | options
        return pf.mla.attention(self.q, self.latents.cache, self.weights, plan or self.plan(), **options)

    def exact(self):
        """A head's key is `[latent @ key_up.T, rotated]`, and its value is `latent @ value_up.T`."""
        cache, batch, (key_up, value_up) = self.latents.cache, self.latents.batch, (w.double() for w in self.weights)
        (rank, world), page_size, offsets = batch.shard or (0, 1), cache.k.shape[1], batch.query_offsets.tolist()
        out = key_up.new_zeros((*self.q.shape[:2], value_up.shape[1]))
        lse = torch.full_like(out[..., 0], -math.inf)
        for request, length in enumerate(batch.seq_lens.tolist()):
            rows = range(offsets[request], offsets[request + 1])
            if not rows or not length:
                continue
            seen, _ = visibility(batch, self.latents.mask, request, rows, length, slice(None))
            keys = seen.any(0).nonzero()[:, 0]
            keys = keys[keys // page_size % world == rank]
            stored = cache.k.double()[batch.page_table[request, keys // page_size // world], keys % page_size, 0]
            stored *= 1 if cache.k_scale is None else cache.k_scale
            latent, rotated = stored.tensor_split([key_up.shape[2]], 1)
            k = torch.cat([latent @ key_up.mT, rotated.expand(len(key_up), -1, -1)], 2)  # [heads, keys, dim]
            scores = (self.scale * self.q[rows].double().transpose(0, 1) @ k.mT).masked_fill(~seen[:, keys], -math.inf)
            out[rows] = (scores.softmax(2).nan_to_num() @ (latent @ value_up.mT)).transpose(0, 1)
            lse[rows] = scores.logsumexp(2).T
        return out, lse

    def check(self, result):
        """Either form rounds about six times on the way, independently, each time by at most half an epsilon.

        So a token's error is within 2 epsilons of its norm. In float32, the sums' own errors are the larger.
        """
        (out, lse), (exact, exact_lse) = result, self.exact()
        allowed = max(2 * torch.finfo(out.dtype).eps, 1e-5)
        assert ((out - exact).norm(dim=(1, 2)) <= allowed * exact.norm(dim=(1, 2))).all()
        torch.testing.assert_close(lse, exact_lse.float(), rtol=0, atol=allowed)


def make_layer(requests, device="cpu", *, heads=4, rank=32, rope=8, nope=8, v_dim=12, dtype=torch.float32, **step):
    """Scores and values have a variance of about 1."""
    latents = make_case(requests, device, heads=(1, 1), dims=(rank + rope, rank), dtype=dtype, latent=True, **step)
    generator = torch.Generator().manual_seed(1)
    q = torch.randn((len(latents.q), heads, nope + rope), generator=generator)
    q[sum(query_len for query_len, _ in requests) :] = math.nan
    kv_b_proj = torch.randn((heads * (nope + v_dim), rank), generator=generator) / rank**0.5
    weights = kv_b_proj.to(device, dtype).view(heads, -1, rank).split([nope, v_dim], 1)
    return Layer(latents, q.to(device, dtype), weights, (nope + rope) ** -0.5)


def forms(plan):
    return [line.partition(":")[0] for line in plan.explain().splitlines()]


def chunking(plan):
    """Chunks, keys and heads at a time, and bytes."""
    return tuple(map(int, re.findall(r"\d+", plan.explain().partition("expanded: ")[2])[:4]))


@pytest.mark.parametrize(
    "model",
    [{"page_size": 16}, {"page_size": 1, "heads": 3, "rope": 0}, {"page_size": 6, "kv_dtype": E4M3}],
    ids=["pages-of-16", "pages-of-1", "fp8"],
)
def test_random_steps_in_any_form_and_workspace(model):
    for seed in range(40):
        rng = random.Random(seed)
        layer = make_layer(**model | random_step(seed, cached_drafts=seed % 5 == 4))
        if rng.random() < 0.3:
            layer.latents = shard_of(layer.latents, rng.randrange(2), rng.choice([2, 3]))
        options = {"form": rng.choice([None, None, "expanded"]), "workspace_bytes": rng.choice([16_000, 40_000, 2**30])}
        try:
            layer.check(layer.run(layer.plan(**options)))
        except AssertionError as error:
            error.add_note(f"seed {seed}: {options}")
            raise


def test_a_mixed_step_uses_both_forms(backend):
    layer = make_layer(MIXED, backend.device, heads=2, padding=3)
    plan = layer.plan(workspace_bytes=40_000)
    assert forms(plan) == ["absorbed", "expanded"] and chunking(plan)[:3] == (3, 144, 1)
    layer.check(layer.run(plan))


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
def test_deepseeks_dimensions_and_scales(device, kv_dtype):
    plain = 192**-0.5
    under_yarn = plain * (0.1 * 1 * math.log(40) + 1) ** 2
    assert (round(plain, 5), round(under_yarn, 5)) == (0.07217, 0.13523)
    layer = make_layer(
        [(1, 300), (130, 130), (2, 65), (200, 700)], device, heads=4, dtype=BF16, kv_dtype=kv_dtype, **DEEPSEEK
    )
    layer = replace(layer, q=layer.q / 2, scale=under_yarn)
    for options in ({}, {"workspace_bytes": 700_000}, {"form": "absorbed"}, {"form": "expanded"}):
        layer.check(layer.run(layer.plan(**options)))


def test_shards_merge_into_the_whole(device):
    layer = make_layer(MIXED, device, heads=2)
    shards = [replace(layer, latents=shard_of(layer.latents, rank, 3)) for rank in range(3)]
    layer.check(pf.merge(*zip(*(shard.run(shard.plan(workspace_bytes=9000)) for shard in shards), strict=True)))


def test_a_plan_serves_other_layers():
    first = make_layer(MIXED, first_key=[3] * 8)
    second = replace(first, q=first.q.flip(0), weights=[weight.flip(0) for weight in first.weights])
    plan = first.plan(workspace_bytes=20_000)
    expected = [layer.run(layer.plan(workspace_bytes=20_000)) for layer in (first, second)]
    for layer, result in zip((first, second), expected, strict=True):
        assert_same_bits(layer.run(plan), result)


@pytest.mark.parametrize("form", ["absorbed", "expanded", None])
def test_any_strides(device, form):
    layer = make_layer(MIXED, device, heads=2)
    cache = pf.Cache.latent(Guarded(layer.latents.cache.k[:, :, 0]).view, 32)
    weights = [weight.mT.contiguous().mT for weight in layer.weights]
    strided = Layer(replace(layer.latents, cache=cache), Guarded(layer.q).view, weights, layer.scale)
    out = Guarded(layer.q.new_zeros((len(layer.q), 2, 12)))
    result = strided.run(strided.plan(form=form, workspace_bytes=40_000), out=out.view)
    assert result[0] is out.view
    layer.check(result)
    out.assert_intact()


@pytest.mark.parametrize("requests", [[], [(0, 5)], [(2, 0)]])
def test_nothing_to_attend_to(requests):
    layer = make_layer(requests, padding=1)
    layer.check(layer.run(layer.plan(form="expanded")))


class TestChoice:
    @staticmethod
    def plan(queries, keys, mask=None, heads=128, **options):
        q, kv, up = (
            torch.empty(shape, dtype=BF16, device="meta")
            for shape in ((queries, heads, 192), (1, 64, 576), (heads, 128, 512))
        )
        batch = pf.Batch(indices([0, queries]), indices([keys]), torch.zeros(1, keys // 64 + 1, dtype=torch.int32))
        return pf.mla.plan(q, pf.Cache.latent(kv, 512), (up, up), batch, mask or pf.Mask(), **options)

    @pytest.mark.parametrize(
        ("queries", "keys", "form"),
        [
            (1, 1, "absorbed"),
            (1, 9000, "absorbed"),
            (170, 2**17, "absorbed"),
            (171, 2**17, "expanded"),
            (64, 64, "expanded"),
        ],
    )
    def test_a_long_context_crosses_over_at_171_queries(self, queries, keys, form):
        assert forms(self.plan(queries, keys)) == [form]

    @pytest.mark.parametrize(("queries", "form"), [(64, "absorbed"), (1024, "expanded")])
    def test_a_window_is_weighed_by_the_keys_that_it_shows(self, queries, form):
        assert forms(self.plan(queries, 2**17, pf.Mask(window=512))) == [form]

    @pytest.mark.parametrize("form", ["absorbed", "expanded"])
    def test_a_form_can_be_forced(self, form):
        assert forms(self.plan(1, 9000, form=form)) == forms(self.plan(999, 999, form=form)) == [form]

    def test_the_workspace_is_the_same_for_a_prefix_of_12k_and_of_120k(self):
        short, long = (chunking(self.plan(4096, 4096 + prefix)) for prefix in (12 * 1024, 120 * 1024))
        assert (short[0], long[0]) == (2, 16) and short[1:] == long[1:] == (8192, 32, 8192 * (576 + 32 * 320) * 2)


def test_memory_stays_within_the_cap_whatever_the_prefix(device):
    cap, used = 4 * 2**20, []
    for prefix in (12_000, 60_000):
        layer = make_layer([(16, prefix)], device, rank=128, rope=32, nope=32, v_dim=32)
        plan = layer.plan(form="expanded", workspace_bytes=cap)
        layer.run(plan)
        used.append(extra_bytes(lambda layer=layer, plan=plan: layer.run(plan), torch.device(device)))
    if None in used:
        pytest.skip("this host does not tell a call's memory")
    assert max(used) <= cap + 2**20 and abs(used[0] - used[1]) <= 2**20, used


def test_upper_bounds_of_the_lengths_will_do(device):
    layer = make_layer([(40, 50), (1, 20), (60, 200)], device, heads=2)
    hosts = {"query_offsets_cpu": indices([0, 40, 41, 101]), "seq_lens_cpu": indices([70, 20, 208])}
    layer.check(layer.run(layer.plan(**hosts, workspace_bytes=40_000)))


def test_reuse_refills_an_absorbed_plan():
    first, second = make_layer([(1, 90), (3, 40)]), make_layer([(2, 17)])
    plan = first.plan(form="absorbed")
    assert second.plan(form="absorbed", reuse=plan) is plan
    second.check(second.run(plan))


def test_a_compiled_function_may_call_it():
    layer = make_layer(MIXED)
    plan, cache = layer.plan(), layer.latents.cache
    doubled = torch.compile(lambda q: 2 * pf.mla.attention(q, cache, layer.weights, plan, scale=0.25), backend="eager")
    assert_same_bits(doubled(layer.q), 2 * layer.run(plan)[0])


@pytest.mark.gpu
class TestOnGpu:
    def layer(self, requests):
        return make_layer(requests, "cuda", heads=4, dtype=BF16, **DEEPSEEK)

    def test_no_sync_when_the_host_has_the_lengths(self):
        layer = self.layer([(1, 300), (130, 130), (200, 700)])
        hosts = {"query_offsets_cpu": indices([0, 1, 131, 331]), "seq_lens_cpu": indices([300, 130, 700])}
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = [layer.run(layer.plan(**hosts, workspace_bytes=700_000)), layer.run(layer.plan(form="absorbed"))]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for result in results:
            layer.check(result)

    def test_a_graph_of_the_absorbed_form_follows_the_lengths(self):
        layer = self.layer([(1, 300), (1, 40)])
        plan = layer.plan(form="absorbed")
        layer.run(plan)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            with pytest.raises(ValueError, match="form=None depends on lengths"):
                layer.plan()
            result = layer.run(layer.plan(form="absorbed", reuse=plan))
        layer.latents.batch.seq_lens.copy_(indices([111, 0]))
        graph.replay()
        layer.check(result)


class TestBadInput:
    @pytest.mark.parametrize(
        ("options", "error", "words"),
        [
            ({"form": "auto"}, ValueError, "form='auto'"),
            ({"workspace_bytes": 100}, ValueError, "workspace_bytes=100: pass at least 4352"),
            ({"workspace_bytes": 1e9}, TypeError, "workspace_bytes="),
            ({"seq_lens_cpu": indices([50])}, ValueError, "pass both"),
            ({"query_offsets_cpu": [0, 40], "seq_lens_cpu": [50]}, TypeError, "query_offsets_cpu is a list"),
            (
                {"query_offsets_cpu": indices([0, 39]), "seq_lens_cpu": indices([50])},
                ValueError,
                "query_offsets_cpu is",
            ),
            ({"query_offsets_cpu": indices([0, 40]), "seq_lens_cpu": indices([49])}, ValueError, "seq_lens_cpu is"),
            ({"query_offsets_cpu": indices([0, 40]), "seq_lens_cpu": indices([999])}, ValueError, "999 but page_table"),
            ({"reuse": 3}, TypeError, "reuse is 3"),
        ],
    )
    def test_of_plan(self, options, error, words):
        with pytest.raises(error, match=words):
            make_layer([(40, 50)]).plan(**options)

    def test_reuse_with_chunks(self):
        layer = make_layer([(40, 50)])
        for first, second in ((None, "absorbed"), ("absorbed", None)):
            with pytest.raises(ValueError, match="reuse cannot follow"):
                layer.plan(form=second, reuse=layer.plan(form=first))

    def test_of_attention(self):
        layer = make_layer([(40, 50)], v_dim=16)
        plan, (key_up, value_up), k = layer.plan(), layer.weights, layer.latents.cache.k
        for change, error, words in (
            ({"q": layer.q[:39]}, ValueError, "q has 39 rows"),
            ({"q": layer.q[..., :8]}, ValueError, "q has shape"),
            ({"q": layer.q.clone().requires_grad_()}, ValueError, "q has requires_grad"),
            ({"weights": key_up}, TypeError, "weights is a Tensor"),
            ({"weights": (key_up.mT, value_up)}, ValueError, r"weights\[0\] has shape"),
            ({"weights": (key_up, value_up.half())}, TypeError, r"weights\[1\] has dtype"),
            ({"weights": (key_up, value_up.to("meta"))}, ValueError, r"weights\[1\] is on meta"),
            ({"weights": (key_up, value_up[:, :5])}, ValueError, "v_dim=16, not 5"),
            ({"latents": replace(layer.latents, cache=pf.Cache(k, k))}, ValueError, "pass a Cache.latent"),
            ({"scale": None}, TypeError, "scale=None"),
        ):
            with pytest.raises(error, match=words):
                replace(layer, **change).run(plan)
        with pytest.raises(TypeError, match="scale"):
            pf.mla.attention(layer.q, layer.latents.cache, layer.weights, plan)
        with pytest.raises(TypeError, match=r"pagefold\.mla\.plan"):
            layer.run(layer.latents.plan())
        with pytest.raises(ValueError, match="out is written but shares memory with q"):
            layer.run(plan, out=layer.q)

    @pytest.mark.parametrize("request_index", [0, 1], ids=["absorbed", "expanded"])
    def test_a_bad_page_is_named_before_anything_is_written(self, request_index):
        layer = make_layer([(1, 50), (40, 50)])
        layer.latents.batch.page_table[request_index, 1] = 99
        out = torch.zeros(41, 4, 12)
        with pytest.raises(ValueError, match=rf"page_table\[{request_index}, 1\] is 99"):
            layer.run(out=out)
        assert not out.any()

    def test_a_bad_fp8_scale(self):
        layer = make_layer([(40, 50)], kv_dtype=E4M3)
        layer.latents.cache.k_scale.zero_()
        with pytest.raises(ValueError, match=r"_scale\[0\] is 0"):
            layer.run()
