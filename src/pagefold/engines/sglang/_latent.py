"""Tells SGLang's MLA layers what the backend takes, and whether a step should absorb its keys or expand them."""

import math
import operator
from typing import Any

from sglang.srt.model_executor.forward_context import get_req_to_token_pool
from sglang.srt.models.deepseek_common import attention_backend_handler as forms
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS as TAKE_PARTS
from sglang.srt.runtime_context import get_exec, get_schedule
from torch import Tensor

from _pagefold_sglang import NAME
from pagefold.engines.sglang._shared_prefixes import Group, chunk_lens, find_groups, give_chunks

# For each head, expanding a cached key takes 2 x 512 x 256 operations, and spares each query that sees it 2 x 768. The
# rest is for the expanded keys' way through memory.
_QUERIES_FOR_A_KEY = 256
_WORTH_A_GRAPH = 2**25  # such savings, over all heads. They take Hopper about 0.1 ms
_WORTH_A_WAIT = 2**27  # for the GPU, which alone knows whether requests have the same slots
_unscaled_positions = math.inf  # past these, `llama_4_scaling` gives queries a factor other than 1


def join(model: Any) -> None:
    """`model` is a `ModelConfig`. SGLang applies `llama_4_scaling` only to absorbed queries whose parts it joins."""
    global _unscaled_positions
    if scaling := getattr(model.hf_text_config, "llama_4_scaling", None):
        _unscaled_positions = min(_unscaled_positions, scaling["original_max_position_embeddings"])
    TAKE_PARTS[:] = [name for name in TAKE_PARTS if name != NAME] + [NAME] * math.isinf(_unscaled_positions)
    forms.AttentionBackendRegistry.register(NAME, form_of)


def keeps_its_graph(heads: int, batch: Any) -> bool:
    """A prefill's graph always absorbs."""
    return not _may_expand(batch) or (heads * _savings(batch) < _WORTH_A_GRAPH and not _sharing(heads, batch))


def form_of(layer: Any, batch: Any) -> Any:
    if forms.is_in_breakable_cuda_graph() or not _may_expand(batch):
        return forms._dispatch_mla_subtype(layer, batch)
    if not any(batch.extend_prefix_lens_cpu):
        return forms.AttnForwardMethod.MHA
    if not hasattr(batch, "pagefold_group_offsets"):  # a step's first layer
        batch.pagefold_group_offsets = None
        if sharing := _sharing(layer.num_local_heads, batch):
            give_chunks(batch, *sharing)
    if batch.pagefold_group_offsets is not None:
        return forms.AttnForwardMethod.MHA_CHUNKED_KV
    if _savings(batch) <= 0:
        return forms._dispatch_mla_subtype(layer, batch)
    fits = sum(batch.extend_prefix_lens_cpu) + sum(batch.extend_seq_lens_cpu) <= batch.get_max_chunk_capacity()
    return forms.AttnForwardMethod.MHA_ONE_SHOT if fits else forms.AttnForwardMethod.MHA_CHUNKED_KV


def _may_expand(batch: Any) -> bool:
    is_invariant = get_exec().deterministic.enable_deterministic_inference
    if is_invariant or not batch.forward_mode.is_extend_without_speculative():
        return False
    new, cached = batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu
    has_kernels = batch.seq_lens.is_cuda and not get_schedule().disable_chunked_prefix_cache
    return (has_kernels or not any(cached)) and max(map(operator.add, new, cached)) <= _unscaled_positions


def _savings(batch: Any) -> int:
    """The pairs of a query and a key that expanding makes cheaper, less its cost."""
    requests = zip(batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu, strict=True)
    return sum(new * new // 2 + (new - _QUERIES_FOR_A_KEY) * cached for new, cached in requests)


def _sharing(heads: int, batch: Any) -> tuple[Tensor, list[Group]] | None:
    """The cached slots and their groups, if to expand those is clearly better than the best without them."""
    cached, forgone = batch.extend_prefix_lens_cpu, min(_savings(batch), 0)

    def gain(spared_keys: int) -> int:
        return heads * (_QUERIES_FOR_A_KEY * spared_keys + forgone)

    if gain(sum(map(min, cached, cached[1:]))) < _WORTH_A_WAIT:
        return None
    table = get_req_to_token_pool().req_to_token[batch.req_pool_indices, : max(cached)]
    groups = find_groups(table, cached)
    sizes = [sum(lens) for lens in chunk_lens(groups, cached)]
    pays = gain(sum(cached) - sum(sizes)) >= _WORTH_A_GRAPH
    return (table, groups) if pays and max(sizes) <= batch.get_max_chunk_capacity() else None
