"""The forward calls of DeepSeek-V3.2's and V4's attention, whose own versions score and mask densely.

The modules keep their projections, norms and rotary embeddings, which here work on `[tokens, ...]`.
"""

import sys
from typing import Any

import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._attention import autocast, check_call, up_projections
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._pages import PAGE_SIZE, Site
from pagefold.engines.transformers._step import PaddedStep


@torch.compiler.disable
def v32_forward(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Absorbed MLA over the tokens that the indexer picks."""
    model, indexer, rope_dim = sys.modules[type(module).__module__], module.indexer, module.qk_rope_head_dim
    if isinstance(attention_mask, Tensor):  # later versions pass only a running count of the real tokens
        attention_mask = kwargs["pagefold_step"].causal_mask()
    step, site, hidden, (cos, sin) = _begin(module, hidden_states, position_embeddings, attention_mask, kwargs)
    low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
    q, kv = module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1)), module.kv_a_proj_with_mqa(hidden)[:, None]
    rotated = model.apply_rotary_pos_emb_interleave(q[..., -rope_dim:], kv[..., -rope_dim:], cos, sin)
    q[..., -rope_dim:], latents = rotated[0], module.kv_a_layernorm(kv[..., :-rope_dim]).to(q.dtype)
    cache = step.store(site, torch.cat([latents, rotated[1].to(q.dtype)], -1), module.kv_lora_rank)

    index_q = indexer.wq_b(low_rank).unflatten(1, (indexer.n_heads, -1))
    index_k = indexer.k_norm(indexer.wk(hidden))[:, None].to(index_q.dtype)
    rotated = model.apply_rotary_pos_emb(index_q[..., :rope_dim], index_k[..., :rope_dim], cos, sin)
    index_q[..., :rope_dim], index_k[..., :rope_dim] = rotated
    keys = step.store(site._replace(name="index keys"), index_k, indexer.head_dim)

    view, weights = step.view(site, attention_mask, q.device), up_projections(module, latents)
    if view.max_seq_len <= indexer.index_topk:  # it would pick all
        plan = step.plan(site, attention_mask, q, cache, weights)
        out = pf.mla.attention(q, cache, weights, plan, scale=module.scaling)
    else:
        importance = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))  # a scale would change no pick
        picks = pf.indexer.top_k(index_q, importance, keys, view.batch, indexer.index_topk)
        q = torch.cat([torch.einsum("thd,hdr->thr", q[..., :-rope_dim], weights[0]), q[..., -rope_dim:]], -1)
        out = pf.sparse_attention(q, pf.Selection(cache, picks.slots, picks.lens), scale=module.scaling)
        out = torch.einsum("thr,hdr->thd", out, weights[1])
    return module.o_proj(step.unpack(out.flatten(1))), None


@torch.compiler.disable
def v4_forward(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """One softmax over a window of tokens, and over compressed entries: the indexer's picks, all of them, or none."""
    rotate, rope = (
        sys.modules[type(module).__module__].apply_rotary_pos_emb,
        position_embeddings[module.rope_layer_type],
    )
    mask = attention_mask["sliding_attention"] if isinstance(attention_mask, dict) else attention_mask
    step, site, hidden, (cos, sin) = _begin(module, hidden_states, rope, mask, kwargs)
    low_rank = module.q_a_norm(module.q_a_proj(hidden))
    q = autocast(rotate(module.q_b_norm(module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1))), cos, sin))
    kv = rotate(module.kv_norm(module.kv_proj(hidden))[:, None], cos, sin)
    recent = step.store(site, kv.to(q.dtype), module.head_dim)
    plan, options = step.plan(site, mask, q, recent), {"scale": module.scaling, "sink_logits": module.sinks}

    def compress(part: Any, name: str) -> tuple[pf.Cache, pf.Batch]:
        """Adds the entries that the step completes. A compressor has a cache of them, and its indexer another."""
        ratio, values = part.compress_rate, part.kv_proj(hidden).unflatten(1, (-1, part.head_dim))
        state_site = Site(site.layer, site.window and max(site.window, values.shape[1] * ratio), 1, f"{name} state")
        state = step.store(state_site, values, part.gate_proj(hidden).view_as(values))
        entry_site = Site(site.layer, None, ratio, f"{name} entries")
        tokens, entries = step.batch(state_site, q.device), step.batch(entry_site, q.device)
        assert entries.page_table is not None
        new = pf.compress(
            state, tokens, entries.page_table, PAGE_SIZE, ratio=ratio, tokens=len(q), bias=part.position_bias
        )
        angles = (angle[0] for angle in part.rotary_emb(hidden, new.positions[None], "compress"))
        rotated = rotate(part.kv_norm(new.values.to(values.dtype))[:, None], *angles)
        return step.store(entry_site, rotated.to(q.dtype), part.head_dim, new.slots), entries

    if (compressor := module.compressor) is None:
        out = pf.attention(q, recent, plan, **options)
    else:
        (cache, batch), ratio = compress(compressor, "compressor"), compressor.compress_rate
        if (indexer := getattr(compressor, "indexer", None)) is None:
            width = max(1, step.view(site, mask, q.device).max_seq_len // ratio)
            picks = pf.indexer.all_entries(batch, PAGE_SIZE, ratio=ratio, tokens=len(q), width=width)
        else:
            index_q = rotate(indexer.q_b_proj(low_rank).unflatten(1, (indexer.num_heads, -1)), cos, sin).to(q.dtype)
            importance, keys = indexer.scorer.weights_proj(hidden), compress(indexer, "indexer")[0]
            picks = pf.indexer.top_k(index_q, importance, keys, batch, indexer.index_topk, ratio=ratio)
        out = pf.sparse_attention(q, (recent, plan), pf.Selection(cache, picks.slots, picks.lens), **options)
    groups = rotate(out, cos, -sin).flatten(1).unflatten(1, (module.config.o_groups, -1))  # values carry RoPE too
    return module.o_b_proj(module.o_a_proj(step.unpack(groups)).flatten(2)), None


def _begin(
    module: Any, hidden: Tensor, rope: tuple[Tensor, Tensor], mask: LayerMask, kwargs: dict[str, Any]
) -> tuple[PaddedStep, Site, Tensor, list[Tensor]]:
    """Checks the call, and packs its tokens."""
    cache = kwargs.pop("past_key_values", kwargs.pop("cache", None))
    dropout = module.attention_dropout if module.training else 0.0
    step = check_call(module, kwargs.pop("pagefold_step", None), mask, dropout, kwargs)
    site = cache.layers[module.layer_idx].site if step.state else Site()
    return step, site, step.pack(hidden), [step.pack(angle.expand(len(hidden), -1, -1)) for angle in rope]


FORWARDS = {  # by the class of the attention
    "transformers.models.deepseek_v32.modeling_deepseek_v32.DeepseekV32Attention": v32_forward,
    "transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4Attention": v4_forward,
}
