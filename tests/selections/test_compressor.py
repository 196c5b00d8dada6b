"""The compressor."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, indices, pending_fault
from support.index_tensors import on_builders, seeded
from support.indexer_cases import batch_of, shuffled_table, slots_of

import pagefold as pf
from pagefold.compat import deepseek_v4

PAGE_SIZE, ENTRY_PAGE_SIZE = 5, 3


class Stream:
    """Requests' values and gates, `[requests, length, heads, dim]`, fed to `compress` in steps."""

    def __init__(self, device, length, ratio, heads, dim, dtype=torch.float32, requests=2, biased=True):
        self.generator = generator = torch.Generator().manual_seed(0)
        self.device, self.ratio, self.lead = device, ratio, (heads - 1) * ratio
        self.values, self.gates = (3 * torch.randn((2, requests, length, heads, dim), generator=generator)).to(dtype)
        self.bias = torch.randn((ratio, heads * dim), generator=generator) if biased else None
        columns = range(length // ratio // ENTRY_PAGE_SIZE + 1)
        self.entry_table = shuffled_table([columns] * requests, requests * len(columns), generator)

    def arguments(self, chunks, **options):
        """A state that holds only what the step may read: the new tokens, and those back to their first entry's."""
        kept = [range(max(c.start // self.ratio * self.ratio - self.lead, 0), c.stop) for c in chunks]
        needed = [{position // PAGE_SIZE for position in positions} for positions in kept]
        pages = sum(map(len, needed)) + 1
        table = shuffled_table(needed, pages, self.generator)
        pool = self.values.new_full((pages * PAGE_SIZE, 2, *self.values.shape[2:]), math.nan)
        for request, positions in enumerate(kept):
            positions = torch.tensor(positions, dtype=torch.int64)
            both = torch.stack([self.values[request, positions], self.gates[request, positions]], 1)
            pool[slots_of(table[request], PAGE_SIZE, positions)] = both
        return {
            "state": pf.Cache(*pool.to(self.device).unflatten(0, (pages, PAGE_SIZE)).unbind(2)),
            "batch": batch_of([(len(chunk), chunk.stop) for chunk in chunks], table, self.device, **options),
            "entry_table": self.entry_table.to(self.device),
            "entry_page_size": ENTRY_PAGE_SIZE,
            "ratio": self.ratio,
            "tokens": sum(map(len, chunks)) + 3,
            "bias": None if self.bias is None else self.bias.to(self.device),
        }

    def run(self, ends):
        """`[requests, entries, dim]`, after steps that bring the requests to each of `ends`."""
        written = {}
        for before, after in itertools.pairwise([[0] * len(ends[0]), *ends]):
            new = pf.compress(**self.arguments(list(map(range, before, after))))
            for value, position, slot in zip(new.values.cpu(), new.positions.tolist(), new.slots.tolist(), strict=True):
                assert slot not in written and (slot >= 0 or (slot == -1 and position == 0 and not value.any()))
                written |= {slot: (position, value)} if slot >= 0 else {}
        entries = torch.arange(self.values.shape[1] // self.ratio)
        rows = [
            [written.pop(slot) for slot in slots_of(row, ENTRY_PAGE_SIZE, entries).tolist()] for row in self.entry_table
        ]
        assert not written and all([position for position, _ in row] == (entries * self.ratio).tolist() for row in rows)
        return torch.stack([torch.stack([value for _, value in row]) for row in rows])

    def check(self, result):
        """Float32 logits carry an error that grows with their size, and it passes into the weights."""
        whole = self.values.shape[1] // self.ratio * self.ratio
        values, logits = (side[:, :whole].double().unflatten(1, (-1, self.ratio)) for side in (self.values, self.gates))
        if self.bias is not None:
            logits = logits + self.bias.view(logits.shape[2:])

        def terms(side, nothing):
            before = side[..., 0, :].roll(1, 1)
            before[:, 0] = nothing
            return torch.cat([before, side[..., 1, :]], 2) if self.lead else side[..., 0, :]

        weights, values = terms(logits, -math.inf).softmax(2), terms(values, 0)
        allowed = 2**-18 * (weights * values.abs()).sum(2)
        assert result.dtype == torch.float32 and ((result - (weights * values).sum(2)).abs() <= allowed).all()


@pytest.mark.parametrize(
    ("ratio", "heads", "dim", "dtype", "biased"),
    [
        (4, 2, 512, torch.float32, True),
        (128, 1, 40, torch.bfloat16, True),
        (2, 1, 128, torch.float16, False),
        (70, 2, 3, torch.float32, True),
        (1, 1, 16, torch.float32, False),
    ],
    ids=str,
)
def test_entries_follow_the_rule(target, ratio, heads, dim, dtype, biased):
    if target.backend == "hopper":
        pytest.skip("Triton serves the compressor")
    length = 3 * ratio + 1
    stream = Stream(target.device, length, ratio, heads, dim, dtype, biased=biased)
    stream.check(stream.run([(length, length)]))


@seeded(cpu=10, triton=1)
def test_any_chunking_gives_the_same_bits(backend, seed):
    rng = random.Random(seed)
    length, steps = (22, 4) if backend.interpreted else (70, 25)
    stream = Stream(backend.device, length, rng.choice([2, 3, 4, 16]) if seed else 4, 2 - seed % 2, 24, requests=3)
    cuts = [sorted(rng.choices(range(length + 1), k=steps)) for _ in range(3)]
    assert_same_bits(stream.run([*zip(*cuts, strict=True), (length,) * 3]), stream.run([(length,) * 3]))


@on_builders("backend")
def test_a_worked_example_with_extreme_gates(backend):
    stream = Stream(backend.device, 4, 2, 2, 1, requests=1)
    stream.values[0, :, :, 0] = torch.tensor([[10, 1], [20, 2], [math.nan, 30], [math.nan, 40]])
    stream.gates[0, :, :, 0] = torch.tensor([[0, 1e30], [0, -1e30], [math.nan, 0], [math.nan, -math.inf]])
    stream.bias = torch.tensor([[1, 3], [4, 9]]).log()
    assert stream.run([(4,)]).flatten().tolist() == pytest.approx([1, (10 + 4 * 20 + 3 * 30) / 8])


@on_builders("backend")
def test_slots_are_those_of_the_drop_in(backend):
    stream = Stream(backend.device, 10, 2, 1, 4, requests=3)
    stream.entry_table = indices([[5, 9, -1], [2, 7, 3], [4, -1, -1]])
    arguments = stream.arguments([range(6, 7), range(7, 10), range(1, 3)]) | {"entry_page_size": 2}
    slots, batch = pf.compress(**arguments).slots, arguments["batch"]
    assert slots.tolist() == [-1, 15, 6, -1, 8, -1, -1]
    step = (indices([0] * 6, backend.device), batch.query_offsets, batch.seq_lens, arguments["entry_table"])
    assert deepseek_v4.get_compressed_slot_mapping(6, *step, 2, 2).tolist() == [-1, 15, -1, 6, 8, -1]


@on_builders("backend")
@pytest.mark.parametrize(("heads", "positions"), [(1, [8, 12, 16]), (2, [12, 16])])
def test_entries_that_need_a_token_below_first_key_are_left_out(backend, heads, positions):
    stream = Stream(backend.device, 20, 4, heads, 4, requests=1)
    new = pf.compress(**stream.arguments([range(2, 20)], first_key=indices([8], backend.device)))
    assert new.positions[new.slots >= 0].tolist() == positions


@on_builders("backend")
def test_padding_completes_nothing(backend):
    stream = Stream(backend.device, 8, 4, 2, 4, requests=1)
    arguments = stream.arguments([range(8)])
    batch, entry_table = arguments["batch"], arguments["entry_table"]
    new = pf.compress(**arguments | {"batch": replace(batch, seq_lens=batch.seq_lens * 0)})
    assert new.slots.tolist() == [-1] * 3 and not new.values.any()
    nobody = {
        "batch": pf.Batch(batch.query_offsets[:1], batch.seq_lens[:0], entry_table[:0]),
        "entry_table": entry_table[:0],
    }
    assert pf.compress(**arguments | nobody).slots.tolist() == [-1] * 2
    assert pf.compress(**arguments | nobody | {"tokens": 0}).values.shape == (0, 4)


def test_it_compiles_as_one_graph(device):
    arguments = Stream(device, 20, 4, 2, 8).arguments([range(3, 20), range(7, 8)])
    compiled = torch.compile(lambda: pf.compress(**arguments), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(), pf.compress(**arguments))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    arguments = Stream("cuda", 20, 4, 2, 24).arguments([range(20), range(20)])
    pf.compress(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        new = pf.compress(**arguments)
    arguments["batch"].query_offsets.copy_(torch.tensor([0, 1, 7]))
    graph.replay()
    assert new.positions[new.slots >= 0].tolist() == [16, 12, 16]
    assert_same_bits(new, pf.compress(**arguments))


@on_builders("unchecked")
def test_unchecked_values_stay_inside(unchecked):
    arguments, rng = Stream(unchecked.device, 8, 4, 2, 4).arguments([range(8), range(8)]), random.Random(0)
    memory = torch.full((2, 6, PAGE_SIZE, 2, 4), math.nan, device=unchecked.device)
    arguments["state"] = pf.Cache(*memory[:, 2:4].zero_())
    wild = [-(2**31), -1, 0, 1, 2, 8, 12, 1000, 2**30, 2**31 - 1]
    for _ in range(6 if unchecked.interpreted else 50):
        offsets, lengths, table = (indices(rng.choices(wild, k=count), unchecked.device) for count in (3, 2, 6))
        new = pf.compress(**arguments | {"batch": pf.Batch(offsets, lengths, table.view(2, 3))})
        assert pending_fault() or not new.values.isnan().any()
        assert not new.values.nan_to_num().any() and -1 <= new.slots.min() <= new.slots.max() < 2 * ENTRY_PAGE_SIZE


def test_bad_input():
    good = Stream("cpu", 8, 4, 2, 4, requests=1).arguments([range(8)])
    state, batch, bias = good["state"], good["batch"], good["bias"]
    fp8, three_heads = state.k.to(torch.float8_e4m3fn), torch.zeros(3, PAGE_SIZE, 3, 4)
    for change, message in [
        ({"state": pf.Cache(fp8, fp8)}, "state is Cache"),
        ({"state": pf.Cache(three_heads, three_heads)}, "state is Cache"),
        ({"state": pf.Cache(state.k, state.v[..., :2])}, "state is Cache"),
        ({"state": pf.Cache.latent(state.k[:, :, 0], 4)}, "state is Cache.latent"),
        ({"batch": replace(batch, tree=torch.ones(8, dtype=torch.int64))}, "batch has tree"),
        ({"entry_table": indices([[0], [1]])}, r"entry_table has shape \[2, 1\]"),
        ({"entry_page_size": 0}, "entry_page_size=0"),
        ({"ratio": 2}, r"bias has shape \[4, 8\]"),
        ({"bias": bias.clone().requires_grad_()}, "bias has requires_grad"),
        ({"tokens": 7}, "query_offsets holds 8 tokens"),
        ({"batch": replace(batch, page_table=indices([[0, 3]]))}, r"page_table\[0, 1\] is 3"),
        ({"batch": replace(batch, first_key=indices([-1]))}, r"first_key\[0\] is -1"),
        ({"entry_table": indices([[-1]])}, r"entry_table\[0, 0\] is -1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pf.compress(**good | change)
