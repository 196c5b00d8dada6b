"""FlashInfer, on the cache and pages that pagefold reads. nvcc compiles each path and geometry on first use.

xqa      its decode kernel, which also takes draft tokens
fa2      its prefill wrapper, whose FlashAttention 2 kernel is also its tensor-core decode
fa3      that wrapper's Hopper kernel; decodes in the batch go to fa2 in a call of their own, as engines send them
fp8      that wrapper's choice among its FP8 kernels, with q rounded to FP8 beforehand
nvfp4    fa2 on NVFP4 in vLLM's pages, as vLLM calls it on Hopper: decodes go through the decode wrapper
batch    `BatchAttention`, one persistent kernel for any mix
cascade  `MultiLevelCascadeAttentionWrapper`: a shared prefix and the suffixes as two levels
levels   the same two levels on fa2, which splits long keys. The wrapper takes fa3 for more than 64 queries
mla-fa2  `BatchMLAPagedAttentionWrapper`, for latent rows
mla-fa3  the same with its Hopper kernel
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Placed, Problem
from pagefold._tools.bench.workload import Workload

_WORKSPACE_BYTES = 2**29
_MOST_DRAFT_TOKENS = 16  # for xqa, whose mask is made here as one word for each token
_XQA_PAGE_SIZES = (16, 32, 64, 128)
_FA3_WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256))
_BATCH_WIDEST = 256
_NVFP4_WIDTHS = (128, 256, 512)  # those that vLLM gives it


def _declines(path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    heads, decodes_only = workload.heads, workload.max_query_len == 1
    if dtype == torch.float32:
        return "takes no fp32"
    e4m3 = (workload.kv_dtype, dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    if path.startswith("mla"):
        return (dataclasses.replace(workload, kv_dtype=None) if e4m3 else workload).unlike_deepseek_mla()
    if workload.latent:
        return "has no latent cache"
    if workload.spans and path != "fa2":
        return "takes no mask for image spans"
    if path not in ("fa2", "fa3") and (workload.page_size is None or heads.key_dim != heads.value_dim):
        return "needs pages, with keys and values of one width"
    if path == "nvfp4":
        served = workload.kv_dtype == "nvfp4" and heads.key_dim in _NVFP4_WIDTHS
        return None if served else "is for an nvfp4 cache with heads of 128, 256 or 512"
    if workload.kv_dtype and path not in ("xqa", "fa2", "fp8"):
        return "is not its path for an FP8 cache"
    if path == "fp8" and not e4m3:
        return "is for an fp8_e4m3 cache beside bf16 queries"
    whole_tiles = path == "xqa" or heads.key_dim % 64 == heads.value_dim % 64 == 0
    too_wide = path == "batch" and heads.key_dim > _BATCH_WIDEST
    if too_wide or not whole_tiles or (path in ("fa3", "fp8") and heads[2:] not in _FA3_WIDTHS):
        return f"has no kernel for heads of {heads.key_dim}/{heads.value_dim}"
    if workload.alibi and heads.query.bit_count() > 1:
        return "has other ALiBi slopes unless the number of heads is a power of two"
    if path == "xqa" and workload.page_size not in _XQA_PAGE_SIZES:
        return "needs pages of 16, 32, 64 or 128"
    if workload.window and path in ("batch", "cascade", "levels"):
        return "has no window"
    if path == "xqa" and (workload.max_query_len > _MOST_DRAFT_TOKENS or not workload.equal_query_lens):
        return "is for decodes, or equal numbers of draft tokens"
    if path == "fa3" and decodes_only:
        return "is for prefills"
    if path in ("cascade", "levels") and not workload.shared_prefix:
        return "is for shared prefixes"
    return None


def _workspace(problem: Problem) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=problem.device)


def _layout(problem: Problem) -> str:
    return "HND" if problem.workload.head_major else "NHD"


def _ordered(problem: Problem, *sides: Any) -> tuple[Tensor, ...]:
    """With their axes in the order of memory."""
    return tuple(side.transpose(1, 2) if problem.workload.head_major else side for side in sides)


def _inputs(problem: Problem) -> list[tuple[Tensor, tuple[Tensor, ...]]]:
    """Each layer's q, and its pages of K and V."""
    return [(q, _ordered(problem, cache.k, cache.v)) for q, cache in problem.layers]


def _window_left(workload: Workload) -> int:
    return -1 if workload.window is None else workload.window - 1


