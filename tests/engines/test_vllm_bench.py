"""The benchmark's calls of vLLM's CPU kernels."""

import pytest
import torch
from backends.test_cpu_resources import set_threads  # noqa: F401
from support.vllm_engine import needs_vllm

from pagefold._backends.cpu import supported_isas
from pagefold._tools.bench import check, memory
from pagefold._tools.bench.peers import vllm, vllm_mla
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Group, Heads, Workload

BF16, LATENT = torch.bfloat16, Heads(16, 1, 576, 512)
ROWS = [
    Workload("latent decode", LATENT, (Group(2, 1, 700), Group(1, 1, 33)), latent=True),
    Workload("latent prefill", LATENT, (Group(2, 5, 70), Group(1, 40, 40)), latent=True),
    Workload("ragged", Heads(2, 2, 192, 128), (Group(2, 70, 70), Group(1, 9, 9)), page_size=None),
]


@needs_vllm
@pytest.mark.parametrize(("peer", "path"), [(each, path) for each in (vllm.PEER, vllm_mla.PEER) for path in each.paths])
def test_a_path_gives_the_answer_of_the_rows_that_it_takes(peer, path, monkeypatch):
    if path.startswith("amx") and "avx512_bf16" not in supported_isas():
        pytest.skip("vLLM loads a library without these kernels")
    monkeypatch.setattr(vllm_mla, "supported_isas", lambda: ("amx",))  # they run without it too
    rows = [row for row in ROWS if not peer.declines(path, row, BF16)]
    assert rows
    for row in rows:
        problem = Problem(row, BF16, torch.device("cpu"))
        call = peer.prepare(path, problem)
        assert check.Expected(problem).error(call.answer(call.run(0))) < check.TOLERANCE[BF16], row.name


@needs_vllm
def test_its_memory_is_measured_on_as_many_threads_as_it_planned_for(set_threads):  # noqa: F811
    set_threads(torch.get_num_threads() + 1)
    problem = Problem(ROWS[-1], BF16, torch.device("cpu"))
    call = vllm.PEER.prepare("page32", problem)
    call.run(0)
    assert (memory.extra_bytes(lambda: call.run(0), problem.device) or 0) < 2**26
