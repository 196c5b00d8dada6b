"""cuDNN's paged attention, on the very cache that pagefold reads. Its frontend chooses between the library's kernels
and its own, which it compiles at first use.

padded  queries as `[requests, heads, tokens, dim]`, in one call for each run of requests with equally many
packed  ragged queries in one call, which includes a small kernel that converts their offsets
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Placed, Problem
from pagefold._tools.bench.workload import Workload

_MOST_LATENT_TOKENS = 8  # of a request


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if dtype == torch.float32 or workload.kv_dtype:
        return "is run only on 16-bit caches"
    if workload.page_size is None:
        return "is for paged rows"
    if workload.spans:
        return "has no image spans"
    if workload.heads.key_dim > 512:
        if path == "packed" or workload.max_query_len > _MOST_LATENT_TOKENS:
            return f"takes heads past 512 only with padded queries of up to {_MOST_LATENT_TOKENS} tokens"
        return workload.unlike_deepseek_mla()
    return None


def _options(problem: Problem, requests: slice) -> dict[str, Any]:
    workload, table = problem.workload, problem.batch.page_table
    assert table is not None
    masked = bool(workload.window) or max(problem.query_lens[requests]) > 1  # a plain decode sees every key
    return {
        "scale": workload.heads.scale,
        "is_causal": masked,
        "causal_bottom_right": masked,
        "window_left": workload.window or -1,  # counts the token's own key
        "seq_len_kv": problem.indices(problem.seq_lens[requests]),
        "block_table": table[requests].clone(),  # a slice could be misaligned
    }


def _padded(sdpa: Callable[..., Tensor], problem: Problem, groups: list[Placed]) -> Callable[[int], Tensor]:
    requests = slice(groups[0].requests.start, groups[-1].requests.stop)
    tokens = slice(groups[0].tokens.start, groups[-1].tokens.stop)
    options = _options(problem, requests) | {"seq_len_q": problem.indices(problem.query_lens[requests])}
    inputs = [
        (q[tokens].unflatten(0, (-1, groups[0].group.query_len)).transpose(1, 2), cache.k, cache.v)
        for q, cache in problem.layers
    ]
    return lambda layer: sdpa(*inputs[layer], **options)


def _prepare(path: str, problem: Problem) -> Call:
    from cudnn import sdpa_torch

    if path == "packed":
        options = _options(problem, slice(None))
        options |= {"cu_seqlens_q": problem.batch.query_offsets, "max_seqlen_q": problem.workload.max_query_len}
        inputs = [(q, cache.k, cache.v) for q, cache in problem.layers]
        return Call(lambda layer: sdpa_torch(*inputs[layer], **options))
    runs = itertools.groupby(problem.placed_groups(), lambda placed: placed.group.query_len)
    calls = [_padded(sdpa_torch, problem, list(groups)) for _, groups in runs]
    return Call(
        lambda layer: [call(layer) for call in calls],
        lambda outs: torch.cat([out.transpose(1, 2).flatten(0, 1) for out in outs]),
    )


PEER = Peer(
    "cudnn",
    "cuda",
    True,
    "cudnn.sdpa.fwd.torch_op",
    ("nvidia-cudnn-frontend",),
    ("padded", "packed"),
    _declines,
    _prepare,
)
