"""Compiling a layer's kernels before the first request."""

from dataclasses import replace

import torch
from torch import Tensor

from pagefold._contract.limits import MAX_LENGTH, SHARING_KEYS
from pagefold._core import validate
from pagefold._core.append import append
from pagefold._core.attention import attention
from pagefold._core.batch import Batch
from pagefold._core.bias import Bias
from pagefold._core.blocks import Blocks
from pagefold._core.cache import Cache
from pagefold._core.mask import CAUSAL
from pagefold._core.plan import check_batch, geometry_of, plan
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch import tracing

_TOKENS = 256  # more than a decode tile holds
_DRAFT_ROWS = 32  # of tokens by a group's heads: more than a decode tile has, and no more than one for drafts


@tracing.outside_graphs
def warm_up(
    q: Tensor,
    cache: Cache,
    batch: Batch,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    blocks: Blocks | None = None,
    bias: Bias | None = None,
) -> None:
    """Compiles and loads the kernels that `plan`, `append` and `attention` need for such a layer, at any lengths.

    It runs steps of nothing but padding, so the cache is neither read nor written.

    Args:
        q: `[tokens, heads, dim]`. Only its heads, width and dtype are read, so a meta tensor will do.
        cache: One layer's, on its device.
        batch: Any with the dtypes and the optional tensors that steps will have. Its values are not read.
        scale: As for `attention`.
        softcap: Likewise.
        alibi_slopes: Likewise.
        blocks: Any like those of steps, for any number of tokens. Its ids are not read.
        bias: Likewise.
    """
    geometry, device = geometry_of(q, cache), cache._k.device
    check_batch(batch, cache, CAUSAL)

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=q.dtype, device=device)

    queries = zeros(_TOKENS, *q.shape[1:])
    if blocks is not None:
        validate.instance("blocks", blocks, Blocks)
        blocks = replace(blocks, ids=_for_tokens(blocks.ids, device))
    if bias is not None:
        validate.instance("bias", bias, Bias)
        bias = replace(bias, values=_for_tokens(bias.values, device))
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.ndim == 2:
        alibi_slopes = alibi_slopes.new_zeros((_TOKENS, alibi_slopes.shape[1]))
    # The hints give the kernels of decode steps, those of drafts, and all the rest. Two requests might share a prefix.
    drafts = max(2, _DRAFT_ROWS * geometry.kv_heads // geometry.heads)
    for requests, longest in ((1, 1), (1, drafts), (2, MAX_LENGTH)):
        step = plan(queries, cache, _idle(batch, requests, geometry.page_size or 1), max_query_len=longest)
        attention(
            queries, cache, step, scale=scale, softcap=softcap, alibi_slopes=alibi_slopes, blocks=blocks, bias=bias
        )
    k, v = (zeros(2, geometry.kv_heads, width) for width in (geometry.key_dim, geometry.value_dim))
    for dtype in INDEX_DTYPES:
        append(cache, k, None if geometry.latent else v, torch.full((2,), -1, dtype=dtype, device=device))


def _idle(like: Batch, requests: int, page_size: int) -> Batch:
    def zeros(name: str, value: Tensor) -> Tensor:
        if name == "page_table":
            return value.new_zeros((requests, -(-SHARING_KEYS // page_size)))
        return value.new_zeros((requests + name.endswith("offsets"), *value.shape[1:]))

    tensors = {name: zeros(name, value) for name, value in vars(like).items() if isinstance(value, Tensor)}
    return Batch(**tensors, shard=like.shard)


def _for_tokens(like: Tensor, device: torch.device) -> Tensor:
    return like.new_zeros(like.shape[1:], device=device).expand(_TOKENS, -1, -1)
