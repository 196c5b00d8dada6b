"""Small checkpoints, under vLLM's names, of the models that choose or weigh their keys, and their references.

Inkling, MiniMax-M3 and Qwen3.8-Flash-Next are transformers' models. GLM-5.3-Flash is its attention in a plain decoder,
which vLLM builds without hyper-connections. Step5, which transformers lacks, is written out.
"""

import json
import re
from types import SimpleNamespace

import torch
from support.compressed_models import as_fp8
from support.vllm_models import random_model
from torch import nn
from torch.nn import functional

INKLING, M3, QWEN = "InklingForCausalLM", "MiniMaxM3SparseForCausalLM", "Qwen4ExpForCausalLM"
STEP5, GLM = "Step5ForCausalLM", "Glm5NextForCausalLM"
FOLDERS = {INKLING: "inkling", M3: "minimax_m3_vl", QWEN: "qwen4_exp", STEP5: "llama", GLM: "glm5_next"}
EPS = 1e-5
_DENSE = {"mlp_layer_types": ["dense"] * 2}
# For two layers, with heads as wide as vLLM's kernels need. Those that choose keep 512 keys, or a few more.
SETTINGS = {
    # Its scores are scaled by 1 / 128, so only the relative logits spread them.
    INKLING: {"head_dim": 128, "swa_num_attention_heads": 8, "swa_num_key_value_heads": 4, "sliding_window_size": 256}
    | {"local_layer_ids": [0], "logits_mup_width_multiplier": 1.0, "rel_extent": 512, "log_scaling_n_floor": 256}
    | _DENSE,
    M3: {"num_attention_heads": 32, "head_dim": 128, "index_n_heads": 2, "index_topk_blocks": 4}
    | {"layer_types": ["full_attention", "minimax_m3_sparse"], "dense_intermediate_size": 512, **_DENSE}
    | {"rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.5}, "initializer_range": 0.03},
    QWEN: {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 512}
    | {"indexer_compress_ratio": 4, "layer_types": ["linear_attention", "indexed_attention"]}
    | {
        "num_attention_heads": 24,
        "head_dim": 256,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "output_gate_type": "sigmoid",
    }
    | {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25}},
    STEP5: {"num_attention_heads": 32, "num_attention_groups": 2, "head_dim": 192, "rope_theta": 1e4}
    | {"layer_types": ["sliding_attention", "full_attention"], "initializer_range": 0.03}
    | {"sparse_config": {"topk": 64, "sparse_indexer_num_heads": 8, "index_tp_size": 2}},
    GLM: {"index_topk": 512, "index_kpool": 4, "layer_types": ["indexed_attention"] * 2, **_DENSE},
}


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return functional.rms_norm(x, x.shape[-1:], self.weight, EPS)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Decoder(nn.Module):
    """Of pre-norm layers with those `attentions`, each from `[tokens, hidden]` to the same."""

    def __init__(self, config, attentions):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size

        def layer(attention):
            mlp = {
                "gate_proj": linear(width, inner),
                "up_proj": linear(width, inner),
                "down_proj": linear(inner, width),
            }
            norms = {name: Norm(width) for name in ("input_layernorm", "post_attention_layernorm")}
            return nn.ModuleDict({"self_attn": attention, "mlp": nn.ModuleDict(mlp), **norms})

        parts = {"embed_tokens": nn.Embedding(config.vocab_size, width), "norm": Norm(width)}
        self.model = nn.ModuleDict(parts | {"layers": nn.ModuleList(map(layer, attentions))})
        self.lm_head = linear(width, config.vocab_size)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(0, config.initializer_range)

    def forward(self, ids):
        x = self.model.embed_tokens(ids[0])
        for layer in self.model.layers:
            x = x + layer.self_attn(layer.input_layernorm(x))
            y = layer.post_attention_layernorm(x)
            x = x + layer.mlp.down_proj(functional.silu(layer.mlp.gate_proj(y)) * layer.mlp.up_proj(y))
        return SimpleNamespace(logits=self.lm_head(self.model.norm(x))[None])


