"""Attention that chooses or weighs its keys, and `key_mass`. Choosing the blocks is timed by the indexer's suite."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench import check
from pagefold._tools.bench.contest import Contest, Suite
from pagefold._tools.bench.peers import vllm_blocks
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Group, Heads, Work, Workload

# The chance that a token swaps one of its predecessor's blocks. So 8 neighbours have 1.84 times the blocks of one, as
# benchmarks/block_overlap.py finds in SmolLM2.
_SWAP_CHANCE = 0.12
_BIAS_REACH = 1024  # Inkling's


class Chosen(NamedTuple):
    """One group of requests, whose tokens list `k` blocks. Without `tail`, the last is the token's own."""

    workload: Workload
    model: str
    size: int
    k: int
    each_head: bool
    tail: bool
    swap_chance: float

    @property
    def name(self) -> str:
        return self.workload.name

    def ids(self, device: torch.device) -> Tensor:
        """The blocks before the new tokens are cut into a range for each column, so that none is listed twice."""
        (requests, new, keys), drawn = self.workload.groups[0], self.k - (not self.tail)
        shape, choices = (
            (requests, new, self.workload.heads.kv if self.each_head else 1, drawn),
            (keys - new) // self.size,
        )
        options: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
        token = torch.arange(new, device=device)[:, None, None]
        last_swap = (token * (torch.rand(shape, **options) < self.swap_chance)).cummax(1).values
        ids = torch.randint(choices // drawn, shape, **options).gather(1, last_swap)
        ids += torch.arange(drawn, device=device) * (choices // drawn)
        own = ((keys - new + token) // self.size).expand(*shape[:3], self.k - drawn)
        return torch.cat([ids, own], 3).flatten(0, 1).int()

    def work(self, ids: Tensor, dtype: torch.dtype) -> Work:
        """A block that several tokens list is read once. An unfinished one counts as whole, and a tail not at all."""
        workload, heads = self.workload, self.workload.heads
        by_request = ids.unflatten(0, (workload.groups[0].requests, -1)).transpose(1, 2).flatten(2).sort().values
        keys = int((by_request.diff().ne(0).sum(2) + 1).sum()) * self.size // ids.shape[1]
        return Work(
            keys * workload.bytes_per_key(dtype) + workload.query_and_out_bytes(dtype),
            2 * workload.tokens * self.k * self.size * heads.query * (heads.key_dim + heads.value_dim),
        )

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        problem, ids = Problem(self.workload, dtype, device), self.ids(device)
        blocks = pf.Blocks(ids, self.size, tail=self.tail)
        expected = check.Expected(problem, options_of=lambda tokens: {"blocks": replace(blocks, ids=ids[tokens])})
        ours, given = Call(problem.attend(problem.plan(), blocks=blocks)), vllm_blocks.Given(problem, ids)
        contest = Contest(
            self.work(ids, dtype), ours, expected.error, check.TOLERANCE[dtype], given, len(problem.layers)
        )
        return contest._replace(rounds_to_fp8=bool(self.workload.kv_dtype))


class Biased(NamedTuple):
    """By distance, with values for each token and head. Like the next, it gives its error as its answer."""

    workload: Workload

    @property
    def name(self) -> str:
        return self.workload.name

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        problem, generator = Problem(self.workload, dtype, device), torch.Generator(device).manual_seed(1)
        shape = len(problem.layers), self.workload.tokens, self.workload.heads.query, _BIAS_REACH
        values, plan = torch.randn(shape, generator=generator, dtype=dtype, device=device), problem.plan()
        expected = check.Expected(problem, options_of=lambda tokens: {"bias": pf.Bias(values[0, tokens], "distance")})
        calls = [problem.attend(plan, bias=pf.Bias(each, "distance")) for each in values]
        work = problem.work._replace(bytes=problem.work.bytes + values[0].nbytes)
        ours = Call(lambda layer: calls[layer](layer), expected.error)
        return Contest(work, ours, float, check.TOLERANCE[dtype], problem, len(values))


class Mass(NamedTuple):
    workload: Workload

    @property
    def name(self) -> str:
        return self.workload.name

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        problem, width = Problem(self.workload, dtype, device), self.workload.max_seq_len
        plan, layers, (_, new, _) = problem.plan(), problem.layers, self.workload.groups[0]
        lses = [pf.attention(*layer, plan, return_lse=True)[1] for layer in layers]
        batch, (q, cache) = problem.batch, layers[0]
        first = pf.Batch(batch.query_offsets[:2], batch.seq_lens[:1], batch.page_table[:1])  # type: ignore[index]
        exact = pf.reference.key_mass(q[:new], cache, first, width=width)

        def error(mass: Tensor) -> float:
            """Of the first request's keys, and of every request's sum, which is its number of rows."""
            sums = mass.sum((1, 2)) / problem.indices(problem.query_lens) / q.shape[1]
            return float(torch.cat([(mass[:1] / exact).flatten(), sums]).sub(1).abs().nan_to_num(math.inf).max())

        ours = Call(lambda layer: pf.key_mass(*layers[layer], plan, lses[layer], width=width), error)
        return Contest(
            Work(problem.work.bytes // 2, problem.work.flops // 2),
            ours,
            float,
            check.TOLERANCE[dtype],
            problem,
            len(layers),
        )


def _rows(device: torch.device) -> list[Chosen | Biased | Mass]:
    """No step ends on a block's last key, which would leave no tail."""
    on_gpu = device.type == "cuda"
    steps = {
        "decode": Group(64, 1, 2**16 - 2) if on_gpu else Group(4, 1, 2**14 - 2),
        "prefill": Group(1, 4096, 2**17 - 2) if on_gpu else Group(1, 64, 2**14 - 2),
    }
    minimax, fp8 = Workload("", Heads(64, 4, 128, 128), (), 128), torch.float8_e4m3fn
    models = {
        "minimax-m3": (minimax, 128, 16, True, False),
        "minimax-m3-fp8": (replace(minimax, kv_dtype=fp8), 128, 16, True, False),
        "qwen3.8-flash": (Workload("", Heads(24, 2, 256, 256), (), 64), 4, 512, False, True),
        "step5": (Workload("", Heads(64, 4, 192, 192), (), 64), 8, 513, True, False),
        "glm-5.3-flash": (Workload("", Heads(64, 1, 512, 512), (), 64, latent=True), 4, 512, False, True),
    }
    kinds = [("decode", "", 0.0), ("prefill", "", _SWAP_CHANCE), ("prefill", "-random", 1.0)]
    rows: list[Chosen | Biased | Mass] = [
        Chosen(
            replace(workload, name=f"{model}-{step}{suffix}", groups=(steps[step],)),
            model,
            size,
            k,
            each_head,
            tail,
            chance,
        )
        for model, (workload, size, k, each_head, tail) in models.items()
        for step, suffix, chance in kinds
    ]
    for step, group in steps.items():
        dense = Workload("", Heads(32, 8, 128, 128), (group._replace(requests=min(group.requests, 32)),))
        rows += [
            Biased(replace(dense, name=f"bias-{step}")),
            Biased(replace(dense, name=f"bias-window-{step}", groups=(group._replace(seq_len=8192),), window=512)),
            Biased(replace(dense, name=f"bias-8k-{step}", groups=(group._replace(seq_len=8192),))),
            Mass(replace(dense, name=f"mass-{step}", groups=(group._replace(seq_len=group.seq_len // 4),))),
        ]
    return rows


def _declines_plain(path: str, row: Chosen | Biased | Mass, dtype: torch.dtype) -> str | None:
    return "is for rows of a bias or of key_mass" if isinstance(row, Chosen) else None


def _plain(path: str, problem: Problem) -> Call:
    return Call(problem.attend(problem.plan()), check.Expected(problem).error)


SUITE = Suite(
    _rows,
    [
        *(
            Peer("plain", kind, None, "pagefold", ("pagefold",), ("plain",), _declines_plain, _plain)
            for kind in ("cpu", "cuda")
        ),
        *vllm_blocks.PEERS,
    ],
    [torch.bfloat16],
)
