"""The attention layers of DeepSeek-V4 and V3.2 on paged caches: append, compress, index, attend.

Modules of transformers hold the weights, and do the projections and norms. To keep this short, one page table
serves all of a layer's caches: a page holds `PAGE_SIZE` tokens, or the entries that stand for them.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import DeepseekV4Config, DeepseekV32Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb as rotate
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

import pagefold as pf

PAGES, PAGE_SIZE, MAX_IMAGE_TOKENS = 16, 16, 12


class Step:
    """What an engine knows of a step: each request's new positions, its pages, and its image (half-open)."""

    def __init__(self, chunks: Sequence[range], table: Tensor, images: Tensor | None = None) -> None:
        offsets = table.new_tensor([0, *itertools.accumulate(map(len, chunks))])
        seq_lens = table.new_tensor([chunk.stop for chunk in chunks])
        self.batch = pf.Batch(offsets, seq_lens, table)  # entries are seen causally, even inside an image
        self.window_batch = pf.Batch(offsets, seq_lens, table, spans=images)
        tokens = sum(map(len, chunks))
        self.positions = pf.indices.positions(self.batch, tokens=tokens)
        self.slots = pf.indices.slots(self.batch, PAGE_SIZE, tokens=tokens)


def latent_cache(like: Tensor, page_size: int, dim: int, v_dim: int | None = None) -> pf.Cache:
    """At the real models' widths, `Cache.packed` can stand here. NaN shows that no unwritten slot is read."""
    return pf.Cache.latent(like.new_full((PAGES, page_size, dim), torch.nan), v_dim or dim)


def angles(rope: nn.Module, like: Tensor, *layer_type: str) -> list[Tensor]:
    """The cosines and the sines of every position."""
    return [part[0] for part in rope(like, torch.arange(PAGES * PAGE_SIZE, device=like.device)[None], *layer_type)]


class Compressor:
    """Keeps a cache of entries up to date. A V4 layer has one, and its indexer has another."""

    def __init__(self, module: nn.Module) -> None:
        self.module, bias, dim = module, module.position_bias, module.head_dim
        self.ratio, self.page_size = module.compress_rate, PAGE_SIZE // module.compress_rate
        self.state = pf.Cache(*bias.new_full((2, PAGES, PAGE_SIZE, bias.shape[1] // dim, dim), torch.nan))
        self.entries = latent_cache(bias, self.page_size, dim)
        self.cos_sin = torch.cat(angles(module.rotary_emb, bias, "compress"), 1)

    def update(self, hidden: Tensor, step: Step) -> None:
        module, batch = self.module, step.batch
        values = module.kv_proj(hidden).unflatten(1, (-1, module.head_dim))  # two heads where entries overlap
        pf.append(self.state, values, module.gate_proj(hidden).view_as(values), step.slots)
        sizes = {"ratio": self.ratio, "tokens": len(hidden)}
        new = pf.compress(self.state, batch, batch.page_table, self.page_size, bias=module.position_bias, **sizes)
        entries = module.kv_norm(new.values.to(hidden.dtype))[:, None]
        rotary = pf.Rotary(self.cos_sin, new.positions, interleaved=True, last=True)
        pf.append(self.entries, entries, None, new.slots, rotary=rotary)


class V4Layer:
    """One softmax over a window of tokens, and over compressed entries: the indexer's picks, all of them, or none."""

    def __init__(self, module: v4.DeepseekV4Attention) -> None:
        self.module, self.rope = module, v4.DeepseekV4RotaryEmbedding(module.config).to(module.sinks.device)
        self.cos_sin = torch.cat(angles(self.rope, module.kv_proj.weight, module.rope_layer_type), 1)
        self.window = latent_cache(module.kv_proj.weight, PAGE_SIZE, module.head_dim)
        self.mask = pf.Mask(window=module.sliding_window, span_reach=(MAX_IMAGE_TOKENS - 1, MAX_IMAGE_TOKENS))
        self.compressor = module.compressor and Compressor(module.compressor)
        self.indexer = Compressor(module.compressor.indexer) if hasattr(module.compressor, "indexer") else None

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        module, rotary = self.module, pf.Rotary(self.cos_sin, step.positions, interleaved=True, last=True)
        cos, sin = self.cos_sin[step.positions].chunk(2, 1)  # for what no `append` rotates
        low_rank = module.q_a_norm(module.q_a_proj(hidden))
        q = module.q_b_norm(module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1)))
        pf.append(self.window, module.kv_norm(module.kv_proj(hidden))[:, None], None, step.slots, rotary=rotary, q=q)
        plan = pf.plan(q, self.window, step.window_batch, self.mask)  # an engine would share it among layers
        selections = [(self.window, plan)]

        if compressor := self.compressor:
            compressor.update(hidden, step)
            if self.indexer:
                self.indexer.update(hidden, step)
                indexer, keys = self.indexer.module, self.indexer.entries
                index_q = rotate(indexer.q_b_proj(low_rank).unflatten(1, (indexer.num_heads, -1)), cos, sin)
                weights = indexer.scorer.weights_proj(hidden)  # a positive scale would change no pick
                picks = pf.indexer.top_k(index_q, weights, keys, step.batch, indexer.index_topk, ratio=compressor.ratio)
            else:
                sizes = {"tokens": len(hidden), "width": step.batch.page_table.shape[1] * compressor.page_size}
                picks = pf.indexer.all_entries(step.batch, compressor.page_size, ratio=compressor.ratio, **sizes)
            selections.append(pf.Selection(compressor.entries, picks.slots, picks.lens))

        out = pf.sparse_attention(q, *selections, scale=module.scaling, sink_logits=module.sinks)
        groups = rotate(out, cos, -sin).flatten(1).unflatten(1, (module.config.o_groups, -1))  # values carry RoPE too
        return module.o_b_proj(module.o_a_proj(groups).flatten(1))


class V32Layer:
    """Absorbed MLA over the tokens that the indexer picks."""

    def __init__(self, module: v32.DeepseekV32Attention) -> None:
        weight, rank = module.kv_b_proj.weight, module.kv_lora_rank
        self.module, self.rope = module, v32.DeepseekV32RotaryEmbedding(module.config).to(weight.device)
        self.cos_sin = torch.cat([part.chunk(2, 1)[0] for part in angles(self.rope, weight)], 1)  # each comes twice
        self.latents = latent_cache(weight, PAGE_SIZE, rank + module.qk_rope_head_dim, rank)
        self.index_keys = latent_cache(weight, PAGE_SIZE, module.indexer.head_dim)
        widths = [module.qk_nope_head_dim, module.v_head_dim]
        self.key_up, self.value_up = weight.unflatten(0, (module.num_heads, -1)).split(widths, 1)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        module, indexer, rope_dim = self.module, self.module.indexer, self.module.qk_rope_head_dim
        low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
        q = module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1))
        kv = module.kv_a_proj_with_mqa(hidden)[:, None]
        kv[..., :-rope_dim] = module.kv_a_layernorm(kv[..., :-rope_dim])
        rotary = pf.Rotary(self.cos_sin, step.positions, interleaved=True, last=True)
        pf.append(self.latents, kv, None, step.slots, rotary=rotary, q=q)

        index_q = indexer.wq_b(low_rank).unflatten(1, (indexer.n_heads, -1))
        index_k = indexer.k_norm(indexer.wk(hidden))[:, None]
        pf.append(self.index_keys, index_k, None, step.slots, rotary=pf.Rotary(self.cos_sin, step.positions), q=index_q)
        picks = pf.indexer.top_k(index_q, indexer.weights_proj(hidden), self.index_keys, step.batch, indexer.index_topk)

        absorbed = torch.cat([torch.einsum("thd,hdr->thr", q[..., :-rope_dim], self.key_up), q[..., -rope_dim:]], -1)
        out = pf.sparse_attention(absorbed, pf.Selection(self.latents, picks.slots, picks.lens), scale=module.scaling)
        return module.o_proj(torch.einsum("thr,hdr->thd", out, self.value_up).flatten(1))


