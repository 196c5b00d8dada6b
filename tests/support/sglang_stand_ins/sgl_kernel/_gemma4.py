"""The operators that SGLang's Gemma 4 looks up as it is imported. Without experts it calls only the first two."""

import torch


def _norm(rows, weight, eps):
    return torch.nn.functional.rms_norm(rows, rows.shape[-1:], weight, eps)


def _norm_heads(q, k, v, q_weight, k_weight, num_q_heads, num_kv_heads, head_dim, eps):
    for tokens, weight in ((q, q_weight), (k, k_weight), (v, None)):
        if tokens is not None:
            heads = tokens.unflatten(-1, (-1, head_dim))
            heads.copy_(_norm(heads, weight, eps))


OPERATORS = {
    "gemma_qkv_rmsnorm_cpu": _norm_heads,
    "gemma_rmsnorm_residual_scalar_cpu": lambda rows, weight, add, scale, eps: (_norm(rows, weight, eps) + add) * scale,
    "gemma_dual_rmsnorm_residual_scalar_cpu": None,
    "gemma4_fused_routing_cpu": None,
    "gemma_routing_post_topk_cpu": None,
}
