"""Tiny random checkpoints of DeepSeek-V4 and V4.1, and what they should compute.

V4's answer is transformers'. It has no V4.1, which is written out here with dense masks. Both round what vLLM caches.
"""

import json
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional

HIDDEN, HEADS, RANK, STREAMS, EXPERTS, INDEX_HEADS, WINDOW = 128, 8, 64, 4, 4, 32, 32
COMMON = {
    "vocab_size": 128,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": RANK,
    "o_lora_rank": RANK,
    "o_groups": 2,
    "sliding_window": WINDOW,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": 128,
    "index_topk": 32,
    "moe_intermediate_size": HIDDEN,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": EXPERTS,  # so that no rounding changes the choice
    "n_shared_experts": 1,
    "num_hash_layers": 0,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "swiglu_limit": 10.0,
    "hc_mult": STREAMS,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 3,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "dspark_target_layer_ids": [2],
    "dspark_markov_rank": HIDDEN,
    "n_mtp_layers": 1,
    "dspark_noise_token_id": 0,
    "enable_confidence_head": False,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
V4 = COMMON | {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "compress_ratios": [0, 4, 128]}
# Layers 1 and 2 share entries of two tokens, and their picks. Layer 3 picks blocks, within which layer 4 picks.
V41 = COMMON | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "compress_ratios": [0, 2, 2, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 8,
    "candidate_block_size": 8,
}


def save_checkpoint(path, config, drafter=None):
    """The weights have DeepSeek's names, and are exact in bfloat16. A `drafter` is "mtp" or "dspark"."""
    from safetensors.torch import save_file

    generator, weights, is_v4 = torch.Generator().manual_seed(0), {}, config["model_type"] == "deepseek_v4"

    def add(name, *shape, mean=0.0, spread=1.0):
        weights[name] = (mean + spread * torch.randn(shape, generator=generator)).bfloat16().float()

    def linear(name, rows, columns):
        add(name + ".weight", rows, columns, spread=columns**-0.5)

    def norm(name, size):
        add(name + ".weight", size, mean=1.0, spread=0.1)

    def mixer(name, rows, scales):
        add(name + "_fn", rows, STREAMS * HIDDEN, spread=0.03), add(name + "_base", rows), add(name + "_scale", scales)

    def compressor(name, ratio, dim):
        width = 2 * dim if ratio == 4 else dim
        linear(name + ".wkv", width, HIDDEN), norm(name + ".norm", dim)
        if ratio > 1:
            linear(name + ".wgate", width, HIDDEN)
        if is_v4:
            add(name + ".ape", ratio, width)

    (
        add("embed.weight", config["vocab_size"], HIDDEN),
        norm("norm", HIDDEN),
        linear("head", config["vocab_size"], HIDDEN),
    )
    if is_v4:
        mixer("hc_head", STREAMS, 1)
    else:
        weights |= {f"image_{mark}": torch.zeros(HIDDEN) for mark in ("start", "end", "newline")}
    for layer, ratio in enumerate(config["compress_ratios"]):
        attn, ffn = f"layers.{layer}.attn", f"layers.{layer}.ffn"
        for part in ("attn", "ffn"):
            norm(f"layers.{layer}.{part}_norm", HIDDEN), mixer(f"layers.{layer}.hc_{part}", STREAMS * (2 + STREAMS), 3)
        linear(attn + ".wq_a", RANK, HIDDEN), norm(attn + ".q_norm", RANK), linear(attn + ".wq_b", HEADS * 512, RANK)
        linear(attn + ".wkv", 512, HIDDEN), norm(attn + ".kv_norm", 512), add(attn + ".attn_sink", HEADS, mean=2)
        linear(attn + ".wo_a", 2 * RANK, HEADS * 256), linear(attn + ".wo_b", HIDDEN, 2 * RANK)
        linear(ffn + ".gate", EXPERTS, HIDDEN), add(ffn + ".gate.bias", EXPERTS)
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(EXPERTS))):
            for matrix in ("w1", "w2", "w3"):
                linear(f"{ffn}.{expert}.{matrix}", HIDDEN, HIDDEN)
        if ratio if is_v4 else layer in config["kv_source_layer_ids"]:
            compressor(attn + ".compressor", ratio, 512)
            if not is_v4:
                linear(attn + ".indexer.wk", 128, 512), norm(attn + ".indexer.k_norm", 128)
        if ratio == 4 if is_v4 else layer in config["index_source_layer_ids"]:
            linear(attn + ".indexer.wq_b", INDEX_HEADS * 128, RANK)
            linear(attn + ".indexer.weights_proj", INDEX_HEADS, HIDDEN)
            if is_v4:
                compressor(attn + ".indexer.compressor", 4, 128)
    if drafter:  # whose layer is like the first
        weights |= {f"mtp.0.{name[9:]}": each.clone() for name, each in weights.items() if name.startswith("layers.0.")}
        for name in ("norm", "enorm", "hnorm") if drafter == "mtp" else ("norm", "main_norm"):
            norm(f"mtp.0.{name}", HIDDEN)
        markov = "markov_head.markov_w1", "markov_head.markov_w2"
        for name in ("e_proj", "h_proj") if drafter == "mtp" else ("main_proj", *markov):
            linear(f"mtp.0.{name}", HIDDEN, HIDDEN)
        if is_v4:
            mixer("mtp.0.hc_head", STREAMS, 1)
    save_file(weights, path / "model.safetensors")
    layers = {"num_hidden_layers": len(config["compress_ratios"]), "num_nextn_predict_layers": int(bool(drafter))}
    (path / "config.json").write_text(json.dumps(config | layers))