def rotated(x, width, theta):
    """The first `width` elements of `[tokens, heads, dim]`."""
    steps = torch.arange(0, width, 2, device=x.device) / width
    angles = torch.arange(len(x), device=x.device)[:, None, None] * theta**-steps
    (first, second), cos, sin = x[..., :width].chunk(2, 2), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., width:]], 2)


class Step5Attention(nn.Module):
    def __init__(self, config, kind):
        super().__init__()
        self.config, self.is_sparse, width, dim = config, kind == "full_attention", config.hidden_size, config.head_dim
        heads, self.groups = config.num_attention_heads, config.num_attention_groups
        self.q_proj, self.g_proj, self.o_proj = (
            linear(width, heads * dim),
            linear(width, heads),
            linear(heads * dim, width),
        )
        self.k_proj, self.v_proj = linear(width, self.groups * dim), linear(width, self.groups * dim)
        self.q_norm, self.k_norm = Norm(dim), Norm(dim)
        if self.is_sparse:
            self.sparse_indexer_q, self.sparse_indexer_w = (
                linear(width, self.groups * 1024),
                linear(width, self.groups * 4),
            )
            self.sparse_indexer_k, self.sparse_indexer_z = linear(width, 256), linear(width, 256)
            self.sparse_indexer_q_norm, self.sparse_indexer_k_norm = Norm(256), nn.LayerNorm(256, EPS)
            self.ssmax_s = nn.Parameter(torch.zeros(heads))  # which nothing reads

    def chosen(self, x):
        """`[groups, tokens, keys]`: each token's own block of eight, and the best earlier ones."""
        theta, blocks, own = self.config.rope_theta, len(x) // 8, torch.arange(len(x), device=x.device) // 8
        q = rotated(self.sparse_indexer_q_norm(self.sparse_indexer_q(x).view(len(x), -1, 256)), 32, theta)
        k = rotated(self.sparse_indexer_k_norm(self.sparse_indexer_k(x))[:, None], 32, theta)
        k, gates = (each[: 8 * blocks].view(blocks, 8, 256).float() for each in (k, self.sparse_indexer_z(x)))
        q, pooled = (each.to(torch.float8_e4m3fn).float() for each in (q, (gates.softmax(1) * k).sum(1)))
        scores = ((q @ pooled.T).relu() * self.sparse_indexer_w(x)[..., None]).unflatten(1, (self.groups, 4)).sum(2)
        is_earlier = torch.arange(blocks + 1, device=x.device) < own[:, None, None]
        scores = functional.pad(scores, (0, 1)).where(is_earlier, -torch.inf)
        ranks = scores.argsort(dim=2, descending=True, stable=True).argsort(2)
        return (ranks < self.config.sparse_config["topk"])[..., own].transpose(0, 1) | (own == own[:, None])

    def forward(self, x):
        dim, positions = self.config.head_dim, torch.arange(len(x), device=x.device)
        q, k, v = (each(x).view(len(x), -1, dim) for each in (self.q_proj, self.k_proj, self.v_proj))
        q, k = (rotated(each, dim, self.config.rope_theta) for each in (self.q_norm(q), self.k_norm(k)))
        back, repeats = positions[:, None] - positions, q.shape[1] // self.groups
        seen = self.chosen(x).repeat_interleave(repeats, 0) if self.is_sparse else back < self.config.sliding_window
        q, k, v = (
            each.transpose(0, 1) for each in (q, k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1))
        )
        out = (q @ k.mT * dim**-0.5).where(seen & (back >= 0), -torch.inf).softmax(2) @ v
        return self.o_proj((out.transpose(0, 1) * self.g_proj(x).sigmoid()[..., None]).flatten(1))


