"""The calls of vLLM's build, as `vllm.vllm_flash_attn` has them."""

from typing import Any

from torch import Tensor

from pagefold._core import validate
from pagefold.compat.flash_attn._keywords import Given, WindowSize, attend, flag, served_by, version_of
from pagefold.compat.flash_attn._slashes import sparse_attn_func, sparse_attn_varlen_func
from pagefold.compat.flash_attn._v2 import flash_attn_with_kvcache
from pagefold.compat.flash_attn.v3 import get_scheduler_metadata

__all__ = [
    "compile_flash_attn_varlen_func_from_specs",
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "is_fa_version_supported",
    "sparse_attn_func",
    "sparse_attn_varlen_func",
]


def _serve(given: Given) -> Any:
    tokens_first = given.get("q_v") is not None and version_of("fa_version", given["fa_version"]) == 4
    flag(given, "return_attn_probs")  # which returns nothing in this build
    out, lse = attend(given, flag(given, "return_softmax_lse"), tokens_first=tokens_first)
    return out if lse is None else (out, lse)


@served_by(_serve)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Any = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    **others: Any,
) -> Any:
    """Returns `out`, or with `return_softmax_lse` also `lse [heads, tokens]`.

    With `fa_version=2` a row without keys has an LSE of +inf. With 4 and `q_v` the LSE is `[tokens, heads]`.
    """


def is_fa_version_supported(fa_version: int, device: Any = None) -> bool:
    return fa_version_unsupported_reason(fa_version) is None


def fa_version_unsupported_reason(fa_version: int, device: Any = None) -> str | None:
    """None, since the same kernels serve every version."""
    validate.integer("fa_version", fa_version, 2, 4)
    return None


def compile_flash_attn_varlen_func_from_specs(**specs: Any) -> None:
    """A hint, and not followed: kernels compile at their first call."""
