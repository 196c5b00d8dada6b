"""Forward calls for the attention of sparse models, whose own versions score and mask densely.

The modules keep their projections, norms and rotary embeddings, which here work on `[tokens, ...]`. Each returns None
for a call that pages cannot serve. The module's own forward call then runs, and only its attention is pagefold's.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

import pagefold as pf
from pagefold.engines.transformers._attention import autocast
from pagefold.engines.transformers._indexed import begin
from pagefold.engines.transformers._latents import absorbed, up_projections
from pagefold.engines.transformers._layers import TIED
from pagefold.engines.transformers._lazy import made
from pagefold.engines.transformers._masks import LayerMask
from pagefold.engines.transformers._padded import PaddedStep
from pagefold.engines.transformers._pages import PAGE_SIZE


@torch.compiler.disable
def v32_forward(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None] | None:
    """Absorbed MLA over the tokens that the indexer picks."""
    model, indexer, rope_dim = sys.modules[type(module).__module__], module.indexer, module.qk_rope_head_dim
    weights = up_projections(module, autocast(hidden_states).dtype, hidden_states.device)
    if not weights or not (call := begin(module, hidden_states, attention_mask, kwargs)):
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
    if not (
        call := begin(module, hidden_states, mask, dict(kwargs))
    ):  # its own extends the mask only if it is a tensor
        given = {"position_embeddings": position_embeddings, "attention_mask": made(attention_mask)}
        return type(module).forward(module, hidden_states, **given, **kwargs)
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


@torch.compiler.disable
def qwen_forward(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None] | None:
    """Qwen3.8-Flash-Next. All heads see the blocks whose mean keys score best, and the unfinished one."""
    if not (call := begin(module, hidden_states, attention_mask, kwargs)):
        return None
    rotate, indexer = sys.modules[type(module).__module__].apply_rotary_pos_emb, module.indexer
    hidden, (cos, sin), ratio = call.hidden, call.angles(position_embeddings), indexer.compress_ratio
    q, gate = module.q_proj(hidden).unflatten(1, (-1, 2 * module.head_dim)).chunk(2, 2)
    k, v = (project(hidden).unflatten(1, (-1, module.head_dim)) for project in (module.k_proj, module.v_proj))
    q, k = (rotate(states, cos=cos, sin=sin).to(v.dtype) for states in (module.q_norm(q), module.k_norm(k)))
    cache = call.store(call.site, k, v)

    # A block's key turns by the angles of its first token, so the gates give these only that token's weight.
    index = indexer.index_qk_proj(hidden).unflatten(1, (-1, indexer.index_head_dim))
    states, widths = torch.cat([index[:, -1], cos, sin], 1)[:, None], [index.shape[2], cos.shape[1], sin.shape[1]]
    bias = states.new_zeros(ratio, sum(widths))
    bias[1:, widths[0] :] = -torch.inf
    new = call.compress("indexer", states, torch.zeros_like(states), ratio, bias)
    means, *angles = new.values.split(widths, 1)
    pooled = rotate(indexer.k_layernorm(means.to(index.dtype))[:, None], cos=angles[0], sin=angles[1]).to(v.dtype)
    index_q = rotate(indexer.q_layernorm(index[:, :-1]), cos=cos, sin=sin).to(v.dtype)
    keys = call.store_entries("indexer", pooled, new.slots, ratio)
    ids = pf.indexer.top_blocks(index_q, *keys, indexer.token_budget // ratio, block_size=ratio, score="relu")
    plan = call.plan_for_blocks(q, cache)
    out = pf.attention(q, cache, plan, scale=module.scaling, blocks=pf.Blocks(ids, ratio, tail=True))
    return module.o_proj(call.step.unpack((out * gate.sigmoid()).flatten(1))), None


@torch.compiler.disable
def glm_forward(
    module: Any, hidden_states: Tensor, attention_mask: Any, prev_topk_indices: Any = None, **kwargs: Any
) -> tuple[Tensor, None, pf.Blocks | None] | None:
    """GLM-5.3-Flash. Absorbed MLA over the blocks whose pooled keys score best. Later layers may share the choice."""
    weights, indexer = up_projections(module, autocast(hidden_states).dtype, hidden_states.device), module.indexer
    if indexer is None and not isinstance(prev_topk_indices, pf.Blocks):
        return None
    if not weights or not (call := begin(module, hidden_states, attention_mask, kwargs)):
        return None
    hidden, blocks = call.hidden, prev_topk_indices
    low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
    q, kv = module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1)), module.kv_a_proj_with_mqa(hidden)[:, None]
    latents, rest = kv.tensor_split([module.kv_lora_rank], 2)
    cache = call.store(call.site, torch.cat([module.kv_a_layernorm(latents), rest], 2).to(q.dtype), latents.shape[2])
    if indexer is not None:
        size, index_k = indexer.index_kpool, indexer.k_norm(indexer.wk(hidden))[:, None].to(q.dtype)
        gates = torch.nn.functional.linear(hidden, indexer.index_kpool_compress_gate)[:, None]
        new = call.compress("indexer", index_k, gates, size, indexer.index_kpool_compress_ape)
        keys = call.store_entries("indexer", new.values[:, None].to(q.dtype), new.slots, size)
        index_q = indexer.wq_b(low_rank).unflatten(1, (indexer.n_heads, -1))
        importance = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        count = indexer.index_topk // size
        ids = pf.indexer.top_blocks(index_q, *keys, count, block_size=size, score="relu", weights=importance)
        blocks = pf.Blocks(ids, size, tail=indexer.index_kpool_always_select_tail)
    options = {"scale": module.scaling, "blocks": blocks}
    out = absorbed(q, weights, lambda q: pf.attention(q, cache, call.plan_for_blocks(q, cache), **options))
    return module.o_proj(call.step.unpack(out.flatten(1))), None, blocks if module.next_skip_topk else None


def m3_forward(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None] | None:
    """MiniMax-M3. Each KV head sees the blocks that hold its best keys."""
    if module.indexer is None:
        return None
    arguments = module, hidden_states, position_embeddings, attention_mask
    if isinstance(kwargs.get("pagefold_step"), PaddedStep) and (result := _m3_over_pages(*arguments, **kwargs)):
        return result
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        return None
    # Later versions give the attention no mask. Theirs counts the real tokens before each column up to the last new
    # one, and is negative before the first.
    (rows, queries), keys, first = hidden_states.shape[:2], attention_mask.shape[1] - 1, attention_mask[0, 0]
    real = attention_mask.diff().gather(
        1, (torch.arange(keys, device=first.device) - first).clamp(max=keys - 1).expand(rows, -1)
    )
    sizes = {"batch_size": rows, "q_length": queries, "kv_length": keys, "q_offset": first + keys - queries}
    mask = LayerMask(causal_mask_function, real > 0, sizes | {"dtype": hidden_states.dtype, "device": first.device})
    return type(module).forward(*arguments, **kwargs, pagefold_mask=mask)


@torch.compiler.disable
def _m3_over_pages(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None] | None:
    """Blocks count from a row's first token. In a padded row, later versions count them from its first column, which
    their own indexer follows, and earlier ones misplace them."""
    if isinstance(attention_mask, LayerMask) and attention_mask.packs is not None and attention_mask.packs.any():
        raise ValueError(
            "position_ids packs several sequences in a row, where this transformers' MiniMax-M3 chooses blocks of the "
            "first for all: pass a row for each, or use transformers 5.27"
        )
    indexer, call = module.indexer, begin(module, hidden_states, attention_mask, kwargs)
    if not call or module.config.num_key_value_heads % indexer.num_heads:
        return None
    if isinstance(attention_mask, Tensor) and not call.step.before.columns and not call.step.after.real.all():
        return None
    rotate, angles = sys.modules[type(module).__module__].apply_rotary_pos_emb, call.angles(position_embeddings)
    v = module.v_proj(call.hidden).unflatten(1, (-1, module.head_dim))

    def queries_and_keys(of: Any) -> list[Tensor]:
        pairs = (of.q_norm, of.q_proj), (of.k_norm, of.k_proj)
        both = (norm(project(call.hidden).unflatten(1, (-1, of.head_dim))) for norm, project in pairs)
        return [states.to(v.dtype) for states in rotate(*both, *(angle[:, : of.head_dim] for angle in angles))]

    (q, k), (index_q, index_k) = queries_and_keys(module), queries_and_keys(indexer)
    cache = call.store(call.site, k, v)
    keys = call.store(call.site._replace(name="index keys"), index_k, indexer.head_dim)
    batch = call.step.queries(call.site.kind, q.device)
    choice = {"block_size": indexer.block_size, "groups": indexer.num_heads, "last_blocks": indexer.local_blocks}
    ids = pf.indexer.top_blocks(index_q, keys, batch, indexer.topk_blocks, score="max", **choice)
    blocks = pf.Blocks(ids.repeat_interleave(k.shape[1] // indexer.num_heads, 1), indexer.block_size)
    out = pf.attention(q, cache, call.plan_for_blocks(q, cache), scale=module.scaling, blocks=blocks)
    return module.o_proj(call.step.unpack(out.flatten(1))), None


FORWARDS: dict[str | None, Any] = {  # by the name of the module's class
    "DeepseekV32Attention": v32_forward,
    "DeepseekV4Attention": v4_forward,
    "Glm5NextTextAttention": glm_forward,
    "MiniMaxM3VLAttention": m3_forward,
    "Qwen4ExpTextAttention": qwen_forward,
}
