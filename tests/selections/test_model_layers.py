"""Layers that choose or weigh their keys, in chunks and decodes over paged caches, against transformers in one pass.

transformers' modules hold the weights, and do the projections, norms and RoPE. Every cache begins as NaN.
"""

import functools
import runpy

import pytest
import torch
from support import ROOT

import pagefold as pf

m3 = pytest.importorskip("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl")
qwen = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
glm = pytest.importorskip("transformers.models.glm5_next.modeling_glm5_next")
inkling = pytest.importorskip("transformers.models.inkling.modeling_inkling")

ENGINE = runpy.run_path(str(ROOT / "examples/deepseek_layer.py"))
PAGES, PAGE_SIZE, latent_cache = ENGINE["PAGES"], ENGINE["PAGE_SIZE"], ENGINE["latent_cache"]
LENGTH, WIDTH = 72, 32
# Chunks that end within blocks and on their edges, a decode beside a prompt, and then decodes across a page's edge.
ENDS = [(13, 0), (32, 7), (61, 30), (62, 62), *((end, end) for end in range(63, LENGTH + 1))]
POSITIONS = torch.arange(LENGTH)[None]
SHAPE = {"hidden_size": WIDTH, "num_attention_heads": 4, "num_hidden_layers": 1, "attn_implementation": "eager"}
GQA = SHAPE | {"num_key_value_heads": 2, "head_dim": 16}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}


def paged(like, heads, dim):
    return pf.Cache(*like.new_full((2, PAGES, PAGE_SIZE, heads, dim), torch.nan))


def by_head(rows, dim):
    return rows.unflatten(1, (-1, dim))


def additive_mask(window=LENGTH):
    distance = POSITIONS.T - POSITIONS
    return torch.where((distance >= 0) & (distance < window), 0.0, -torch.inf).expand(2, 1, -1, -1)


def rotated(rope, x, positions):
    """`[tokens, heads, dim]`. MiniMax-M3 rotates as Qwen does."""
    cos, sin = (part[0] for part in rope(x, positions[None]))
    return qwen.apply_rotary_pos_emb(x, cos=cos, sin=sin)