def as_fp8(rows, group=128, least=1e-4 / 448):
    """Groups under a scale that is a power of two."""
    groups = rows.unflatten(-1, (-1, group)).float()
    scale = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=least).log2().ceil().exp2()
    return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2).to(rows.dtype)


def as_cached(rows, packed):
    """Keys of 512, or an indexer's keys and queries of 128."""
    if rows.shape[-1] == 128:
        return as_fp8(rows)
    return torch.cat([as_fp8(rows[..., :448], 64), rows[..., 448:]], -1) if packed else rows


def v4(path, dtype, packed=True, device="cpu", **changes):
    """A function from one request's tokens to its logits."""
    import transformers
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as source

    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, rotate = (
        transformers.DeepseekV4ForCausalLM.from_pretrained(path, **options, **changes).to(device),
        source.apply_rotary_pos_emb,
    )
    for each in model.parameters():  # it would keep its norms in float32, and then fail
        each.data = each.data.to(dtype)

    def rotated(rows, *tables):
        """All that is cached passes here last."""
        rows = rotate(rows, *tables)
        return rows if rows.shape[1] == HEADS else as_cached(rows, packed)

    def logits(ids, hit=0):
        with torch.no_grad(), mock.patch.object(source, "apply_rotary_pos_emb", rotated):
            return model(ids[None]).logits[0]

    return logits


def v41(path, dtype, packed=True, device="cpu", **changes):
    """As `v4`. After a prefix `hit`, vLLM keeps its entries, and computes its last window as if no keys came before."""
    from safetensors.torch import load_file

    config = SimpleNamespace(**json.loads((path / "config.json").read_text()) | changes)
    weights = {name: each.to(device, dtype) for name, each in load_file(path / "model.safetensors").items()}

    def logits(ids, hit=0):
        made = {}
        with torch.device(device):
            result = _V41(config, weights, packed, made, 0).run(ids)
            return _V41(config, weights, packed, made, hit).run(ids) if hit else result

    return logits


