"""A plan that is kept between the calls of `compat.flash_attn` never stands in for another step's."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cases import assert_same_bits, indices
from support.flash_attn_cases import cumulative, maker
from support.gpu import captured
from support.reported import unraised

import pagefold as pf
from pagefold._backends import hopper
from pagefold._backends.hopper import refills
from pagefold._contract.schedule import Row
from pagefold.compat.flash_attn import flash_attn_varlen_func

pytestmark = pytest.mark.gpu

PAGES, WIDTH = 256, 48


@pytest.fixture(autouse=True)
def on_hopper():
    if reason := hopper.declines_device(torch.device("cuda", 0)):
        pytest.skip(reason)


class Layer:
    """With `latent`, in the form of absorbed MLA."""

    def __init__(self, query_lens, latent=False, seed=0):
        new, self.rng, self.latent = maker("cuda", torch.bfloat16, seed), random.Random(seed), latent
        self.page_size, self.query_lens = 64 if latent else 16, query_lens
        self.q = new(sum(query_lens), 16, 576) if latent else new(sum(query_lens), 8, 64)
        self.cache = pf.Cache.latent(new(PAGES, 64, 576), 512) if latent else pf.Cache(*new(2, PAGES, 16, 2, 64))
        self.offsets, self.lengths = cumulative(query_lens, "cuda"), indices([700] * len(query_lens), "cuda")
        self.table = torch.zeros(len(query_lens), WIDTH, dtype=torch.int32, device="cuda")
        self.move_pages()

    def move_pages(self):
        self.table.copy_(indices([[self.rng.randrange(PAGES) for _ in range(WIDTH)] for _ in self.query_lens]))

    def attend(self, **options):
        q, k, qv = (
            (self.q[..., 512:], self.cache.k[..., 512:], self.q[..., :512])
            if self.latent
            else (self.q, self.cache.k, None)
        )
        paging = {"seqused_k": self.lengths, "block_table": self.table} | options
        return flash_attn_varlen_func(q, k, self.cache.v, self.offsets, softmax_scale=0.1, causal=True, qv=qv, **paging)

    def expected(self, **mask):
        plan = pf.plan(self.q, self.cache, pf.Batch(self.offsets, self.lengths, self.table), pf.Mask(**mask))
        return pf.attention(self.q, self.cache, plan, scale=0.1)

    def change(self):
        """Nothing, all pages, one length, which requests the tokens have, or a request's first or last page."""
        kind = self.rng.randrange(6)
        if kind == 0:
            self.move_pages()
        elif kind == 1:
            self.lengths[self.rng.choice([0, -1])] = self.rng.randrange(16 * WIDTH)
        elif kind == 2:
            self.offsets.copy_(cumulative(self.rng.sample(self.query_lens, len(self.query_lens))))
        elif kind == 3:
            request = self.rng.randrange(len(self.query_lens))
            last = max(int(self.lengths[request]) - 1, 0) // self.page_size
            self.table[request, self.rng.choice([0, last])] = self.rng.randrange(PAGES)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("query_lens", [[1, 2, 1], [300, 1, 290, 40], [1] * 600 + [2]], ids=["decode", "long", "many"])
def test_each_change_counts(query_lens, latent):
    layer, results = Layer(query_lens, latent), []
    for _ in range(100):
        results += [(layer.attend(), layer.attend(), layer.expected())]
        layer.change()
    for first, second, expected in results:
        assert_same_bits((first, second), (expected, expected))


@pytest.mark.parametrize(
    ("options", "mask"), [({"window_size": (99, 0)}, {"window": 100}), ({"attention_chunk": 96}, {"chunk": 96})]
)
def test_each_page_counts_that_a_mask_shows(options, mask):
    layer = Layer([1, 40])
    for column in range(34, 45):
        layer.attend(**options)
        layer.table[1, column] = (layer.table[1, column] + 1) % PAGES
        assert_same_bits(layer.attend(**options), layer.expected(**mask))


def test_the_offsets_of_ragged_keys_count():
    q, (k, v) = maker("cuda", torch.bfloat16)(6, 8, 64), maker("cuda", torch.bfloat16, 1)(2, 400, 2, 64)
    offsets = cumulative([2, 4], "cuda")
    for first, *lengths in ([0, 100, 200], [0, 100, 200], [7, 93, 200], [7, 100, 200], [0, 107, 200]):
        cache = pf.Cache(k[first:], v[first:])
        expected = pf.attention(q, cache, pf.plan(q, cache, pf.Batch(offsets, indices(lengths, "cuda"))))
        out = flash_attn_varlen_func(q, k, v, offsets, cumulative(lengths, "cuda", first), causal=True)
        assert_same_bits(out, expected)


