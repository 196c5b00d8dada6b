"""FlashMLA's dense decode kernel for Hopper, from the `sgl-flash-mla` wheel, on the pages that pagefold reads."""

import torch
from torch import Tensor

from pagefold._bench.peers.interface import Call, Peer
from pagefold._bench.problem import Problem
from pagefold._bench.workload import Workload


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if reason := workload.unlike_deepseek_mla():
        return reason
    if dtype == torch.float32:
        return "takes no fp32"
    if workload.page_size != 64:
        return "needs pages of 64"
    if not workload.equal_query_lens:
        return "needs equal query lengths"
    return None


def _prepare(path: str, problem: Problem) -> Call:
    import flash_mla

    heads, batch = problem.workload.heads, problem.batch
    schedule, _ = flash_mla.get_mla_metadata()  # the first call fills it, and is not timed
    inputs = [(q.unflatten(0, (len(problem.seq_lens), -1)), cache.k) for q, cache in problem.layers]

    def run(layer: int) -> Tensor:
        out, _ = flash_mla.flash_mla_with_kvcache(
            *inputs[layer],
            batch.page_table,
            batch.seq_lens,
            heads.value_dim,
            schedule,
            softmax_scale=heads.scale,
            causal=True,
            use_legacy=True,
        )
        return out

    return Call(run, lambda out: out.flatten(0, 1))


PEER = Peer("flashmla", "cuda", True, "flash_mla", ("sgl-flash-mla",), ("dense",), _declines, _prepare)
