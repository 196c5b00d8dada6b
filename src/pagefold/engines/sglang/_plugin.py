"""Makes the backends of a model runner, which by now has its model and its pools."""

import functools
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_spec

from _pagefold_sglang import NAME
from pagefold._backends import dispatch
from pagefold.engines.sglang._backend import FP8, PagefoldBackend
from pagefold.engines.sglang._drafter import DrafterBackend
from pagefold.engines.sglang._images import images_of
from pagefold.engines.sglang._refusals import refuse, refuse_layer
from pagefold.engines.sglang._settings import refuse_model
from pagefold.engines.sglang._step import report_handover
from pagefold.engines.sglang._trees import Trees

_GRAPH_PADDING = 64  # SGLang may round the requests of a graph up to a multiple of the ranks


def create_backend(runner: Any) -> PagefoldBackend:
    refuse_model(runner.model_config)  # a draft model is new here
    _refuse_runner(runner)
    layers = [layer for layer in runner.model.modules() if isinstance(layer, RadixAttention)]
    for layer in layers:
        refuse_layer(layer)
    if runner.is_draft_worker:
        _join_drafters_backends()
    dispatch.on_handover = report_handover
    invariant = get_exec().deterministic.enable_deterministic_inference
    drafts = None if runner.is_draft_worker else get_spec().speculative_num_draft_tokens
    slots = runner.req_to_token_pool.req_to_token
    trees = Trees(len(slots) + _GRAPH_PADDING, drafts, slots.device) if drafts else None
    backend = PagefoldBackend(runner, invariant, images_of(runner.model_config), trees)
    if trees:
        from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask

        backend.verify_mask = VerifyMask(trees.masks.flatten(), TreeMaskMode.QLEN_ONLY, len(trees.masks))
    if runner.use_mla_backend:
        from pagefold.engines.sglang import _latent

        _latent.join(runner.model_config)
        heads = max((layer.tp_q_head_num for layer in layers), default=0)
        backend.can_run_prefill_cuda_graph = functools.partial(_latent.keeps_its_graph, heads)
    return backend


def _refuse_runner(runner: Any) -> None:
    """The backend writes the pools itself, so it takes no subclass, which may have another layout."""
    pool, dtype = runner.token_to_kv_pool, runner.kv_cache_dtype
    parts = [pool.layer_router.view(each.name) for each in pool.layer_router.sub_pools()]
    layouts = {getattr(each, "kv_cache_layout", "nhd") for each in parts}
    classes = {type(each) for each in (pool, *parts)} - {SWAKVPool, MHATokenToKVPool, MLATokenToKVPool}
    refuse(
        {
            "ROCm": torch.version.hip,
            **{f"a pool of class {each.__name__}": True for each in classes},
            **{f"a pool of layout {each}": each != "nhd" for each in layouts},
            f"a cache of {dtype} in a model of {runner.dtype}": dtype not in (runner.dtype, *FP8),
            "windows that keep the whole prompt (prefill_aware_swa)": runner.prefill_aware_swa,
        }
    )


@functools.cache
def _join_drafters_backends() -> None:
    """SGLang looks them up in tables that it writes anew at each call."""
    from sglang.srt.speculative import eagle_worker_v2
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    # That module has the name only in its list of the classes whose passes over accepted tokens get a CUDA graph.
    eagle_worker_v2.TritonAttnBackend = eagle_worker_v2.TritonAttnBackend, PagefoldBackend
    look_up = DraftBackendFactory._create_backend

    def create(factory: Any, option: str, table: dict, error: str, stamps_children: bool = False) -> Any:
        def ours() -> tuple[str, PagefoldBackend | DrafterBackend]:
            runner = factory.draft_model_runner
            if not stamps_children:
                return NAME, create_backend(runner)
            levels = [create_backend(runner) for _ in range(factory.speculative_num_steps - 1)]
            return NAME, DrafterBackend(levels, factory.topk)

        return look_up(factory, option, table | {NAME: ours}, error, stamps_children)

    DraftBackendFactory._create_backend = create