def _page_list(problem: Problem, requests: slice, seq_lens: list[int], skipped: int = 0) -> tuple[Tensor, ...]:
    """`(indptr, indices, last_page_len)` of the keys from `skipped` to `seq_lens`."""
    table, size = problem.batch.page_table, problem.workload.page_size
    assert table is not None and size is not None
    pages = [row[skipped // size : -(-seq_len // size)] for row, seq_len in zip(table[requests], seq_lens, strict=True)]
    last_page_lens = [(seq_len - 1) % size + 1 for seq_len in seq_lens]
    return problem.offsets([len(own) for own in pages]), torch.cat(pages), problem.indices(last_page_lens)


def _dense_mask(problem: Problem, placed: Placed) -> Tensor:
    lo, hi = (bound.to(problem.device)[:, None] for bound in problem.workload.bounds(placed.group))
    key = torch.arange(placed.group.seq_len, device=problem.device)
    return ((lo <= key) & (key < hi)).flatten().repeat(placed.group.requests)


def _xqa(problem: Problem) -> Call:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    workload, batch, workspace, out = problem.workload, problem.batch, _workspace(problem), problem.new_out()
    inputs, drafts = _inputs(problem), workload.max_query_len
    seen = problem.indices([[(2 << token) - 1] for token in range(drafts)] * len(problem.seq_lens))
    mask = seen.view(torch.uint16).unflatten(0, (-1, drafts)) if drafts > 1 else None

    def run(layer: int) -> Tensor:
        return xqa_batch_decode_with_kv_cache(
            *inputs[layer],
            workspace,
            batch.page_table,
            batch.seq_lens,
            workload.max_seq_len,
            bmm1_scale=workload.heads.scale,
            window_left=_window_left(workload),
            out=out,
            kv_layout=_layout(problem),
            q_len_per_req=drafts,
            mask=mask,
        )

    return Call(run)


def _prefill_wrapper(problem: Problem, backend: str, groups: list[Placed], out: Tensor) -> Callable[[int], Any]:
    """Plans consecutive `groups`, and returns what runs them into their rows of `out`."""
    import flashinfer

    workload, heads = problem.workload, problem.workload.heads
    requests = slice(groups[0].requests.start, groups[-1].requests.stop)
    tokens = slice(groups[0].tokens.start, groups[-1].tokens.stop)
    query_offsets, seq_lens = problem.offsets(problem.query_lens[requests]), problem.seq_lens[requests]
    q_dtype = torch.float8_e4m3fn if backend == "auto" else problem.dtype
    options: dict[str, Any] = {
        "num_qo_heads": heads.query,
        "num_kv_heads": heads.kv,
        "head_dim_qk": heads.key_dim,
        "head_dim_vo": heads.value_dim,
        "q_data_type": q_dtype,
        "kv_data_type": workload.kv_dtype or problem.dtype,
        "o_data_type": problem.dtype,
        "pos_encoding_mode": "ALIBI" if workload.alibi else "NONE",
    }
    if workload.spans:
        options["custom_mask"] = torch.cat([_dense_mask(problem, placed) for placed in groups])
    else:
        options |= {"causal": True, "window_left": _window_left(workload)}

    workspace = _workspace(problem)
    if workload.page_size is None:
        first = sum(problem.seq_lens[: requests.start])
        keys = slice(first, first + sum(seq_lens))
        # Strides give the layout: with "HND", fa3 takes the keys for heads and divides by zero.
        ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend=backend)
        ragged.plan(query_offsets, problem.offsets(seq_lens), **options)
        inputs = [(q[tokens], cache.k[keys], cache.v[keys]) for q, cache in problem.layers]
        return lambda layer: ragged.run(*inputs[layer], out=out[tokens])
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, _layout(problem), backend=backend)
    paged.plan(query_offsets, *_page_list(problem, requests, seq_lens), page_size=workload.page_size, **options)
    pairs = [(q[tokens].to(q_dtype), sides) for q, sides in _inputs(problem)]
    return lambda layer: paged.run(*pairs[layer], out=out[tokens])


def _prefill(problem: Problem, prefill_backend: str) -> Call:
    def backend_of(placed: Placed) -> str:
        return "fa2" if placed.group.query_len == 1 and prefill_backend == "fa3" else prefill_backend

    out = problem.new_out()
    calls = [
        _prefill_wrapper(problem, backend, list(groups), out)
        for backend, groups in itertools.groupby(problem.placed_groups(), backend_of)
    ]
    return Call(lambda layer: [call(layer) for call in calls], lambda _: out)


def _nvfp4(problem: Problem) -> Call:
    import flashinfer

    workload, heads, out = problem.workload, problem.workload.heads, problem.new_out()
    shared = *_page_list(problem, slice(None), problem.seq_lens), heads.query, heads.kv, heads.key_dim
    options: dict[str, Any] = {"q_data_type": problem.dtype, "kv_data_type": torch.uint8, "o_data_type": problem.dtype}
    options |= {"page_size": workload.page_size, "window_left": _window_left(workload), "sm_scale": heads.scale}
    workspace, layout = _workspace(problem), _layout(problem)
    if workload.max_query_len == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, layout, use_tensor_cores=True, backend="fa2")
        wrapper.plan(*shared, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, layout, backend="fa2")
        wrapper.plan(problem.batch.query_offsets, *shared, causal=True, **options)
    layers = problem.once(Problem.vllm_layers)
    inputs = [(q, _ordered(problem, cache.k, cache.v)) for q, cache in layers]
    scales = [_ordered(problem, cache.k_block_scales, cache.v_block_scales) for _, cache in layers]
    return Call(lambda layer: wrapper.run(*inputs[layer], kv_cache_sf=scales[layer], out=out), lambda _: out)


