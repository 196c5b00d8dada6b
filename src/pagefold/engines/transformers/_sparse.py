"""Forward calls for the attention of sparse models, whose own versions score and mask densely.

The modules keep their projections, norms and rotary embeddings, which here work on `[tokens, ...]`. Each returns None
for a call that pages cannot serve. The module's own forward call then runs, and only its attention is pagefold's.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

import pagefold as pf
from pagefold.engines.transformers._attention import autocast, check_call
from pagefold.engines.transformers._latents import absorbed, up_projections
from pagefold.engines.transformers._layers import TIED, Paged, Site
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._padded import PaddedStep
from pagefold.engines.transformers._pages import PAGE_SIZE, Kind
from pagefold.engines.transformers._step import View


class _Call(NamedTuple):
    step: PaddedStep
    layer: Paged | None
    site: Site
    view: View
    hidden: Tensor  # packed

    def store(self, site: Site, k: Tensor, v: Tensor | int, slots: Tensor | None = None) -> pf.Cache:
        return self.step.store(self.layer, site, k, v, slots)

    def angles(self, rope: tuple[Tensor, Tensor]) -> list[Tensor]:
        """The new tokens' cosines and sines. Some models give the cached tokens' too."""
        rows, columns = self.step.shape
        return [self.step.pack(angle[:, -columns:].expand(rows, -1, -1)) for angle in rope]

    def compress(self, name: str, values: Tensor, gates: Tensor, ratio: int, bias: Tensor | None) -> Any:
        """The entries that the step completes, from each token's `[tokens, 1 or 2, dim]`."""
        step, device = self.step, values.device
        freed = self.site.kind.window  # or else a crop may go back to any token
        kind = Kind(freed and max(freed, values.shape[1] * ratio))
        state, table = self.store(Site(kind, f"{name} state"), values, gates), step.batch(Kind(None, ratio), device)
        assert table.page_table is not None
        tokens = step.batch(kind, device)
        return pf.compress(state, tokens, table.page_table, PAGE_SIZE, ratio=ratio, tokens=len(values), bias=bias)

    def store_entries(self, name: str, entries: Tensor, slots: Tensor, ratio: int) -> tuple[pf.Cache, pf.Batch]:
        """`[entries, 1, dim]`. The batch is an indexer's."""
        cache = self.store(Site(Kind(None, ratio), f"{name} entries"), entries, entries.shape[2], slots)
        return cache, self.step.queries(Kind(None, ratio), entries.device)


def _begin(module: Any, hidden: Tensor, mask: Any, kwargs: dict[str, Any]) -> _Call | None:
    """Checks the call, and packs its tokens."""
    cache, step = kwargs.pop("past_key_values", kwargs.pop("cache", None)), kwargs.pop("pagefold_step", None)
    if not isinstance(step, PaddedStep) or hidden.shape[:2] != step.shape:
        return None
    layer = None if cache is None else _layer_of(cache, module.layer_idx)
    if cache is not None and not (isinstance(layer, Paged) and layer.step is step and step.awaits(layer)):
        return None
    if layer is not None and layer.layout and layer.layout.columns and not layer.is_indexed():
        return None
    if isinstance(mask, Tensor) and mask.ndim == 2:  # some pass only the padding, or a running count of real tokens
        rows, columns = step.after.real.shape
        sizes = {"batch_size": rows, "q_length": step.shape[1], "kv_length": columns, "q_offset": step.before.columns}
        key = causal_mask_function, "all"
        if key not in step.answers:
            step.answers[key] = LayerMask(causal_mask_function, torch.from_numpy(step.after.real), sizes)
        mask = step.answers[key]
    site = Site() if layer is None else layer.site
    packed = kwargs.get("cu_seq_lens_q") is not None
    if packed or not (
        isinstance(mask, LayerMask) and mask.plain and (view := step.view(layer, site, mask, hidden.device))
    ):
        return None
    held = next((pool for at, pool in layer.pools.items() if at.kind == site.kind), None) if layer else None
    if held and held.k.dtype != autocast(hidden).dtype:
        raise ValueError(
            f"the cache holds {held.k.dtype} but this call computes in {autocast(hidden).dtype}, and an indexer's "
            "pages cannot be converted: use one autocast setting throughout, or start a new cache"
        )
    check_call(module, module.attention_dropout if module.training else 0.0, kwargs)
    return _Call(step, layer, site, view, step.pack(hidden))


def _layer_of(cache: Any, index: int) -> Any:
    while cache.layer_class_to_replicate and len(cache.layers) <= index:  # as its `update` does
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[index]


