"""The calls of SGLang's build, as `sgl_kernel.flash_attn` and `sglang.kernels.ops.attention` have them."""

from typing import Any

from torch import Tensor

from pagefold.compat.flash_attn._keywords import (
    Given,
    WindowSize,
    attend,
    flag,
    served_by,
    version_of,
    with_no_partials,
)
from pagefold.compat.flash_attn.v3 import get_scheduler_metadata

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata"]


def _serve(given: Given) -> Any:
    fourth = version_of("ver", given["ver"], 3) == 4
    tokens_first = fourth and given.get("qv") is not None
    out, lse = attend(given, flag(given, "return_softmax_lse"), tokens_first=tokens_first)
    return out if lse is None else (out, lse) if fourth else with_no_partials(out, lse)


@served_by(_serve)
def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    sfq: Tensor | None = None,
    sfk: Tensor | None = None,
    sfv: Tensor | None = None,
    rel_bias: Tensor | None = None,
    rel_bias_prep_cache: Any = None,
    ver: int = 3,
    out: Tensor | None = None,
    mask_mod: Any = None,
    **others: Any,
) -> Any:
    """Returns `out`, or with `return_softmax_lse` also the LSE, and then with `ver=3` two empty tensors."""


@served_by(_serve)
def flash_attn_with_kvcache(
    q: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    sfq: Tensor | None = None,
    sfk: Tensor | None = None,
    sfv: Tensor | None = None,
    rel_bias: Tensor | None = None,
    rel_bias_prep_cache: Any = None,
    ver: int = 3,
    out: Tensor | None = None,
    max_seqlen_k: int | None = None,
    mask_mod: Any = None,
    rel_bias_presheared: bool = False,
    **others: Any,
) -> Any:
    """Returns what `flash_attn_varlen_func` does."""
