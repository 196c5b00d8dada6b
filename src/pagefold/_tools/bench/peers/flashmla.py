"""FlashMLA's kernels for Hopper, as the `sgl-flash-mla` wheel and vLLM build them, on the pages that pagefold reads."""

import dataclasses
import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.peers import gather
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.sparse import SparseProblem, SparseWorkload
from pagefold._tools.bench.workload import Workload

_SPARSE_HEADS = 64  # its sparse kernels take one or two times this. Fewer are padded beforehand, as vLLM pads them
_VLLM_PREFILL_HEADS = (8, 16, 32)  # which vLLM's sparse prefill takes as they are
_SGL, _VLLM = "flash_mla", "vllm.v1.attention.ops.flashmla"
_OPTIONS: dict[str, dict[str, Any]] = {_SGL: {"use_legacy": True}, _VLLM: {}}  # that wheel's name for Hopper's kernels


def _declines(path: str, workload: Workload | SparseWorkload, dtype: torch.dtype) -> str | None:
    if isinstance(workload, SparseWorkload):
        return _declines_sparse(workload, dtype) if path == "sparse" else "is for dense rows"
    if path == "sparse":
        return workload.unlike_deepseek_mla() or "is for sparse rows"
    if path == "fp8":
        if (workload.kv_dtype, dtype) != (torch.float8_e4m3fn, torch.bfloat16):
            return workload.unlike_deepseek_mla() or "is for fp8_e4m3 latents beside bf16 queries"
        workload = dataclasses.replace(workload, kv_dtype=None)
    if reason := workload.unlike_deepseek_mla():
        return reason
    if dtype == torch.float32:
        return "takes no fp32"
    if workload.page_size != 64:
        return "needs pages of 64"
    if not workload.equal_query_lens:
        return "needs equal query lengths"
    return None


def _declines_sparse(row: SparseWorkload, dtype: torch.dtype) -> str | None:
    if dtype != torch.bfloat16 or row.format not in (None, "fp8_656", "fp8_584"):
        return "needs bf16 queries, and a cache of bf16, fp8_656 or fp8_584"
    if row.heads.query > 2 * _SPARSE_HEADS or row.heads[2:] not in ((512, 512), (576, 512)):
        return "needs at most 128 heads of 512/512 or 576/512"
    widths = [row.window or 0, row.top_k]
    if any(width % 64 for width in widths) or (row.format is None and sum(widths) % 128):
        return "needs rows of whole blocks: 64 slots of each packed cache, or else 128 in all"
    return None


def _prepare_sparse(module: str, problem: SparseProblem) -> Call:
    """A packed cache is read in place. For the other kernel the caches are joined beforehand, which is not timed."""
    flash_mla, heads = importlib.import_module(module), problem.row.heads
    unpadded = module == _VLLM and problem.row.format is None and heads.query in _VLLM_PREFILL_HEADS
    padding = 0 if unpadded else -heads.query % _SPARSE_HEADS
    queries = [torch.nn.functional.pad(q, (0, 0, 0, padding)) for q, _ in problem.layers]
    if problem.row.format is None:
        pools, rows = gather.joined(problem)
        return Call(
            lambda layer: flash_mla.flash_mla_sparse_fwd(
                queries[layer], pools[layer][:, None], rows[:, None], heads.scale, **_OPTIONS[module]
            ),
            lambda results: results[0][:, : heads.query],
        )
    schedule, _ = flash_mla.get_mla_metadata()

    def run(layer: int) -> Tensor:
        first, *extra = problem.layers[layer].selections
        out, _ = flash_mla.flash_mla_with_kvcache(
            *(queries[layer][:, None], first.cache.k, None, None, heads.value_dim, schedule),
            softmax_scale=heads.scale,
            is_fp8_kvcache=True,
            indices=first.slots[:, None],
            extra_k_cache=extra[0].cache.k if extra else None,
            extra_indices_in_kvcache=extra[0].slots[:, None] if extra else None,
            **_OPTIONS[module],
        )
        return out

    return Call(run, lambda out: out[:, 0, : heads.query])


def _prepare(module: str, path: str, problem: Problem | SparseProblem) -> Call:
    if isinstance(problem, SparseProblem):
        return _prepare_sparse(module, problem)
    flash_mla, heads, batch = importlib.import_module(module), problem.workload.heads, problem.batch
    inputs = [(q.to(cache.k.dtype).unflatten(0, (len(problem.seq_lens), -1)), cache.k) for q, cache in problem.layers]
    if path == "fp8":
        schedule = flash_mla.get_mla_metadata_dense_fp8(batch.seq_lens, problem.workload.max_query_len * heads.query, 1)
        attend = flash_mla.flash_mla_with_kvcache_fp8
        options = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device=problem.device))
    else:
        schedule = flash_mla.get_mla_metadata()  # the first call fills it, and is not timed
        attend, options = flash_mla.flash_mla_with_kvcache, _OPTIONS[module]

    def run(layer: int) -> Tensor:
        out, _ = attend(
            *inputs[layer],
            batch.page_table,
            batch.seq_lens,
            heads.value_dim,
            *schedule,
            softmax_scale=heads.scale,
            causal=True,
            **options,
        )
        return out

    return Call(run, lambda out: out.flatten(0, 1))


def _peer(name: str, module: str, distribution: str, *paths: str) -> Peer:
    return Peer(name, "cuda", True, module, (distribution,), paths, _declines, functools.partial(_prepare, module))


PEER = _peer("flashmla", _SGL, "sgl-flash-mla", "dense", "sparse")
# The module that is called imports on any build of vLLM, so the extension shows whether the kernels are there.
VLLM_PEER = _peer("vllm-flashmla", _VLLM, "vllm", "dense", "fp8", "sparse")._replace(module="vllm._flashmla_C")