@torch.compiler.disable
def v32_forward(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None] | None:
    """Absorbed MLA over the tokens that the indexer picks."""
    model, indexer, rope_dim = sys.modules[type(module).__module__], module.indexer, module.qk_rope_head_dim
    weights = up_projections(module, autocast(hidden_states).dtype, hidden_states.device)
    if not weights or not (call := _begin(module, hidden_states, attention_mask, kwargs)):
        return None
    step, hidden, (cos, sin) = call.step, call.hidden, call.angles(position_embeddings)
    low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
    q, kv = module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1)), module.kv_a_proj_with_mqa(hidden)[:, None]
    rotated = model.apply_rotary_pos_emb_interleave(q[..., -rope_dim:], kv[..., -rope_dim:], cos, sin)
    q[..., -rope_dim:], latents = rotated[0], module.kv_a_layernorm(kv[..., :-rope_dim]).to(q.dtype)
    cache = call.store(call.site, torch.cat([latents, rotated[1].to(q.dtype)], -1), module.kv_lora_rank)

    index_q = indexer.wq_b(low_rank).unflatten(1, (indexer.n_heads, -1))
    index_k = indexer.k_norm(indexer.wk(hidden))[:, None].to(index_q.dtype)
    rotated = model.apply_rotary_pos_emb(index_q[..., :rope_dim], index_k[..., :rope_dim], cos, sin)
    index_q[..., :rope_dim], index_k[..., :rope_dim] = rotated
    keys = call.store(call.site._replace(name="index keys"), index_k, indexer.head_dim)

    if call.view.max_seq_len <= indexer.index_topk:  # it would pick all
        out = pf.mla.attention(q, cache, weights, step.plan(call.view, q, cache, weights), scale=module.scaling)
    else:
        importance = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))  # a scale would change no pick
        picks = pf.indexer.top_k(index_q, importance, keys, step.queries(call.site.kind, q.device), indexer.index_topk)
        selection = pf.Selection(cache, picks.slots, picks.lens)
        out = absorbed(q, weights, lambda q: pf.sparse_attention(q, selection, scale=module.scaling))
    return module.o_proj(step.unpack(out.flatten(1))), None


@torch.compiler.disable
def v4_forward(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None] | None:
    """One softmax over a window of tokens, and over compressed entries: the indexer's picks, all of them, or none."""
    rotate = sys.modules[type(module).__module__].apply_rotary_pos_emb
    mask = attention_mask["sliding_attention"] if isinstance(attention_mask, dict) else attention_mask
    if not (call := _begin(module, hidden_states, mask, kwargs)):
        return None
    step, hidden, (cos, sin) = call.step, call.hidden, call.angles(position_embeddings[module.rope_layer_type])
    low_rank = module.q_a_norm(module.q_a_proj(hidden))
    q = autocast(rotate(module.q_b_norm(module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1))), cos, sin))
    kv = rotate(module.kv_norm(module.kv_proj(hidden))[:, None], cos, sin)
    recent = call.store(call.site._replace(name=TIED), kv.to(q.dtype), module.head_dim)
    plan, options = step.plan(call.view, q, recent), {"scale": module.scaling, "sink_logits": module.sinks}

    def compress(part: Any, name: str) -> tuple[pf.Cache, pf.Batch]:
        """A compressor has a cache of entries, and its indexer another."""
        values = part.kv_proj(hidden).unflatten(1, (-1, part.head_dim))
        new = call.compress(
            name, values, part.gate_proj(hidden).view_as(values), part.compress_rate, part.position_bias
        )
        angles = (angle[0] for angle in part.rotary_emb(hidden, new.positions[None], "compress"))
        rotated = rotate(part.kv_norm(new.values.to(values.dtype))[:, None], *angles)
        return call.store_entries(name, rotated.to(q.dtype), new.slots, part.compress_rate)

    if (compressor := module.compressor) is None:
        out = pf.attention(q, recent, plan, **options)
    else:
        (cache, batch), ratio = compress(compressor, "compressor"), compressor.compress_rate
        if (indexer := getattr(compressor, "indexer", None)) is None:
            width = max(1, call.view.max_seq_len // ratio)
            picks = pf.indexer.all_entries(batch, PAGE_SIZE, ratio=ratio, tokens=len(q), width=width)
        else:
            index_q = rotate(indexer.q_b_proj(low_rank).unflatten(1, (indexer.num_heads, -1)), cos, sin).to(q.dtype)
            importance, keys = indexer.scorer.weights_proj(hidden), compress(indexer, "indexer")[0]
            picks = pf.indexer.top_k(index_q, importance, keys, batch, indexer.index_topk, ratio=ratio)
        out = pf.sparse_attention(q, (recent, plan), pf.Selection(cache, picks.slots, picks.lens), **options)
    groups = rotate(out, cos, -sin).flatten(1).unflatten(1, (module.config.o_groups, -1))  # values carry RoPE too
    return module.o_b_proj(module.o_a_proj(step.unpack(groups)).flatten(2)), None


FORWARDS: dict[str | None, Any] = {"DeepseekV32Attention": v32_forward, "DeepseekV4Attention": v4_forward}