def _whole_batch(problem: Problem) -> tuple[Tensor, ...]:
    indptr, indices, _ = _page_list(problem, slice(None), problem.seq_lens)
    return problem.batch.query_offsets, indptr, indices, problem.batch.seq_lens


def _batch(problem: Problem) -> Call:
    import flashinfer

    wrapper, out = flashinfer.BatchAttention(_layout(problem), str(problem.device)), problem.new_out()
    sizes, dtype = (*problem.workload.heads, problem.workload.page_size), problem.dtype
    wrapper.plan(*_whole_batch(problem), *sizes, causal=True, q_data_type=dtype, kv_data_type=dtype)
    inputs = _inputs(problem)
    return Call(lambda layer: wrapper.run(*inputs[layer], out=out), lambda _: out)


def _two_levels(problem: Problem) -> list[tuple[Tensor, ...]]:
    """The query offsets and the page list of the shared prefix, as one request, and those of the suffixes."""
    workload = problem.workload
    return [
        (problem.offsets([workload.tokens]), *_page_list(problem, slice(1), [workload.shared_prefix])),
        (problem.batch.query_offsets, *_page_list(problem, slice(None), problem.seq_lens, workload.shared_prefix)),
    ]


def _plan_levels(problem: Problem, wrapper: Any, lists: Iterable[Any], causal: bool) -> None:
    heads, dtype = problem.workload.heads, problem.dtype
    sizes = (heads.query, heads.kv, heads.key_dim, problem.workload.page_size)
    wrapper.plan(*lists, *sizes, causal=causal, q_data_type=dtype, kv_data_type=dtype)


def _cascade(problem: Problem) -> Call:
    import flashinfer

    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace(problem), _layout(problem))
    _plan_levels(problem, wrapper, map(list, zip(*_two_levels(problem), strict=True)), causal=True)
    inputs = _inputs(problem)
    return Call(lambda layer: wrapper.run(*inputs[layer]))


def _levels(problem: Problem) -> Call:
    import flashinfer

    workspace, layout, inputs = _workspace(problem), _layout(problem), _inputs(problem)
    prefix, suffixes = (
        flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, layout, backend="fa2") for _ in range(2)
    )
    for wrapper, lists in zip((prefix, suffixes), _two_levels(problem), strict=True):
        _plan_levels(problem, wrapper, lists, causal=wrapper is suffixes)

    def run(layer: int) -> Tensor:
        out, lse = suffixes.run(*inputs[layer], return_lse=True)
        flashinfer.merge_state_in_place(out, lse, *prefix.run(*inputs[layer], return_lse=True))
        return out

    return Call(run)


def _mla(problem: Problem, backend: str) -> Call:
    import flashinfer

    workload, heads, out = problem.workload, problem.workload.heads, problem.new_out()
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(problem), backend=backend)
    wrapper.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(*_whole_batch(problem)),
        num_heads=heads.query,
        head_dim_ckv=heads.value_dim,
        head_dim_kpe=heads.key_dim - heads.value_dim,
        page_size=workload.page_size,
        causal=True,
        sm_scale=heads.scale,
        q_data_type=problem.dtype,
        kv_data_type=workload.kv_dtype or problem.dtype,
        scale_mode="kv-per-tensor" if workload.kv_dtype else "default",
    )
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if workload.kv_dtype else {}
    inputs = [{"query": q, "kv_cache": cache.k.squeeze(-2)} for q, cache in problem.layers]
    return Call(lambda layer: wrapper.run(**inputs[layer], **scales, out=out))


_PATHS: dict[str, Callable[[Problem], Call]] = {
    "xqa": _xqa,
    "fa2": lambda problem: _prefill(problem, "fa2"),
    "fa3": lambda problem: _prefill(problem, "fa3"),
    "fp8": lambda problem: _prefill(problem, "auto"),
    "nvfp4": _nvfp4,
    "batch": _batch,
    "cascade": _cascade,
    "levels": _levels,
    "mla-fa2": lambda problem: _mla(problem, "fa2"),
    "mla-fa3": lambda problem: _mla(problem, "fa3"),
}


def _prepare(path: str, problem: Problem) -> Call:
    return _PATHS[path](problem)


PEER = Peer("flashinfer", "cuda", True, "flashinfer", ("flashinfer-python",), tuple(_PATHS), _declines, _prepare)