class Pools:
    """A key for each `ratio` tokens, under the layer's own page table."""

    def __init__(self, like, dim, ratio):
        self.state, self.keys, self.ratio = paged(like, 1, dim), latent_cache(like, PAGE_SIZE // ratio, dim), ratio

    def finished_by(self, step, keys, gates, bias=None):
        pf.append(self.state, keys[:, None], gates[:, None], step.slots)
        table, page_size = step.batch.page_table, PAGE_SIZE // self.ratio
        return pf.compress(self.state, step.batch, table, page_size, ratio=self.ratio, tokens=len(keys), bias=bias)

    def blocks(self, step, q, k, weights=None, tail=True):
        ids = pf.indexer.top_blocks(q, self.keys, step.batch, k, block_size=self.ratio, score="relu", weights=weights)
        return pf.Blocks(ids, self.ratio, tail=tail)


class MiniMaxM3:
    """Each KV head has its own blocks, which score as their best key."""

    @staticmethod
    def module(**settings):
        index = {"index_n_heads": 2, "index_head_dim": 16, "index_topk_blocks": 3, "layer_types": ["minimax_m3_sparse"]}
        return m3.MiniMaxM3VLAttention(m3.MiniMaxM3VLTextConfig(**GQA, **ROPE, **index, **settings), 0)

    def __init__(self, module):
        self.module, like = module, module.o_proj.weight
        self.rope = m3.MiniMaxM3VLRotaryEmbedding(module.config).to(like.device)
        self.cache, self.index_keys = paged(like, 2, 16), latent_cache(like, PAGE_SIZE, 16)

    def in_one_pass(self, hidden):
        return self.module(hidden, self.rope(hidden, POSITIONS), additive_mask())[0]

    def __call__(self, hidden, step, attend):
        module, indexer = self.module, self.module.indexer

        def queries_and_keys(of):
            pairs = (of.q_norm, of.q_proj), (of.k_norm, of.k_proj)
            return [rotated(self.rope, norm(by_head(project(hidden), 16)), step.positions) for norm, project in pairs]

        (q, k), (index_q, index_k) = queries_and_keys(module), queries_and_keys(indexer)
        pf.append(self.cache, k, by_head(module.v_proj(hidden), 16), step.slots)
        pf.append(self.index_keys, index_k, None, step.slots)
        choice = {"block_size": indexer.block_size, "groups": indexer.num_heads, "last_blocks": indexer.local_blocks}
        ids = pf.indexer.top_blocks(index_q, self.index_keys, step.batch, indexer.topk_blocks, score="max", **choice)
        out = attend(q, self.cache, pf.plan(q, self.cache, step.batch), blocks=pf.Blocks(ids, indexer.block_size))
        return module.o_proj(out.flatten(1))


class QwenFlashNext:
    """All heads share the blocks, whose keys are means, and the unfinished one."""

    @staticmethod
    def module():
        # With few heads, the ReLU would leave blocks tied at 0.
        index = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 12}
        config = qwen.Qwen4ExpTextConfig(**GQA, **ROPE, **index, indexer_compress_ratio=4)
        return qwen.Qwen4ExpTextAttention(config, 0)

    def __init__(self, module):
        self.module, like = module, module.o_proj.weight
        self.rope = qwen.Qwen4ExpTextRotaryEmbedding(module.config).to(like.device)
        self.cache, self.pools = paged(like, 2, 16), Pools(like, 16, module.indexer.compress_ratio)

    def in_one_pass(self, hidden):
        return self.module(hidden, self.rope(hidden, POSITIONS.expand(2, -1)), additive_mask())[0]

    def __call__(self, hidden, step, attend):
        module, indexer, rotate = self.module, self.module.indexer, functools.partial(rotated, self.rope)
        index = by_head(indexer.index_qk_proj(hidden), 16)
        means = self.pools.finished_by(step, index[:, -1], gates=torch.zeros_like(index[:, -1]))
        pooled = rotate(indexer.k_layernorm(means.values)[:, None], means.positions)
        pf.append(self.pools.keys, pooled, None, means.slots)
        blocks = self.pools.blocks(step, rotate(indexer.q_layernorm(index[:, :-1]), step.positions), indexer.block_topk)

        q, gate = by_head(module.q_proj(hidden), 32).chunk(2, 2)
        q, k = (
            rotate(x, step.positions) for x in (module.q_norm(q), module.k_norm(by_head(module.k_proj(hidden), 16)))
        )
        pf.append(self.cache, k, by_head(module.v_proj(hidden), 16), step.slots)
        out = attend(q, self.cache, pf.plan(q, self.cache, step.batch), blocks=blocks)
        return module.o_proj((out * gate.sigmoid()).flatten(1))


class GlmFlash:
    """Absorbed MLA without RoPE, over blocks whose keys are pooled by gates."""

    @staticmethod
    def module(**settings):
        widths = {"q_lora_rank": 16, "kv_lora_rank": 24, "qk_nope_head_dim": 16, "v_head_dim": 8}
        index = {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 16, "layer_types": ["indexed_attention"]}
        config = glm.Glm5NextTextConfig(**SHAPE, **widths, **index, **settings, num_key_value_heads=4)
        return glm.Glm5NextTextAttention(config, 0)

    def __init__(self, module):
        self.module, up = module, module.kv_b_proj.weight
        self.latents, self.pools = latent_cache(up, PAGE_SIZE, 24), Pools(up, 16, module.indexer.index_kpool)
        self.key_up, self.value_up = up.unflatten(0, (module.num_heads, -1)).split([16, 8], 1)

    def in_one_pass(self, hidden):
        return self.module(hidden, torch.ones(2, LENGTH, dtype=torch.bool))[0]

    def __call__(self, hidden, step, attend):
        module, indexer = self.module, self.module.indexer
        low_rank, gates = module.q_a_layernorm(module.q_a_proj(hidden)), hidden @ indexer.index_kpool_compress_gate.T
        new = self.pools.finished_by(step, indexer.k_norm(indexer.wk(hidden)), gates, indexer.index_kpool_compress_ape)
        pf.append(self.pools.keys, new.values[:, None], None, new.slots)
        index_q, k = by_head(indexer.wq_b(low_rank), 16), indexer.index_topk // indexer.index_kpool
        blocks = self.pools.blocks(
            step, index_q, k, indexer.weights_proj(hidden), indexer.index_kpool_always_select_tail
        )

        pf.append(self.latents, module.kv_a_layernorm(module.kv_a_proj_with_mqa(hidden))[:, None], None, step.slots)
        q = torch.einsum("thd,hdr->thr", by_head(module.q_b_proj(low_rank), 16), self.key_up)
        out = attend(q, self.latents, pf.plan(q, self.latents, step.batch), scale=module.scaling, blocks=blocks)
        return module.o_proj(torch.einsum("thr,hdr->thd", out, self.value_up).flatten(1))