class _V41:
    def __init__(self, config, weights, packed, latents, hit):
        self.config, self.weights, self.packed, self.latents, self.hit = config, weights, packed, latents, hit

    def linear(self, name, x):
        return x @ self.weights[name + ".weight"].T

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[name + ".weight"], 1e-6)

    def run(self, ids):
        streams = self.weights["embed.weight"][ids, None].expand(-1, STREAMS, -1)
        x = streams[:, 0]
        for layer in range(self.config.num_hidden_layers):
            for part, sublayer in (("attn", self.attention), ("ffn", self.experts)):
                pre, post, mix = self.mixes(f"layers.{layer}.hc_{part}", streams)
                y = sublayer(layer, self.norm(f"layers.{layer}.{part}_norm", x))
                streams = post[..., None] * y[:, None] + mix.mT @ streams
                x = (pre[..., None] * streams).sum(1)  # a sublayer's input is mixed as the one before it says
        return self.linear("head", self.norm("norm", x))

    def mixes(self, name, streams):
        sizes, (matrix, base, scale) = (
            [STREAMS, STREAMS, STREAMS**2],
            (self.weights[name + each] for each in ("_fn", "_base", "_scale")),
        )
        raw = functional.rms_norm(streams.flatten(1), [STREAMS * HIDDEN], eps=1e-6) @ matrix.T
        pre, post, mix = (raw * scale.repeat_interleave(torch.tensor(sizes)) + base).split(sizes, 1)
        mix = mix.unflatten(1, (STREAMS, STREAMS)).softmax(2) + 1e-6
        for dim in [1] + [2, 1] * (self.config.hc_sinkhorn_iters - 1):
            mix = mix / (mix.sum(dim, keepdim=True) + 1e-6)
        return pre.sigmoid() + 1e-6, 2 * post.sigmoid(), mix

    def experts(self, layer, x):
        def expert(name):
            gate, up = self.linear(name + ".w1", x).clamp(max=10), self.linear(name + ".w3", x).clamp(-10, 10)
            return self.linear(name + ".w2", functional.silu(gate) * up)

        name = f"layers.{layer}.ffn"
        shares = functional.normalize(functional.softplus(self.linear(name + ".gate", x)).sqrt(), p=1)
        routed = sum(shares[:, [number]] * expert(f"{name}.experts.{number}") for number in range(EXPERTS))
        return routed + expert(name + ".shared_experts")

    def rotate(self, rows, step=1):
        """Row `i` of `[rows, heads, dim]` is at position `i * step`."""
        speeds = self.theta ** -(torch.arange(32, dtype=torch.float64) / 32)
        angles = (torch.arange(len(rows)) * step)[:, None, None] * speeds
        pairs = torch.view_as_complex(rows[..., -64:].double().unflatten(2, (32, 2)).contiguous())
        turned = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(2)
        return torch.cat([rows[..., :-64], turned.to(rows.dtype)], 2)

    def cached(self, rows, step=1):
        return as_cached(self.rotate(rows[:, None], step)[:, 0], self.packed)

    def attention(self, layer, x):
        name, ratio, config = f"layers.{layer}.attn", self.config.compress_ratios[layer], self.config
        self.theta, positions = config.compress_rope_theta if ratio else config.rope_theta, torch.arange(len(x))
        low_rank = self.norm(name + ".q_norm", self.linear(name + ".wq_a", x))
        q = self.rotate(self.linear(name + ".wq_b", low_rank).unflatten(1, (HEADS, 512)))
        keys, back = (
            self.cached(self.norm(name + ".kv_norm", self.linear(name + ".wkv", x))),
            positions[:, None] - positions,
        )
        seen = (back >= 0) & (back < WINDOW) & (positions >= self.hit - WINDOW)
        if layer in config.kv_source_layer_ids:
            self.compress(name, ratio, x)
        if layer in config.index_source_layer_ids:
            self.pick(layer, ratio, x, low_rank)
        if ratio:
            keys, seen = torch.cat([keys, self.entries]), torch.cat([seen, self.picked], 1)
        scores = (q @ keys.T / 512**0.5).masked_fill(~seen[:, None], -torch.inf)
        sinks = self.weights[name + ".attn_sink"].expand(len(x), -1)[..., None]
        out = self.rotate(torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ keys, -1)
        groups = torch.einsum(
            "tgi,goi->tgo", out.view(len(x), 2, -1), self.weights[name + ".wo_a.weight"].unflatten(0, (2, -1))
        )
        return self.linear(name + ".wo_b", groups.flatten(1))

    def compress(self, name, ratio, x):
        runs = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        shares = self.linear(name + ".compressor.wgate", runs).softmax(1) if ratio > 1 else 1
        latents = self.norm(name + ".compressor.norm", (shares * self.linear(name + ".compressor.wkv", runs)).sum(1))
        latents[: self.hit // ratio] = self.latents.setdefault(name, latents)[: self.hit // ratio].clone()
        self.entries = self.cached(latents, ratio)
        self.index_keys = self.cached(
            self.norm(name + ".indexer.k_norm", self.linear(name + ".indexer.wk", latents)), ratio
        )

    def pick(self, layer, ratio, x, low_rank):
        def best(scores, count):
            order = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            return (order < count) & (scores > -torch.inf)

        name, config, size = f"layers.{layer}.attn.indexer", self.config, self.config.candidate_block_size
        q = as_fp8(self.rotate(self.linear(name + ".wq_b", low_rank).unflatten(1, (INDEX_HEADS, 128))))
        products = (q.double() @ self.index_keys.double().T).relu()
        scores = (self.linear(name + ".weights_proj", x)[..., None] * products).sum(1)
        entries, counts = torch.arange(scores.shape[1]), torch.arange(1, len(x) + 1)[:, None] // ratio
        scores[entries >= counts] = -torch.inf
        if layer == config.candidate_source_layer_id:
            blocks = functional.max_pool1d(scores, size, ceil_mode=True).scatter(1, (counts - 1) // size, torch.inf)
            self.candidates = best(blocks, config.candidate_topk_blocks)[:, entries // size]
        elif layer > config.candidate_source_layer_id:
            scores[~self.candidates] = -torch.inf
        self.picked = best(scores, config.index_topk)
