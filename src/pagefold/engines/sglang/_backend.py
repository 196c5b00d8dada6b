"""SGLang's attention backend. The names of its methods and of their arguments are SGLang's.

A CUDA graph holds the whole of a step: its tables, which read only the runner's lasting buffers, and its planner. Only
the mask of `NGRAM`'s trees lies elsewhere at each replay, and is copied to a buffer beforehand.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

import pagefold as pf
from pagefold._backends import faults
from pagefold.engines._kinds import Kind
from pagefold.engines._tensors import fp8_scale, leading, parts_of
from pagefold.engines.sglang import _tables as tables
from pagefold.engines.sglang._images import Images, image_spans
from pagefold.engines.sglang._refusals import refuse, refuse_layer
from pagefold.engines.sglang._step import Part, Site, Step
from pagefold.engines.sglang._trees import Trees

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_PREFILLS = "EXTEND", "MIXED", "DRAFT_EXTEND_V2"
_NARROWEST_TABLE = 256  # positions


class _Stored(NamedTuple):
    memory: tuple[int, int]
    cache: pf.Cache
    parts: pf.Cache | None  # of a latent


class PagefoldBackend(AttentionBackend):
    requires_eager_metadata = True  # SGLang must not capture `init_forward_metadata_out_graph`
    needs_cpu_seq_lens = False  # or each step of drafts would wait for the last
    verify_mask: Any = None
    can_run_prefill_cuda_graph: Callable[[Any], bool] | None = None

    def __init__(
        self, runner: Any, invariant: bool = False, images: Images | None = None, trees: Trees | None = None
    ) -> None:
        super().__init__()
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self.page_size, self.invariant = runner.runner_ids, runner.page_size, invariant
        self.has_window_pool = any(not self.kv_layers.layer(each).owner for each in self.kv_layers.layer_ids())
        self.forward_metadata: Step | None = None
        self._latent, self._chunk, self._images = runner.use_mla_backend, runner.attention_chunk_size, images
        self._sites: dict[Any, Site] = {}  # by layer
        self._stored: dict[int, _Stored] = {}  # by layer id
        self._trees = trees

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """For a step outside a graph, and for a prefill's graph, which attends between its parts."""
        self.forward_metadata = self._step(forward_batch, in_graph=False)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata = self._step(forward_batch, in_graph=True)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        faults.raise_pending()  # a replayed step makes no other call that would
        if forward_batch.forward_mode.is_target_verify() and (trees := self._trees_of(forward_batch)):
            trees.load(forward_batch.spec_info, forward_batch.seq_lens)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """The first layer reads the trees, where EAGLE's worker has written them."""

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph needs no other buffers."""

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
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        **others: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        step = self.forward_metadata
        assert step is not None, "SGLang attends only after it has made a step's metadata"
        if (site := self._sites.get(layer)) is None:
            site = self._sites[layer] = self._site(layer, q.dtype)
        kind, tokens, part = site.kind, q.shape[0], None
        wants_lse: Any = bool(forward_batch.mha_return_lse)
        if not kind.latent and (q_rope is not None or k_rope is not None):
            others |= {"q_rope": q_rope, "k_rope": k_rope}
        if others or (wants_lse and kind.paged):
            given = {name: value is not None and value is not False for name, value in others.items()}
            given["mha_return_lse"] = wants_lse and kind.paged
            refuse({f"a model that passes {name} to its attention": there for name, there in given.items()})
        if kind.paged:
            _, cache, parts = self._stored_by(layer, kind)
            if save_kv_cache and k is not None:
                slots: Any = step.window_slots if site.in_window_pool else forward_batch.out_cache_loc
                if parts and k_rope is not None:
                    pf.append(parts, k, k_rope.view(len(k), 1, parts.v.shape[-1]), leading(slots, len(k)))
                else:
                    pf.append(cache, k, None if kind.latent else v, leading(slots, k.shape[0]))
        else:  # MLA's expanded keys. The model has stored their latents
            refuse({"MLA that leaves its expanded keys to be cached": save_kv_cache})
            assert k is not None and v is not None
            cache, part = pf.Cache(k, v), _part(forward_batch) if step.has_prefixes else None
        q = q.reshape(tokens, kind.heads, kind.dims[0 if q_rope is None else 1])
        out = forward_batch._attn_output  # a prefill's graph goes on from there
        queries: Any = q if q_rope is None else (q, q_rope)
        result = pf.attention(
            queries,
            cache,
            step.plan(site, tokens, cache, part),
            scale=layer.scaling,
            sink_logits=sinks,
            softcap=layer.logit_cap or None,
            out=None if out is None else out.view(tokens, kind.heads, kind.dims[1]),
            return_lse=wants_lse,
        )
        return result if wants_lse else result.view(tokens, kind.heads * kind.dims[1])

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
        is_served = mode == "DECODE" or drafts or (is_prefill and (not in_graph or mode == "DRAFT_EXTEND_V2"))
        if not is_served or batch.bidir_blocks:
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
            step.tree = self._words(batch, offsets, in_graph)
        elif mode in ("EXTEND", "MIXED"):
            step.has_prefixes = any(batch.extend_prefix_lens_cpu)
            step.spans = image_spans(batch, lens.device) if self._images else None
        return step

    def _trees_of(self, batch: Any) -> Trees | None:
        if 1 in (batch.spec_info.tree_topk, batch.spec_info.draft_token_num):  # a chain
            return None
        assert self._trees is not None and self._trees.masks.shape[1] == batch.spec_info.draft_token_num
        return self._trees

    def _words(self, batch: Any, offsets: Tensor, in_graph: bool) -> Callable[[], Tensor] | None:
        if (trees := self._trees_of(batch)) is None:
            return None
        if not in_graph:
            trees.load(batch.spec_info, batch.seq_lens)
        return functools.cache(lambda: trees.words(offsets))

    def _site(self, layer: Any, dtype: torch.dtype) -> Site:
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
        return Site(kind, not stored.owner)

    def _stored_by(self, layer: Any, kind: Kind) -> _Stored:
        """Layers that share a cache have one id, and the first, whose scales it gets, is the one that writes."""
        stored = self.kv_layers.read(layer.layer_id)  # waits for a layer that is being loaded from the host
        keys = stored.key()
        memory, known = (keys.data_ptr(), keys.shape[0]), self._stored.get(layer.layer_id)
        if known and known.memory == memory:
            return known

        def pages(slots: Tensor) -> Tensor:
            return slots[: len(slots) - len(slots) % self.page_size].unflatten(0, (-1, self.page_size))

        parts = None
        if kind.latent:  # without a scale, as the model stores the latents of the prompts that it expands
            cache = pf.Cache.latent(pages(keys)[:, :, 0], kind.dims[1])
            parts = parts_of(pages(keys), kind.dims[1]) if kind.dims[0] > kind.dims[1] else None
        else:
            scales = {name: getattr(layer, name) for name in ("k_scale", "v_scale") if keys.dtype in FP8}
            scales = {name: fp8_scale(each) if isinstance(each, Tensor) else each for name, each in scales.items()}
            cache = pf.Cache(pages(keys), pages(stored.value()), **scales)
        self._stored[layer.layer_id] = known = _Stored(memory, cache, parts)
        return known


def _part(batch: Any) -> Part | None:
    """Which keys of a step with cached ones MLA has expanded, unless it is all."""
    refuse({"MLA that expands only the new keys": batch.attn_attend_prefix_cache is None})
    if batch.attn_attend_prefix_cache:
        chunk = batch.prefix_chunk_idx
        offsets = getattr(batch, "pagefold_group_offsets", None) if chunk == 0 else None
        return Part(chunk, batch.prefix_chunk_seq_lens[chunk], offsets)
    return None if batch.mha_one_shot else Part(None, batch.extend_seq_lens)