def tiny_layers(device: str) -> dict[str, V4Layer | V32Layer]:
    """One of each kind, with random weights."""
    shared = {"hidden_size": 32, "num_attention_heads": 4, "q_lora_rank": 16, "attn_implementation": "eager"}
    shared |= {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 5}
    kinds = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    shape = {"head_dim": 32, "partial_rotary_factor": 0.25, "sliding_window": 6, "o_groups": 2, "o_lora_rank": 8}
    layout = {"num_hidden_layers": 3, "layer_types": kinds, "compress_rates": {kinds[1]: 4, kinds[2]: 8}}
    config = DeepseekV4Config(**shared, **shape, **layout)
    modules = {f"V4 {kind}": v4.DeepseekV4Attention(config, index) for index, kind in enumerate(kinds)}
    shape = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
    modules["V3.2"] = v32.DeepseekV32Attention(DeepseekV32Config(**shared, **shape, num_key_value_heads=4), 0)
    for module in modules.values():
        for parameter in module.requires_grad_(False).to(device).parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 1)
    return {name: (V32Layer if name == "V3.2" else V4Layer)(module) for name, module in modules.items()}


def serve(layer: V4Layer | V32Layer, hidden: Tensor, ends: Sequence[Sequence[int]], images: Tensor | None) -> Tensor:
    """Runs `hidden [requests, length, width]` in steps. After step `i`, request `r` has `ends[i][r]` tokens.

    An image lies within one step's chunk, since its tokens see each other.
    """
    table, out = torch.randperm(PAGES, device=hidden.device).view(len(hidden), -1), torch.zeros_like(hidden)
    for before, after in itertools.pairwise([[0] * len(hidden), *ends]):
        chunks = list(map(range, before, after))
        new = [request for request, chunk in enumerate(chunks) for _ in chunk], list(itertools.chain(*chunks))
        out[new] = layer(hidden[new], Step(chunks, table, images))
    return out


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden = torch.randn(2, 48, 32, device=device)
    images = torch.tensor([[[15, 26]], [[0, 0]]], device=device)  # request 0 has one, in its second chunk
    ends = [(13, 0), (30, 7), (45, 29), (46, 46), (47, 47), (48, 48)]  # chunks of prompts, and then decodes
    for name, layer in tiny_layers(device).items():
        out = serve(layer, hidden, ends, None if name == "V3.2" else images)
        print(f"{name}: {len(ends)} steps gave {list(out.shape)}, with a norm of {out.norm():.3f}")
