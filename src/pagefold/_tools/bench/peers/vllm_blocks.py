"""The kernels that vLLM runs on Hopper for the models that choose blocks, each on a cache in its own layout."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._tools.bench import machine
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem

_GLM_BLOCK = 4


class Given(NamedTuple):
    problem: Problem  # of one group of requests
    ids: Tensor  # [tokens, 1 or kv_heads, k], all of them real


def _joined(problem: Problem) -> list[Tensor]:
    """Each layer's cache as `[pages, kv_heads, page_size, K and then V]`."""
    machine.require_memory(sum(cache.nbytes for _, cache in problem.layers), problem.device)
    return [
        torch.cat([cache.k.transpose(1, 2), cache.v.transpose(1, 2)], 3).contiguous() for _, cache in problem.layers
    ]


def _positions(problem: Problem) -> Tensor:
    requests, new, keys = problem.workload.groups[0]
    return torch.arange(keys - new, keys, device=problem.device).repeat(requests)


def _minimax_m3(problem: Problem, ids: Tensor) -> Call:
    from vllm.models.minimax_m3.common.ops import sparse_attn

    batch, heads, new = problem.batch, problem.workload.heads, problem.workload.max_query_len
    caches, out = _joined(problem), problem.new_out()
    options = {
        "topk_idx": ids.transpose(0, 1).contiguous(),
        "block_table": batch.page_table,
        "seq_lens": batch.seq_lens,
        "num_kv_heads": heads.kv,
        "sm_scale": heads.scale,
        "output": out,
    }
    if new == 1:
        attend, own = sparse_attn.minimax_m3_sparse_attn_decode, dict[str, Any](decode_query_len=1)
    else:
        attend = sparse_attn.minimax_m3_sparse_attn
        own = {"cu_seqlens_q": batch.query_offsets, "prefix_lens": batch.seq_lens - new, "max_query_len": new}
    return Call(lambda layer: attend(problem.layers[layer].q, caches[layer], **options, **own), lambda _: out)


def _qwen_flash(problem: Problem, ids: Tensor) -> Call:
    from vllm.models.qwen4_exp.nvidia.ops.qsa import qsa_sparse_paged_attention

    (requests, new, _), out = problem.workload.groups[0], problem.new_out()
    owners = problem.indices(range(requests)).repeat_interleave(new)
    step = ids[:, 0], problem.batch.page_table, owners, new > 1, out
    # It multiplies by the sigmoid of a gate, which here is 1.
    options = {"output_gate": torch.full_like(out, 30), "positions": _positions(problem), "compress_ratio": 4}
    inputs = [(q, cache.k, cache.v) for q, cache in problem.layers]
    return Call(lambda layer: qsa_sparse_paged_attention(*inputs[layer], *step, **options))


def _step5(problem: Problem, ids: Tensor) -> Call:
    from vllm.models.step5.common.ops.sparse_decode_attention import sparse_decode_attention, sparse_decode_splits

    heads, caches, out = problem.workload.heads, _joined(problem), problem.new_out()
    shape, positions = (-1, heads.query // heads.kv, heads.key_dim), _positions(problem).repeat_interleave(heads.kv)
    step = ids.flatten(0, 1), problem.batch.page_table, positions, torch.ones_like(positions), out.view(shape)
    options = {"scale": heads.scale, "splits": sparse_decode_splits(len(positions))}
    inputs = [(q.view(shape), cache) for (q, _), cache in zip(problem.layers, caches, strict=True)]
    return Call(lambda layer: sparse_decode_attention(*inputs[layer], *step, **options), lambda _: out)


def _glm_flash(problem: Problem, ids: Tensor) -> Call:
    """FlashMLA's sparse kernel. vLLM has turned the blocks and the tail into slots before, which is not timed."""
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

    workload, positions, table = problem.workload, _positions(problem)[:, None], problem.batch.page_table
    assert table is not None and workload.page_size
    blocks = torch.cat([ids[:, 0], (positions + 1) // _GLM_BLOCK], 1)
    keys = (blocks[:, :, None] * _GLM_BLOCK + problem.indices(range(_GLM_BLOCK))).flatten(1)
    pages = table.gather(1, keys.minimum(positions).view(len(table), -1) // workload.page_size).view_as(keys)
    slots = torch.where(keys <= positions, pages * workload.page_size + keys % workload.page_size, -1).int()
    lengths, rows = (slots >= 0).sum(1).int(), pad(slots, (0, -slots.shape[1] % 128), value=-1)[:, None]
    inputs = [(q, cache.k.flatten(0, 1), rows, workload.heads.scale) for q, cache in problem.layers]
    return Call(lambda layer: flash_mla_sparse_fwd(*inputs[layer], topk_length=lengths)[0])


def _flashinfer(path: str, given: Given) -> Call:
    from flashinfer.msa_ops import msa_sparse_attention, msa_sparse_decode_attention

    problem, ids = given.problem, given.ids.transpose(0, 1).contiguous()
    batch, heads, out = problem.batch, problem.workload.heads, problem.new_out()
    options = {"page_table": batch.page_table, "seqused_k": batch.seq_lens, "softmax_scale": heads.scale, "out": out}
    if problem.workload.max_query_len == 1:
        attend = functools.partial(msa_sparse_decode_attention, seqlen_q=1)
    else:
        attend = functools.partial(msa_sparse_attention, cu_seqlens_q=batch.query_offsets)
    sides = [cache.split(heads.key_dim, 3) for cache in _joined(problem)]
    return Call(lambda layer: attend(problem.layers[layer].q, *sides[layer], ids, causal=True, **options))


_KERNELS = {"minimax-m3": _minimax_m3, "qwen3.8-flash": _qwen_flash, "step5": _step5, "glm-5.3-flash": _glm_flash}


def _declines(path: str, row: Any, dtype: torch.dtype) -> str | None:
    if not getattr(row, "model", "").startswith(path):
        return f"is for the rows of {path}"
    return "is for decodes" if path == "step5" and row.workload.max_query_len > 1 else None


def _flashinfer_declines(path: str, row: Any, dtype: torch.dtype) -> str | None:
    return None if getattr(row, "model", "") == "minimax-m3-fp8" else "is only for MiniMax-M3 in FP8"


PEERS = [
    Peer(
        "vllm", "cuda", None, "vllm", ("vllm",), tuple(_KERNELS), _declines, lambda path, given: _KERNELS[path](*given)
    ),
    Peer(
        "flashinfer",
        "cuda",
        None,
        "flashinfer.msa_ops",
        ("flashinfer-python",),
        ("msa",),
        _flashinfer_declines,
        _flashinfer,
    ),
]