@pytest.mark.parametrize(("starts", "good"), [([-1, 9, 20], 0), ([0, 30, 20], 0), ([0, 9, 41], 2), ([0, 9, 2**40], 2)])
def test_bad_offsets_of_ragged_keys_are_refused_each_time(starts, good):
    q, (k, v) = maker("cuda", torch.bfloat16)(6, 8, 64), maker("cuda", torch.bfloat16, 1)(2, 40, 2, 64)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"^cu_seqlens_k"), unraised():
            out = flash_attn_varlen_func(q, k, v, cumulative([2, 4], "cuda"), torch.tensor(starts, device="cuda"))
        assert out[:good].isfinite().all() and out[good:].isnan().all()


def test_equal_lengths_are_not_planned_again():
    layer = Layer([1, 1, 5, 1], seed=1)
    layer.attend()
    place = refills._memories[0]._places[torch.cuda.current_stream().cuda_stream][-1]
    unread = place.schedule.rows[:, Row.POSITION].fill_(-7)
    layer.move_pages()
    assert_same_bits(layer.attend(), layer.expected())
    assert (unread == -7).all()
    layer.lengths[3] += 1
    layer.attend()
    assert (unread > 0).all()


@pytest.mark.parametrize("latent", [False, True])
def test_a_plan_that_shares_keys_serves_no_other_table(force_splits, latent):
    force_splits(2)  # so that even these few keys are shared
    layer = Layer([1] * 6, latent)
    for _ in range(3):
        layer.table[:] = layer.table[0].clone()
        layer.lengths -= 1
        assert_same_bits(layer.attend(), layer.expected())
        layer.move_pages()
        assert_same_bits(layer.attend(), layer.expected())


def test_each_call_checks_its_own_values():
    layer = Layer([1, 1, 1])
    expected = layer.attend()
    for tensor, place, name in ((layer.table, (1, 2), "block_table"), (layer.lengths, 1, "seqused_k")):
        good, tensor[place] = int(tensor[place]), 10**6
        for _ in range(2):
            with pytest.raises(ValueError, match=rf"^{name}\[1\]"), unraised():
                out = layer.attend()
            assert out[1].isnan().all() and out[::2].isfinite().all()
        tensor[place] = good
        assert_same_bits(layer.attend(), expected)


@pytest.mark.parametrize("query_lens", [[1, 2, 1], [300, 290]], ids=["decode", "long"])
def test_a_graph_of_several_layers_follows_its_steps(query_lens):
    layer = Layer(query_lens)

    def step():
        outs = [layer.attend() for _ in range(3)]
        layer.lengths += 1
        outs.append(layer.attend())
        layer.lengths -= 1
        return outs

    graph, outs = captured(step)
    for _ in range(20):
        layer.change()
        graph.replay()
        before = layer.attend()
        layer.lengths += 1
        assert_same_bits(outs, [before] * 3 + [layer.expected()])
        layer.lengths -= 1


def test_threads_share_a_stream_with_more_plans_than_places():
    layers = [Layer([1] * (2 + index % (refills._PLACES + 2)), seed=index) for index in range(12)]
    for index, layer in enumerate(layers):
        layer.lengths -= 50 * index
    with ThreadPoolExecutor(4) as threads:
        outs = [*threads.map(lambda layer: layer.attend(), layers * 20)]
    assert_same_bits(outs, [layer.expected() for layer in layers] * 20)


def test_without_room_each_call_plans_for_itself(monkeypatch):
    monkeypatch.setattr(refills, "_memories", {})
    monkeypatch.setattr(refills, "_MOST_WORDS", 0)
    layer = Layer([1] * 11)
    graph, out = captured(layer.attend)
    graph.replay()
    assert_same_bits((out, layer.attend()), (layer.expected(),) * 2)


def test_inductors_graphs_find_no_stray_tensor_in_their_pool():
    layer = Layer([1] * 13)

    @torch.library.custom_op("pagefold_tests::layer", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return layer.attend() + layer.attend() * x

    opaque.register_fake(lambda x: x.new_empty(13, 8, 64))
    step = torch.compile(lambda x: opaque(x), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        layer.change()
        assert_same_bits(step(layer.q.new_zeros(())).clone(), layer.expected())
