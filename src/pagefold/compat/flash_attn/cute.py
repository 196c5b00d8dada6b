"""FlashAttention 4's calls, as `flash_attn.cute` has them. `None` opens a side of the window."""

from typing import Any

import torch
from torch import Tensor

from pagefold._core import validate
from pagefold.compat.flash_attn._combine import combine
from pagefold.compat.flash_attn._keywords import Given, WindowSize, attend, flag, served_by

__all__ = ["flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func", "get_scheduler_metadata"]


def _serve(given: Given) -> Any:
    v, qv = given["v"], given.get("qv")
    if given["k"] is v and isinstance(v, Tensor) and v.shape[-1:] == (512,):  # upstream's way to say MLA without RoPE
        given |= {"q": None, "qv": (qv := given["q"] if qv is None else qv)}
    inputs = given["q"], given["k"], v, qv, given.get("learnable_sink")
    with_lse = flag(given, "return_lse") or any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
    return attend(given, with_lse, signed=True, tokens_first=qv is not None)


@served_by(_serve)
def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """Returns `(out, lse)`. With `qv` the LSE has its tokens before its heads.

    It is None unless `return_lse` is set or, as upstream, an input has `requires_grad`.
    """


@served_by(_serve)
def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    **others: Any,
) -> Any:
    """Queries and keys each come as a batch, or beside their `cu_seqlens`. Returns what `flash_attn_func` does."""


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Also takes `[splits, tokens, heads, dim]`. It merges every row, so the three index tensors are only hints."""
    validate.flag("return_lse", return_lse)
    out, lse = combine(out_partial, lse_partial, out, out_dtype)
    return out, lse if return_lse else None


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """None, which the calls take: each plans for itself."""
