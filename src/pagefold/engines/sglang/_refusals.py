"""What the backend says when it cannot serve, and which layers it cannot."""

from typing import Any

from pagefold._contract.limits import MAX_KEY_DIM, MAX_VALUE_DIM


def refuse(present: dict[str, object]) -> None:
    """`present` names settings and features, each with whether it is there."""
    if causes := [cause for cause, there in present.items() if there]:
        raise ValueError(
            f"pagefold does not serve SGLang with {'; '.join(causes)}: change that, or choose another "
            "--attention-backend"
        )


def refuse_layer(layer: Any) -> None:
    """`layer` is a `RadixAttention`."""
    too_wide = layer.qk_head_dim > MAX_KEY_DIM or layer.v_head_dim > MAX_VALUE_DIM
    refuse(
        {
            "cross attention": layer.is_cross_attention,
            f"layers of attn_type={layer.attn_type.value}": layer.attn_type.value != "decoder",
            f"logit_capping_method={layer.logit_capping_method}": layer.logit_capping_method != "tanh",
            f"pos_encoding_mode={layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
            "Grok's xai_temperature_len": (layer.xai_temperature_len or 0) > 0,
            "window_anchor_at_start": layer.window_anchor_at_start,
            f"layers of out_dtype={layer.out_dtype}": layer.out_dtype is not None,
            f"heads of {layer.qk_head_dim}/{layer.v_head_dim}, past {MAX_KEY_DIM}/{MAX_VALUE_DIM}": too_wide,
        }
    )
