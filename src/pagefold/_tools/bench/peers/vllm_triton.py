"""vLLM's Triton kernel, its only one for a scale for each token and head, on pages in its own layout.

auto   splits the keys of small batches only, as vLLM's backend does
split  splits those of any batch of decodes or drafts
"""

from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Workload

_MODULE = "vllm.v1.attention.ops.triton_unified_attention"
_MODES = {"int8_per_token": "INT8_PER_TOKEN_HEAD", "fp8_per_token": "FP8_PER_TOKEN_HEAD"}
# vLLM's backend cuts keys into this many segments, if the launch would otherwise have at most that many programs.
_SEGMENTS, _FEW_PROGRAMS = 16, 128
_MOST_DRAFT_TOKENS = 8  # of a request whose keys the kernel splits


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if workload.kv_dtype not in _MODES:
        return "is run only on int8_per_token and fp8_per_token"
    if workload.heads.key_dim != workload.heads.value_dim or workload.why_not_vllms():
        return "needs pages, with keys and values of one width that is a multiple of 4"
    if workload.spans:
        return "is not run with image spans"
    if path == "split" and workload.max_query_len > _MOST_DRAFT_TOKENS:
        return "is for decodes and drafts"
    return None


def _segments(problem: Problem, most_blocks: int) -> dict[str, Any]:
    """The arguments that let it split the keys of a step with up to that many blocks of queries."""
    workload, heads = problem.workload, problem.workload.heads
    shape = min(workload.tokens, most_blocks * _MOST_DRAFT_TOKENS), heads.query, _SEGMENTS

    def room(*inner: int) -> Tensor:
        return torch.empty((*shape, *inner), dtype=torch.float32, device=problem.device)

    return {
        "seq_threshold_3D": most_blocks,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": room(1 << (heads.key_dim - 1).bit_length()),
        "softmax_segm_max": room(),
        "softmax_segm_expsum": room(),
    }


def _prepare(path: str, problem: Problem) -> Call:
    from vllm.v1.attention.ops.triton_unified_attention import KVQuantMode, unified_attention

    workload, batch, out = problem.workload, problem.batch, problem.new_out()
    options = {
        "out": out,
        "cu_seqlens_q": batch.query_offsets,
        "max_seqlen_q": workload.max_query_len,
        "seqused_k": batch.seq_lens,
        "max_seqlen_k": workload.max_seq_len,
        "block_table": batch.page_table,
        "softmax_scale": workload.heads.scale,
        "causal": True,
        "window_size": (-1, -1) if workload.window is None else (workload.window - 1, 0),
        "softcap": 0,
        "kv_quant_mode": KVQuantMode[_MODES[str(workload.kv_dtype)]],
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        **_segments(problem, workload.tokens if path == "split" else _FEW_PROGRAMS // workload.heads.kv),
    }
    inputs = [
        {"q": q, "k": cache.k, "v": cache.v, "k_scale_cache": cache.k_scale, "v_scale_cache": cache.v_scale}
        for q, cache in problem.once(Problem.vllm_layers)
    ]
    return Call(lambda layer: unified_attention(**inputs[layer], **options), lambda _: out)


PEER = Peer("vllm-triton", "cuda", True, _MODULE, ("vllm",), ("auto", "split"), _declines, _prepare)
