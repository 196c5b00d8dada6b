"""vLLM's builds of FlashAttention 2, 3 and 4, called as its backends call them, on the cache that pagefold reads."""

import copy
import dataclasses
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.workload import Workload

# `num_splits`. vLLM passes 32 in a step that is a CUDA graph, and otherwise 0, which leaves it to the kernel.
_SPLITS = {"auto": 0, "split32": 32, "unsplit": 1}
_MOST_GRAPH_TOKENS = 1024  # the partial results of 32 splits take 64 times the memory of `out`
_FA4_FP8_WIDTHS = (64, 96, 128, 192, 256, 512)
_WIDE = 512  # the one width at which FA4 takes 16-bit queries beside an FP8 cache


def _declines(version: int, path: str, workload: Workload, dtype: torch.dtype) -> str | None:
    if dtype == torch.float32:
        return "takes no fp32"
    if workload.spans:
        return "is not run with image spans"
    if workload.kv_dtype and (workload.kv_dtype, dtype) != (torch.float8_e4m3fn, torch.bfloat16):
        return "is run on FP8 only with fp8_e4m3 and bf16"
    if reason := {2: _unfit_for_fa2, 3: _unfit_for_fa3, 4: _unfit_for_fa4}[version](workload):
        return reason
    if path == "split32" and workload.tokens > _MOST_GRAPH_TOKENS:
        return f"is for steps of up to {_MOST_GRAPH_TOKENS} tokens"
    return None


def _unfit_for_fa2(workload: Workload) -> str | None:
    key, value = workload.heads[2:]
    if workload.latent or workload.kv_dtype:
        return "has no latent or FP8 cache"
    if (workload.page_size or 16) % 16:
        return "needs pages of a multiple of 16"
    return None if value <= key <= 256 and (key == value or not workload.page_size) else "needs heads of up to 256"


def _unfit_for_fa3(workload: Workload) -> str | None:
    key, value = workload.heads[2:]
    if workload.latent:
        fits = (key, value) in ((576, 512), (320, 256)) and not workload.kv_dtype
        return None if fits else "needs 16-bit latents of 576/512 or 320/256"
    return None if key == value <= 256 or (key, value) == (192, 128) else "needs heads of up to 256, or of 192/128"


def _unfit_for_fa4(workload: Workload) -> str | None:
    key, value = workload.heads[2:]
    if workload.latent:
        return "has no latent cache on Hopper"
    if max(key, value) > 256 and not key == value == _WIDE:
        return "needs heads of up to 256, or of 512"
    if workload.kv_dtype and not (key == value and key in _FA4_FP8_WIDTHS) and (key, value) != (192, 128):
        return f"has no FP8 kernel for heads of {key}/{value}"
    if workload.kv_dtype and key == _WIDE and workload.page_size != 64:
        return "needs pages of 64 for FP8 heads of 512"
    return None


def _inputs(problem: Problem) -> list[dict[str, Tensor]]:
    """Each layer's operands. Rounding q to FP8 is not timed, since vLLM's compiler fuses it into an earlier kernel."""
    workload, value_dim = problem.workload, problem.workload.heads.value_dim
    if workload.latent:  # the rotary parts go as q and k, and `q_v` adds its product with the values to the scores
        return [
            {"q": q[..., value_dim:], "k": cache.k[..., value_dim:], "v": cache.v, "q_v": q[..., :value_dim]}
            for q, cache in problem.layers
        ]
    dtype = workload.codings(problem.dtype)[0].dtype if value_dim != _WIDE else problem.dtype
    return [{"q": q.to(dtype), "k": cache.k, "v": cache.v} for q, cache in problem.layers]


def _prepare(version: int, path: str, problem: Problem) -> Call:
    library = importlib.import_module("vllm.vllm_flash_attn")
    if version == 2 and problem.workload.heads.value_dim < problem.workload.heads.key_dim:
        return _on_padded_values(library, _SPLITS[path], problem)
    return on_cache(library, version, _SPLITS[path], problem, plans_ahead=True)


def _on_padded_values(library: Any, splits: int, problem: Problem) -> Call:
    """As vLLM runs MLA's prefill on FlashAttention 2, which has one width. The padding is not timed."""
    heads, padded = problem.workload.heads, copy.copy(problem)
    padded.workload = dataclasses.replace(problem.workload, heads=heads._replace(value_dim=heads.key_dim))
    more = (0, heads.key_dim - heads.value_dim)
    inputs = [each | {"v": torch.nn.functional.pad(each["v"], more)} for each in problem.once(_inputs)]
    call = on_cache(library, 2, splits, padded, plans_ahead=False, inputs=inputs)
    return Call(call.run, lambda out: out[..., : heads.value_dim])


def on_cache(
    library: Any, version: int, splits: int, problem: Problem, *, plans_ahead: bool, inputs: Sequence[Any] = ()
) -> Call:
    """By any `library` with the calls of vLLM's build."""
    workload, heads, batch = problem.workload, problem.workload.heads, problem.batch
    inputs, out, requests = inputs or problem.once(_inputs), problem.new_out(), len(problem.seq_lens)
    step: dict[str, Any] = {
        "cu_seqlens_q": batch.query_offsets,
        "max_seqlen_q": workload.max_query_len,
        "max_seqlen_k": workload.max_seq_len,
        "causal": True,
        "window_size": (workload.window - 1, 0) if workload.window else (-1, -1),
        "num_splits": splits,
    }
    options = step | {"softmax_scale": heads.scale, "fa_version": version, "out": out}
    if workload.alibi:
        options["alibi_slopes"] = problem.scoring["alibi_slopes"]
    if workload.page_size is None:
        options["cu_seqlens_k"] = problem.offsets(problem.seq_lens)
    else:
        options |= {"block_table": batch.page_table, "seqused_k": batch.seq_lens}
    if plans_ahead and version == 3 and workload.page_size:
        options["scheduler_metadata"] = library.get_scheduler_metadata(
            batch_size=requests,
            num_heads_q=heads.query,
            num_heads_kv=heads.kv,
            headdim=inputs[0]["k"].shape[-1],
            headdim_v=heads.value_dim,
            cache_seqlens=batch.seq_lens,
            qkv_dtype=inputs[0]["k"].dtype,
            page_size=workload.page_size,
            **step,
        )
    # vLLM gives FA4 no scales of 1, but its kernel for wide heads would then make them in every call.
    if workload.kv_dtype and (version == 3 or heads.value_dim == _WIDE):
        ones = torch.ones((), device=problem.device).expand(requests, heads.kv)
        options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones)
    return Call(lambda layer: library.flash_attn_varlen_func(**inputs[layer], **options))


def _peer(version: int, module: str) -> Peer:
    declines, prepare = functools.partial(_declines, version), functools.partial(_prepare, version)
    paths = ("auto", "unsplit") if version == 2 else tuple(_SPLITS)  # vLLM's wrapper refuses to split it further
    return Peer(f"vllm-fa{version}", "cuda", True, module, ("vllm",), paths, declines, prepare)


FA2_PEER = _peer(2, "vllm.vllm_flash_attn._vllm_fa2_C")
FA3_PEER = _peer(3, "vllm.vllm_flash_attn")
FA4_PEER = _peer(4, "vllm.vllm_flash_attn.cute.interface")
