"""SGLang's attention backend. The names of its methods and of their arguments are SGLang's.

A CUDA graph holds the whole of a step: its tables, which read only the runner's lasting buffers, and its planner. Only
a draft tree's mask lies elsewhere at each replay, so its words are copied to a buffer beforehand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

import pagefold as pf
from pagefold._backends import faults
from pagefold._contract.limits import MAX_TREE_TOKENS
from pagefold.engines._deferred import Deferred
from pagefold.engines._kinds import Kind
from pagefold.engines._tensors import fp8_scale, leading
from pagefold.engines.sglang import _tables as tables
from pagefold.engines.sglang._images import Images, image_spans
from pagefold.engines.sglang._refusals import refuse, refuse_layer
from pagefold.engines.sglang._step import Step
from pagefold.engines.sglang._trees import tree_words

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_PREFILLS = "EXTEND", "MIXED", "DRAFT_EXTEND_V2"
_NARROWEST_TABLE = 256  # positions


class _Site(NamedTuple):
    kind: Kind
    in_window_pool: bool


class PagefoldBackend(AttentionBackend):
    requires_eager_metadata = True  # SGLang must not capture `init_forward_metadata_out_graph`

    def __init__(self, runner: Any, invariant: bool = False, images: Images | None = None) -> None:
        super().__init__()
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self.page_size, self.invariant = runner.runner_ids, runner.page_size, invariant
        self.has_window_pool = any(not self.kv_layers.layer(each).owner for each in self.kv_layers.layer_ids())
        self.forward_metadata: Step | None = None
        self._latent, self._chunk, self._images = runner.use_mla_backend, runner.attention_chunk_size, images
        self._sites: dict[Any, _Site] = {}  # by layer
        self._caches: dict[int, tuple[tuple[int, int], pf.Cache]] = {}  # by layer id, each with its memory
        self._graph_tree: Tensor | None = None
        self._graph_cached: Tensor | None = None  # the lengths of the replay that the tree is for

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """For a step outside a graph, and for a prefill's graph, which attends between its parts."""
        self.forward_metadata = self._step(forward_batch, in_graph=False)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata = self._step(forward_batch, in_graph=True)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        faults.raise_pending()  # a replayed step makes no other call that would
        if forward_batch.forward_mode.is_target_verify():
            self._graph_cached = forward_batch.seq_lens
            self._fill_graph_tree(forward_batch.spec_info)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        if cuda_graph_bs is not None:
            self._fill_graph_tree(spec_info)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if self._graph_tree is None:  # for all runners, since earlier graphs keep its address
            slots = self.req_to_token_pool.req_to_token
            self._graph_tree = slots.new_zeros(max(max_bs, len(slots)) * MAX_TREE_TOKENS, dtype=torch.int64)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1  # padding reads and writes slot 0, which SGLang gives to no token

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if others or forward_batch.mha_return_lse:
            given = {name: value is not None and value is not False for name, value in others.items()}
            given["mha_return_lse"] = forward_batch.mha_return_lse
            refuse({f"a model that passes {name} to its attention": there for name, there in given.items()})
        step = self.forward_metadata
        assert step is not None, "SGLang attends only after it has made a step's metadata"
        if (site := self._sites.get(layer)) is None:
            site = self._sites[layer] = self._site(layer, q.dtype)
        kind, tokens = site.kind, q.shape[0]
        q = q.reshape(tokens, kind.heads, kind.dims[0])
        if kind.paged:
            cache = self._cache(layer, kind)
            if save_kv_cache and k is not None:
                slots: Any = step.window_slots if site.in_window_pool else forward_batch.out_cache_loc
                pf.append(cache, k, None if kind.latent else v, leading(slots, k.shape[0]))
        else:  # MLA's expanded keys. The model has stored their latents
            refuse({"MLA that expands a cached prefix": step.has_prefixes or save_kv_cache})
            assert k is not None and v is not None
            cache = pf.Cache(k, v)
        out = forward_batch._attn_output  # a prefill's graph goes on from there
        out = pf.attention(
            q,
            cache,
            step.plan(*site, q, cache),
            scale=layer.scaling,
            sink_logits=sinks,
            softcap=layer.logit_cap or None,
            out=None if out is None else out.view(tokens, kind.heads, kind.dims[1]),
        )
        return out.view(tokens, kind.heads * kind.dims[1])

    forward_decode = forward_extend

    def longest(self, batch: Any, more: int, in_graph: bool) -> int:
        """A bound on `seq_lens + more`. It is coarse, so that steps of one shape follow each other."""
        positions = self.req_to_token_pool.req_to_token.shape[1]
        if in_graph or batch.seq_lens_cpu is None:
            return positions
        return min(max(1 << (int(batch.seq_lens_cpu.max()) + more - 1).bit_length(), _NARROWEST_TABLE), positions)

    def _step(self, batch: Any, in_graph: bool) -> Step | None:
        mode, lens = batch.forward_mode.name, batch.seq_lens
        if mode == "IDLE":
            return None
        is_prefill, drafts = mode in _PREFILLS, batch.spec_info.draft_token_num if mode == "TARGET_VERIFY" else 0
        if not ((is_prefill and not in_graph) or drafts or mode == "DECODE") or batch.bidir_blocks:
            refuse({"bidir_prefix_len" if batch.bidir_blocks else f"{mode} steps{' in a graph' * in_graph}": True})
        if is_prefill:
            offsets = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
            max_query_len = max(batch.extend_seq_lens_cpu)
        else:
            max_query_len = drafts or 1
            offsets = torch.arange(0, (len(lens) + 1) * max_query_len, max_query_len, device=lens.device)
        lens, longest = lens + drafts if drafts else lens, self.longest(batch, drafts, in_graph)
        source = self.req_to_token_pool.req_to_token, batch.req_pool_indices, lens, longest, self.page_size
        step = Step(offsets, lens, tables.page_table(*source), max_query_len, longest, self.invariant)
        if self.has_window_pool:
            mapping = self.token_to_kv_pool.full_to_swa_index_mapping
            step.window_table, step.window_slots = tables.window_table(*source, mapping), mapping[batch.out_cache_loc]
        if drafts:
            step.tree = self._tree(batch, in_graph)
        elif mode in ("EXTEND", "MIXED"):
            step.has_prefixes = any(batch.extend_prefix_lens_cpu)
            step.spans = image_spans(batch, lens.device) if self._images else None
        return step

    def _tree(self, batch: Any, in_graph: bool) -> Callable[[], Tensor] | None:
        drafts, cached, buffer = batch.spec_info, batch.seq_lens, self._graph_tree
        if drafts.tree_topk == 1:  # a chain
            return None
        if in_graph and buffer is not None:
            return lambda: buffer[: len(cached) * drafts.draft_token_num]
        return Deferred(lambda: _words(drafts, cached), cached.device)

    def _fill_graph_tree(self, drafts: Any) -> None:
        if drafts.tree_topk != 1 and self._graph_tree is not None and self._graph_cached is not None:
            words = _words(drafts, self._graph_cached)
            self._graph_tree[: len(words)] = words

    def _site(self, layer: Any, dtype: torch.dtype) -> _Site:
        refuse_layer(layer)
        stored = self.kv_layers.layer(layer.layer_id)
        keys, dims = stored.key(), (layer.qk_head_dim, layer.v_head_dim)
        paged = keys.shape[1:] == (layer.tp_k_head_num, dims[0])
        if not (paged or self._latent):
            refuse({f"keys of {layer.tp_k_head_num} x {dims[0]} in a pool of {list(keys.shape)}": True})
        window = layer.sliding_window_size + 1 if layer.sliding_window_size >= 0 else None  # SGLang counts those behind
        kind = Kind(
            layer.tp_q_head_num,
            layer.tp_k_head_num,
            dims,
            dtype,
            keys.dtype if paged else dtype,
            paged=paged,
            latent=self._latent and paged,
            window=window,
            sees_images=self._images is Images.EVERYWHERE or (self._images is Images.IN_WINDOWS and window is not None),
            window_limits_images=True,
            chunk=self._chunk if layer.use_irope else None,
        )
        return _Site(kind, not stored.owner)

    def _cache(self, layer: Any, kind: Kind) -> pf.Cache:
        """Layers that share a cache have one id, and the first, whose scales it gets, is the one that writes."""
        stored = self.kv_layers.read(layer.layer_id)  # waits for a layer that is being loaded from the host
        keys = stored.key()
        memory, known = (keys.data_ptr(), keys.shape[0]), self._caches.get(layer.layer_id)
        if known and known[0] == memory:
            return known[1]

        def pages(slots: Tensor) -> Tensor:
            return slots[: len(slots) - len(slots) % self.page_size].unflatten(0, (-1, self.page_size))

        if kind.latent:  # without a scale, as the model stores the latents of the prompts that it expands
            cache = pf.Cache.latent(pages(keys)[:, :, 0], kind.dims[1])
        else:
            scales = {name: getattr(layer, name) for name in ("k_scale", "v_scale") if keys.dtype in FP8}
            scales = {name: fp8_scale(each) if isinstance(each, Tensor) else each for name, each in scales.items()}
            cache = pf.Cache(pages(keys), pages(stored.value()), **scales)
        self._caches[layer.layer_id] = memory, cache
        return cache


def _words(drafts: Any, cached: Tensor) -> Tensor:
    """On GPUs SGLang's masks cover the cached keys too."""
    return tree_words(drafts.custom_mask, cached, drafts.draft_token_num, has_cached_columns=cached.is_cuda)
