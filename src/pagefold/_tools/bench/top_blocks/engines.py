"""The kernels that choose each model's blocks in vLLM 0.36 on Hopper. What vLLM makes once for a step is not timed."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.top_blocks.row import Problem, Row

_STEP_HEADS = 8  # of a group, to which Step5's decode pads them
_GLM_LOGITS = 2**27  # at once, by vLLM's default


def _minimax(problem: Problem) -> Call:
    from vllm.models.minimax_m3.common.ops import index_topk as ops

    (_, model, _, new, length), q, _, cache, batch, table, _ = problem
    keys, offsets, lengths = cache.k[:, :, 0], batch.query_offsets, batch.seq_lens
    cached, choice = lengths - new, (model.k, 0, model.last_blocks)

    def run(_: int) -> Tensor:
        if new == 1:
            return ops.minimax_m3_index_decode(q, keys, table, lengths, length, *choice, model.groups, 1, 1)
        scores = ops.minimax_m3_index_score(q, keys, table, offsets, lengths, cached, new, length, model.groups)
        return ops.minimax_m3_index_topk(scores, offsets, cached, new, *choice)

    return Call(run, lambda ids: ids.transpose(0, 1))


def _qwen(problem: Problem) -> Call:
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer as ops

    (_, model, _, new, length), q, _, cache, batch, table, positions = problem
    out, size = table.new_empty(len(q), model.k), model.block_size
    choice = (positions + 1) // size, model.k * size, size, new, out

    def run(_: int) -> None:
        if new == 1:
            ops.qsa_select_paged_decode(q, cache.k, table, *choice)
        else:
            ops.qsa_select_paged_prefill(q, cache.k, table, batch.query_offsets, *choice, length)

    return Call(run, lambda _: out[:, None])


def _step(problem: Problem) -> Call:
    from vllm.models.step5.common.ops.prefill_indexer_metadata import prefill_indexer_chunk_size
    from vllm.models.step5.common.ops.sparse_indexer import pack_summary_pages, select_regions
    from vllm.models.step5.common.ops.sparse_indexer_scores import decode_summary_scores, paged_mqa_logits_sm90

    (_, model, _, new, length), q, weights, cache, batch, table, positions = problem
    assert weights is not None
    keys, blocks, free = cache.k[:, :, 0].view(torch.uint8), length // model.block_size, model.k - 1
    q, weights = q.unflatten(1, (model.groups, -1)), weights.unflatten(1, (model.groups, -1))
    if new == 1:
        spare = _STEP_HEADS - weights.shape[2]
        q, weights = pad(q.view(torch.uint8), (0, 0, 0, spare)).view(q.dtype), pad(weights, (0, spare))
        processors = torch.cuda.get_device_properties(q.device).multi_processor_count
        step = q, weights, keys, table, positions, batch.seq_lens, blocks  # a slot only marks its token as real

        def decode(_: int) -> Tensor:
            scores, facts = decode_summary_scores(*step, num_sms=processors, row_groups=model.groups)
            return select_regions(scores, facts.current, free, topk_lengths=facts.topk_lengths, sort=False)

        return Call(decode, lambda ids: ids.unflatten(0, (-1, model.groups)))

    # A row is a group of a token. Rows are scored in pairs, over a packed copy of the keys.
    q, weights = q.flatten(0, 1).unflatten(0, (-1, 2)), weights.flatten(0, 1)
    own = (positions // model.block_size).repeat_interleave(model.groups)
    lengths, rows = own[1::2] + 1, prefill_indexer_chunk_size(blocks)
    pages = pack_summary_pages(keys, table, blocks)[1]
    owners = torch.arange(len(q), device=q.device) * len(table) // len(q)
    tables = (owners[:, None] * pages + torch.arange(pages, device=q.device)).int()

    def prefill(_: int) -> list[Tensor]:
        packed, ids = pack_summary_pages(keys, table, blocks)[0], []
        for first in range(0, len(own), rows):
            part, pairs = slice(first, first + rows), slice(first // 2, (first + rows) // 2)
            scores = paged_mqa_logits_sm90(q[pairs], packed, weights[part], tables[pairs], lengths[pairs], blocks)
            ids.append(select_regions(scores, own[part], free, topk_lengths=own[part], sort=False))
        return ids

    return Call(prefill, lambda ids: torch.cat(ids).unflatten(0, (-1, model.groups)))


def _glm(problem: Problem) -> Call:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk
    from vllm.utils import deep_gemm
    from vllm.v1.worker import workspace

    (_, model, requests, new, length), q, weights, cache, batch, table, positions = problem
    assert weights is not None
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(q.device)
    blocks, seen = length // model.block_size, (positions + 1) // model.block_size
    top_k, out = get_indexer_topk("auto"), table.new_empty(len(q), model.k)
    if new == 1:
        schedule = deep_gemm.get_paged_mqa_logits_metadata(seen[:, None], model.page_size, deep_gemm.get_num_sms())
        step = (q[:, None], None), cache.k, weights, seen[:, None], table, schedule, blocks

        def decode(_: int) -> None:
            top_k(deep_gemm.fp8_fp4_paged_mqa_logits(*step), seen[:, None], 1, out, model.k, blocks)

        return Call(decode, lambda _: out[:, None])

    codes, scales = q.new_empty(requests * blocks, model.dim), cache.k.new_empty(requests * blocks, 4)
    gathered, rows = (codes, scales.view(torch.float32)[:, 0]), max(_GLM_LOGITS // blocks, 1)
    offsets = batch.query_offsets // new * blocks
    begins = offsets[:-1].repeat_interleave(new)
    ends = begins + seen

    def prefill(_: int) -> None:
        ops.cp_gather_indexer_k_quant_cache(cache.k[:, :, 0], codes, scales, table, offsets)
        for first in range(0, len(q), rows):
            part = slice(first, first + rows)
            step = (q[part], None), gathered, weights[part], begins[part], ends[part], blocks
            top_k.forward_prefill(deep_gemm.fp8_fp4_mqa_logits(*step), None, seen[part], out[part], model.k)

    return Call(prefill, lambda _: out[:, None])


def _flashinfer(path: str, problem: Problem) -> Call:
    from flashinfer.msa_ops import msa_proxy_score, msa_topk_select

    (_, model, _, new, length), q, _, cache, batch, table, positions = problem
    q = torch.cat([q, q.new_zeros(128, *q.shape[1:])])[: len(q)]  # its prefill reads past the last token
    keys, candidates = cache.k.view(-1, 1, model.page_size, model.dim), positions // model.block_size + 1
    step = {"page_table": table, "seqused_k": batch.seq_lens, "causal": True, "max_seqlen_q": new}
    forced = {"force_begin_blocks": 0, "force_end_blocks": model.last_blocks}
    out = table.new_empty(len(q), model.groups, model.k)

    def run(_: int) -> None:
        scores = msa_proxy_score(q, keys, batch.query_offsets, max_k_tiles=length // model.block_size, **step)
        msa_topk_select(scores, model.k, num_valid_pages=candidates, output=out, **forced)

    return Call(run, lambda _: out)


_VLLM = {"minimax": _minimax, "minimax-fp8": _minimax, "qwen": _qwen, "step": _step, "glm": _glm}


def _vllm(path: str, problem: Problem) -> Call:
    return _VLLM[problem.row.model.name](problem)


def _vllm_declines(path: str, row: Row, dtype: torch.dtype) -> str | None:
    return None if row.model.name in _VLLM else "has no such kernel"


def _flashinfer_declines(path: str, row: Row, dtype: torch.dtype) -> str | None:
    return None if row.model.name == "minimax-fp8" else "is run only on MiniMax-M3 in FP8"


PEERS = [
    Peer("vllm", "cuda", None, "vllm._custom_ops", ("vllm",), ("model",), _vllm_declines, _vllm),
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