class Inkling:
    """Each token and head has its own bias by distance. Keys and values first pass through a short convolution."""

    @staticmethod
    def module(**settings):
        local = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
        reach = {"sliding_window_size": 20, "rel_extent": 27, "d_rel": 4, "log_scaling_n_floor": 24}
        return inkling.InklingAttention(inkling.InklingTextConfig(**GQA, **local, **reach, **settings), 0)

    def __init__(self, module):
        self.module, like = module, module.o_proj.weight
        self.cache, self.unconvolved = paged(like, 2, 16), paged(like, 2, 16)

    def in_one_pass(self, hidden):
        return self.module(hidden, additive_mask(self.module.sliding_window or LENGTH))[0]

    def keys_and_values(self, hidden, step):
        module, taps = self.module, self.module.k_sconv.conv_kernel_size
        pf.append(self.unconvolved, by_head(module.k_proj(hidden), 16), by_head(module.v_proj(hidden), 16), step.slots)
        slots, lens = pf.indices.window_slots(
            step.batch, pf.Mask(window=taps), PAGE_SIZE, tokens=len(hidden), width=taps
        )
        k, v = (rows.view(len(hidden), taps, -1) for rows in pf.read(self.unconvolved, slots.flatten()))
        own = torch.arange(len(hidden), device=hidden.device), lens - 1
        return module.k_norm(by_head(module.k_sconv(k)[own], 16)), by_head(module.v_sconv(v)[own], 16)

    def __call__(self, hidden, step, attend):
        module, config = self.module, self.module.config
        pf.append(self.cache, *self.keys_and_values(hidden, step), step.slots)
        q = module.q_norm(by_head(module.q_proj(hidden), 16))
        logits = by_head(module.r_proj(hidden), config.d_rel) @ module.rel_logits_proj.proj
        if not module.is_sliding:
            growth = ((step.positions + 1) / config.log_scaling_n_floor).clamp(min=1).log()
            q, logits = (each * (1 + config.log_scaling_alpha * growth)[:, None, None] for each in (q, logits))
        plan = pf.plan(q, self.cache, step.batch, pf.Mask(window=module.sliding_window))
        out = attend(q, self.cache, plan, scale=module.scaling, bias=pf.Bias(logits, "distance"))
        return module.o_proj(out.flatten(1))


LAYERS = {
    "minimax-m3": (MiniMaxM3, {"index_block_size": 8}),
    "minimax-m3-two-local-blocks": (MiniMaxM3, {"index_block_size": 6, "index_local_blocks": 2}),
    "qwen3.8-flash-next": (QwenFlashNext, {}),
    "glm-5.3-flash": (GlmFlash, {"index_kpool": 4}),
    "glm-5.3-flash-pools-of-8": (GlmFlash, {"index_kpool": 8}),
    "inkling-window": (Inkling, {"layer_types": ["hybrid_sliding"]}),
    "inkling-full": (Inkling, {"layer_types": ["hybrid"]}),
}


def plain_attention(*arguments, blocks=None, bias=None, **options):
    return pf.attention(*arguments, **options)


@pytest.mark.parametrize(("kind", "settings"), LAYERS.values(), ids=LAYERS)
def test_a_layer_matches_transformers(device, kind, settings):
    torch.manual_seed(0)
    module, hidden = kind.module(**settings).requires_grad_(False), torch.randn(2, LENGTH, WIDTH)
    for parameter in module.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
    expected = kind(module).in_one_pass(hidden)
    tolerance = 2e-5 * expected.abs().max().item()

    def served(attend):
        layer = functools.partial(kind(module.to(device)), attend=attend)
        return ENGINE["serve"](layer, hidden.to(device), ENDS, None).cpu()

    torch.testing.assert_close(served(pf.attention), expected, rtol=0, atol=tolerance)
    # The choice or the bias matters to every token of the later chunks, and to every decode.
    assert (served(plain_attention) - expected)[:, 32:].abs().amax(2).min() > 100 * tolerance
