"""vLLM's Triton kernels. Codes with a scale for each token and head are copied to pages in its own layout.

auto   `unified_attention`, which splits the keys of small batches only, as vLLM's backend does
split  the same, splitting those of any batch of decodes or drafts
mla    `decode_attention_fwd`, for latent rows, with a row of the page table for each token
"""

from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import CacheFormat, Workload

_MODULE = "vllm.v1.attention.ops.triton_unified_attention"
_MODES: dict[CacheFormat | None, str] = {
    None: "NONE",
    torch.float8_e4m3fn: "FP8_PER_TENSOR",
    "int8_per_token": "INT8_PER_TOKEN_HEAD",
    "fp8_per_token": "FP8_PER_TOKEN_HEAD",
}
# vLLM's backend cuts keys into this many segments, if the launch would otherwise have at most that many programs.
_SEGMENTS, _FEW_PROGRAMS = 16, 128
_MOST_DRAFT_TOKENS = 8  # of a request whose keys the kernel splits
# vLLM's MLA backend makes a split for so many keys, and up to two for each processor.
_LATENT_SPLIT_KEYS, _MOST_LATENT_SPLITS = 512, 256


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if path == "mla":
        if not workload.latent or workload.max_query_len > _MOST_DRAFT_TOKENS:
            return "is for decodes and drafts of latent rows"
        plain = not (workload.window or workload.spans or workload.kv_dtype or workload.alibi)
        return None if plain else "is run with no window, image spans, FP8 or ALiBi"
    if workload.kv_dtype not in _MODES:
        return f"has no cache in {workload.kv_dtype}"
    if workload.latent or workload.page_size is None or workload.heads.key_dim != workload.heads.value_dim:
        return "needs pages, with keys and values of one width"
    if not workload.is_uniform and workload.why_not_vllms():
        return "needs a width that is a multiple of 4"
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


def _latent(problem: Problem) -> Call:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    workload, heads, out, device = problem.workload, problem.workload.heads, problem.new_out(), problem.device
    assert problem.batch.page_table is not None
    table = problem.batch.page_table.repeat_interleave(problem.indices(problem.query_lens), dim=0)
    lens = torch.cat([workload.bounds(group)[1].repeat(group.requests) for group in workload.groups]).to(table)
    splits = 1 << (max(1, workload.max_seq_len // _LATENT_SPLIT_KEYS) - 1).bit_length()
    splits = min(splits, _MOST_LATENT_SPLITS)
    lse, one = torch.empty(out.shape[:2], device=device), torch.ones((), device=device)
    partials = torch.empty((*lse.shape, splits, heads.value_dim + 1), device=device)
    step = out, lse, table, lens, partials, splits, heads.scale, workload.page_size
    inputs = [(q, cache.k, cache.v) for q, cache in problem.layers]
    return Call(
        lambda layer: decode_attention_fwd(*inputs[layer], *step, k_scale=one, v_scale=one, is_mla=True), lambda _: out
    )


def _inputs(problem: Problem) -> list[dict[str, Any]]:
    """Rounding q to FP8 is not timed, since vLLM's compiler fuses it into an earlier kernel."""
    workload, descales = problem.workload, ("q_descale", "k_descale", "v_descale")
    if not workload.is_uniform:
        return [
            {"q": q, "k": cache.k, "v": cache.v, "k_scale_cache": cache.k_scale, "v_scale_cache": cache.v_scale}
            | dict.fromkeys(descales)
            for q, cache in problem.once(Problem.vllm_layers)
        ]
    ones = torch.ones((len(problem.seq_lens), workload.heads.kv), device=problem.device) if workload.kv_dtype else None
    return [
        {"q": q.to(cache.k.dtype), "k": cache.k, "v": cache.v} | dict.fromkeys(descales, ones)
        for q, cache in problem.layers
    ]


def _prepare(path: str, problem: Problem) -> Call:
    if path == "mla":
        return _latent(problem)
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
        "kv_quant_mode": KVQuantMode[_MODES[workload.kv_dtype]],
        "alibi_slopes": problem.scoring.get("alibi_slopes"),
        **_segments(problem, workload.tokens if path == "split" else _FEW_PROGRAMS // workload.heads.kv),
    }
    if workload.spans:  # it takes each image's last position, and skips keys outside the window only if clamped
        images = [(start, end - 1) for start, end in workload.spans]
        options["mm_prefix_range"] = problem.indices([images] * len(problem.seq_lens))
        longest = max(end - start for start, end in workload.spans)
        options["mm_prefix_clamp_sliding_window"] = longest <= (workload.window or 0)
    inputs = problem.once(_inputs)
    return Call(lambda layer: unified_attention(**inputs[layer], **options), lambda _: out)


PEER = Peer("vllm-triton", "cuda", True, _MODULE, ("vllm",), ("auto", "split", "mla"), _declines, _prepare)