def glm_attention(config, index):
    """transformers' layer, whose index queries and pooled keys are rounded as in vLLM: to FP8, in a Hadamard basis."""
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextAttention, Glm5NextTextIndexer

    def rounded(rows):
        basis = torch.ones(1, 1, device=rows.device)
        for _ in range(7):
            basis = torch.kron(basis, basis.new_tensor([[1, 1], [1, -1]]) / 2**0.5)
        return as_fp8((rows.unflatten(-1, (-1, 128)).float() @ basis).flatten(-2)).to(rows.dtype)

    class Indexer(Glm5NextTextIndexer):
        def get_pooled_states(self, packed_states):
            keys, *rest = super().get_pooled_states(packed_states)
            return rounded(keys), *rest

    class Attention(Glm5NextTextAttention):
        def forward(self, x):
            return super().forward(x[None], x.new_ones(1, len(x), dtype=torch.bool))[0][0]

    layer = Attention(config, index)
    layer.indexer = Indexer(config, index)
    layer.indexer.wq_b.register_forward_hook(lambda _, __, q: rounded(q))
    return layer


def _inkling(settings):
    model = random_model(INKLING, **settings)
    weights = model.state_dict()
    for name in [name for name in weights if name.endswith("gate_proj.weight")]:
        pair = weights.pop(name), weights.pop(name.replace("gate_proj", "up_proj"))
        weights[name.replace("gate_proj", "gate_up_proj")] = torch.stack(pair, 1).flatten(0, 1)
    names = {"q_proj": "wq_du", "k_proj": "wk_dv", "v_proj": "wv_dv", r"\br_proj": "wr_du", "o_proj": "wo_ud"}
    names |= {"self_attn": "attn", r"\.conv1d": "", "input_layernorm": "attn_norm"}
    names |= {"post_attention_layernorm": "mlp_norm", "embed_tokens.embed_norm": "embed_norm"}
    extras = {"q_bias": False, "o_bias": False, "use_embed_norm": True, "use_global_scale": True}
    return model, _renamed(weights, names), model.config.to_dict() | extras | {"final_logit_softcapping": None}


def _m3(settings):
    model = random_model("MiniMaxM3VLForCausalLM", **settings)
    return model, _renamed(model.state_dict(), {r"indexer\.": "index_"}), model.config.to_dict()


def _qwen(settings):
    model = random_model(QWEN, **settings)
    return model, model.state_dict(), model.config.to_dict()


def _step5(settings):
    config = SimpleNamespace(**settings)
    model = Decoder(config, [Step5Attention(config, kind) for kind in config.layer_types])
    extras = {"model_type": "step5", "zero_centered": True, "use_head_wise_attn_gate": True, "moe_layer_list": []}
    norms = {f"{name}.weight": each.weight - 1 for name, each in model.named_modules() if isinstance(each, Norm)}
    return model, model.state_dict() | norms, settings | extras | {"rms_norm_eps": EPS}


def _glm(settings):
    from transformers import Glm5NextTextConfig

    config = Glm5NextTextConfig(**settings, rms_norm_eps=EPS, attn_implementation="eager")
    model = Decoder(config, [glm_attention(config, index) for index in range(config.num_hidden_layers)])
    extras = {"mhc": False, "mla_use_nope": True, "indexer_rope_interleave": False, "num_nextn_predict_layers": 0}
    return model, model.state_dict(), config.to_dict() | extras


def _renamed(weights, names):
    for old, new in names.items():
        weights = {re.sub(old, new, name): weight for name, weight in weights.items()}
    return weights


def save_checkpoint(folder, architecture, settings):
    """Returns the reference in float32, with weights that bfloat16 holds exactly."""
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model, weights, config = {INKLING: _inkling, M3: _m3, QWEN: _qwen, STEP5: _step5, GLM: _glm}[architecture](settings)
    save_file({name: weight.bfloat16() for name, weight in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture], "dtype": "bfloat16"}))
    return with_weights_in(with_weights_in(model, torch.bfloat16), torch.float32).eval()


def with_weights_in(model, dtype):
    """`Module.to` would round RoPE's frequencies too."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model
