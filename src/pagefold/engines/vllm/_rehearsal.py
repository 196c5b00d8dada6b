"""A step of padding for each kind of layer, before vLLM measures its memory, which it does without attending.

The kernels' scratch then exists and is counted. Stand-ins for what steps allocate are held until vLLM makes builders.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from pagefold._backends import dispatch
from pagefold._core import sparse
from pagefold._core.attention import attention
from pagefold._core.batch import Batch
from pagefold._core.plan import Plan, plan
from pagefold._core.selection import Selection
from pagefold.engines.vllm._kinds import Kind, SparseKind
from pagefold.engines.vllm._planner import plan_options

_PLANS_OF_A_GROUP = 2  # this step's and the last one's, or with image spans the one of the graphs
_held: list[object] = []


def rehearse(config: Any, layers: Iterable[Any]) -> int:
    """`layers` are all that have a backend, recurrent ones too. Returns the bytes of the largest step's stand-in."""
    release()
    served = defaultdict[tuple[Kind | SparseKind, float | None, type], list[Any]](list)  # by kind, soft cap and class
    sorts, step_bytes = Counter[object](), 0
    for layer in layers:
        if layer.get_attn_backend().is_ssm():
            sorts["recurrent"] += 1
            continue
        if not hasattr(impl := getattr(layer, "impl", layer), "kinds"):  # a cache that another layer reads
            continue
        kinds = impl.kinds(layer)
        for kind in kinds:
            served[kind, impl.softcap, type(impl)].append(impl)
        if isinstance(kinds[0], Kind):
            sorts[kinds[0].window, hasattr(layer, "attention_chunk_size")] += 1
        step_bytes = max(step_bytes, impl.unprofiled_elements(config) * kinds[0].dtype.itemsize)
    for (kind, *_), impls in served.items():
        if isinstance(kind, SparseKind):
            _attend_sparsely(config, kind, impls[-1].scale)
            continue
        groups = -(-len(impls) // min(sorts.values()))  # vLLM makes each as large as its rarest sort of layer
        largest = _attend(config, kind, impls[-1])
        _held.extend(copy.copy(largest) for _ in range(groups * _PLANS_OF_A_GROUP))
    if step_bytes:
        _held.append(torch.empty(step_bytes, dtype=torch.uint8, device=config.device_config.device))
    return step_bytes


def release() -> None:
    _held.clear()


def _attend(config: Any, kind: Kind, impl: Any) -> Plan:
    """A decode step and then the largest step, whose plan is returned. Both get the kernels that `impl` will."""
    device, page_size = config.device_config.device, config.cache_config.block_size
    length = config.model_config.max_model_len
    requests, most = config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    idle = Batch(zeros(requests + 1), zeros(requests), zeros(requests, -(-length // page_size)) if kind.paged else None)
    q, cache = zeros(1, kind.heads, kind.dims[0]).to(kind.dtype), kind.cache(page_size, device)
    names = {"sink_logits": "sinks", "alibi_slopes": "slopes"}
    weights: Any = {ours: zeros(kind.heads).float() for ours in names if getattr(impl, names[ours], None) is not None}
    choices = impl.blank_choices(q) if hasattr(impl, "blank_choices") else {}
    for tokens, longest in ((requests, 1), (most, most)):
        hints: Any = {"max_query_len": longest, "max_seq_len": length} | plan_options()
        step = plan(q.expand(tokens, -1, -1), cache, idle, **hints)
        attention(q, cache, step, scale=impl.scale, softcap=impl.softcap, **weights, **choices)
        kind.report(step, longest)  # only now does the plan know of a handover
    return step


def _attend_sparsely(config: Any, kind: SparseKind, scale: float) -> None:
    """One kernel serves decode and prefill."""
    device, tokens = config.device_config.device, config.scheduler_config.max_num_seqs
    nothing = torch.full((tokens, 1), -1, dtype=torch.int32, device=device)
    q = torch.zeros((tokens, kind.heads, kind.dims[0]), dtype=kind.dtype, device=device)
    selections = [Selection(cache, nothing) for cache in kind.blank_caches(device)]
    kind.report(dispatch.run_sparse(sparse.checked(q, selections, sparse.Options(scale, None, None, False))))
