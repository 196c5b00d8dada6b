"""A row of the index suite, and its peers. Plain torch gives the answer that all others must equal."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._tools.bench.contest import Contest
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.workload import Work

Builder = Callable[[], Sequence[Tensor]]

_REPEATS = 32  # in one turn, to outweigh a graph's launch. Index tensors are small, and stay in the cache


class Case(NamedTuple):
    ours: Builder
    plain: Builder
    upstream: Callable[[Any], Builder] | None = None  # given upstream's module


class Row(NamedTuple):
    name: str
    make: Callable[[torch.device], Case]
    modules: Mapping[str, str]  # upstream's, by the path of a peer

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        case = self.make(device)
        expected = case.plain()

        def error(answer: Sequence[Tensor]) -> float:
            return float(sum(not torch.equal(a, b) for a, b in zip(answer, expected, strict=True)))

        work = Work(sum(part.nbytes for part in expected), 0)
        return Contest(work, _call(case.ours), error, 0, (self, case), _REPEATS, times_host=True)


def _call(builder: Builder) -> Call:
    return Call(lambda _: builder())


def _plain(path: str, problem: tuple[Row, Case]) -> Call:
    return _call(problem[1].plain)


def _copy(path: str, problem: tuple[Row, Case]) -> Call:
    pairs = [(torch.empty_like(part), part.contiguous()) for part in problem[1].plain()]
    return _call(lambda: [out.copy_(part) for out, part in pairs])


def _upstream(path: str, problem: tuple[Row, Case]) -> Call:
    row, case = problem
    assert case.upstream is not None
    return _call(case.upstream(importlib.import_module(row.modules[path])))


def _lacks(path: str, row: Row, dtype: torch.dtype) -> str | None:
    return None if path in row.modules else "has no such kernel"


def _serves(path: str, row: Row, dtype: torch.dtype) -> None:
    return None


SGLANG = "sglang.kernels.ops.attention.kv_indices"
VLLM_WINDOW = "vllm.v1.attention.backends.mla.sparse_swa"

PEERS = [
    Peer("sglang", "cuda", None, SGLANG, ("sglang",), ("sglang",), _lacks, _upstream),
    Peer("vllm", "cuda", None, VLLM_WINDOW, ("vllm",), ("common", "v4", "v41"), _lacks, _upstream),
    *(Peer("torch", device, None, "torch", ("torch",), ("torch",), _serves, _plain) for device in ("cuda", "cpu")),
    Peer("copy", "cpu", None, "torch", ("torch",), ("copy",), _serves, _copy),
]


def integers(values: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(values).to(device, torch.int32)


def shuffled_table(requests: int, width: int, device: torch.device) -> Tensor:
    pages = torch.randperm(requests * width, generator=torch.Generator().manual_seed(0))
    return integers(pages, device).view(requests, width)


def slots_of(table: Tensor, page_size: int, requests: Tensor, keys: Tensor) -> Tensor:
    """Plain torch: a row of slots for each of `requests`, with -1 for a negative key."""
    inside = keys.clamp(min=0)
    return torch.where(keys < 0, -1, table[requests[:, None], inside // page_size] * page_size + inside % page_size)
