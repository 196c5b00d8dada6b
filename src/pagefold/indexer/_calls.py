"""The indexer's public calls, with every check that the host can make."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.validate import FLOAT_DTYPES, INDEX_DTYPES
from pagefold._torch import tracing
from pagefold._torch.tracing import traced
from pagefold.indexer import _run
from pagefold.indexer._entries import paged_table, table_of

_MOST_HEADS = _WIDEST_HEAD = 128  # a token's queries stay in a GPU's shared memory


class Picks(NamedTuple):
    """int32. Rows are left-packed and padded with -1."""

    slots: Tensor  # [tokens, k], in any cache that is paged as the indexer's is
    lens: Tensor  # [tokens]
    entries: Tensor  # [tokens, k]: the same picks, by their numbers in the request
    blocks: Tensor | None  # [tokens, keep_blocks]


def top_k(
    q: Tensor,
    weights: Tensor,
    cache: Cache,
    batch: Batch,
    k: int,
    *,
    ratio: int = 1,
    block_size: int | None = None,
    keep_blocks: int | None = None,
    within: Tensor | None = None,
    fp8_arithmetic: bool = False,
) -> Picks:
    """The `k` entries with the best `scores` for each token, in rising order, or all that it sees if they are fewer.

    Of equal scores the earlier entry wins, and NaN beats every number. Working memory does not grow with the tokens.

    Args:
        q, weights, cache, batch, ratio, fp8_arithmetic: As for `scores`.
        k: Columns of the result.
        block_size: Entries in a block, for either of the next two.
        keep_blocks: Also return this many `blocks`: the token's newest, and those with the best single scores.
        within: `[tokens, blocks]`, such as an earlier layer's `blocks`. Only their entries are scored and picked, in
            the order of the row. -1 is skipped, and a repeated block may be picked twice.
    """
    table, ratio = _check("top_k", q, weights, cache, batch, ratio)
    tokens, k = q.shape[0], validate.integer("k", k, 1, MAX_LENGTH)
    if keep_blocks is not None and within is not None:
        raise ValueError(f"keep_blocks={keep_blocks} with within: a layer picks blocks or uses them, so pass one")
    if (block_size is None) != (keep_blocks is None and within is None):
        raise ValueError(f"block_size={block_size}: pass it together with keep_blocks or within, or none of them")
    block_size = 1 if block_size is None else validate.integer("block_size", block_size, 1, MAX_LENGTH)
    if within is not None:
        validate.tensor("within", within, INDEX_DTYPES, ("tokens", "blocks"))
        validate.shape("within", within, (tokens, within.shape[1]), "one row for each token of q")
        validate.on_device("within", within, table.device, "the batch")
        validate.integer("within's columns times block_size", within.shape[1] * block_size, 1, MAX_LENGTH)
    blocks = None
    if keep_blocks is not None:
        blocks = _indices(table, tokens, validate.integer("keep_blocks", keep_blocks, 1, MAX_LENGTH))

    picks = Picks(_indices(table, tokens, k), _indices(table, tokens), _indices(table, tokens, k), blocks)
    step = (q, weights, batch.query_offsets, batch.seq_lens, table)
    is_traced = traced(cache._k, *step, q if within is None else within)
    queries = _run.Queries(cache._pool_for(is_traced), *step, ratio, bool(fp8_arithmetic))
    call = _run.TopKCall(queries, block_size, within, *picks)
    (_run.top_k_operator if is_traced else _run.top_k)(call)
    return picks


def scores(
    q: Tensor, weights: Tensor, cache: Cache, batch: Batch, *, width: int, ratio: int = 1, fp8_arithmetic: bool = False
) -> Tensor:
    """float32 `[tokens, width]`: the sum over heads of `weight * max(q . key, 0)`, or -inf for an unseen entry.

    The token at position `p` sees the first `(p + 1) // ratio` entries of its request. Padding sees none.

    Args:
        q: `[tokens, heads, dim]` in the dtype of the cache. A quantised cache takes any float dtype, and float8_e4m3fn.
        weights: `[tokens, heads]`, of either sign. They carry any scale: the model's, and that of an FP8 `q`.
        cache: One key for each entry: `Cache.latent(keys, dim)`, or `Cache.packed` as "fp8_132" or "mxfp4_68".
        batch: The requests. Lengths count tokens, and the table holds the pages of `cache`.
        width: Columns of the result: at least as many as any request has entries.
        ratio: Tokens for each entry.
        fp8_arithmetic: Lets Hopper multiply an e4m3 `q` and e4m3 keys on its FP8 tensor cores, which are faster but
            sum `q . key` with about 14 bits. Other devices and dtypes ignore it.
    """
    table, ratio = _check("scores", q, weights, cache, batch, ratio)
    out = q.new_full((q.shape[0], validate.integer("width", width, 0, MAX_LENGTH)), -torch.inf, dtype=torch.float32)
    step = (q, weights, batch.query_offsets, batch.seq_lens, table)
    is_traced = traced(cache._k, *step)
    call = _run.ScoresCall(_run.Queries(cache._pool_for(is_traced), *step, ratio, bool(fp8_arithmetic)), out)
    (_run.scores_operator if is_traced else _run.scores)(call)
    return out


@tracing.outside_graphs
def all_entries(batch: Batch, page_size: int, *, ratio: int, tokens: int, width: int) -> Picks:
    """Picks every entry that a token sees, for layers without an indexer. One call serves all that share the table.

    Args:
        batch, ratio, width: As for `scores`.
        page_size: Entries in a page.
        tokens: Rows of the result. Those past `query_offsets[-1]` are empty.
    """
    table = table_of("all_entries", batch)
    page_size = validate.integer("page_size", page_size, 1, MAX_LENGTH)
    ratio = validate.integer("ratio", ratio, 1, MAX_LENGTH)
    shape = validate.integer("tokens", tokens, 0, MAX_LENGTH), validate.integer("width", width, 0, MAX_LENGTH)
    picks = Picks(_indices(table, *shape), _indices(table, shape[0]), _indices(table, *shape), None)
    _run.all_entries(batch.query_offsets, batch.seq_lens, table, page_size, ratio, *picks[:3])
    return picks


def _indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _check(call: str, q: Tensor, weights: Tensor, cache: Cache, batch: Batch, ratio: int) -> tuple[Tensor, int]:
    """The table and the ratio."""
    table, pool = paged_table(call, "cache", cache, batch), cache._pool
    dtypes = (pool.k.dtype,) if pool.k.dtype in FLOAT_DTYPES else (*FLOAT_DTYPES, torch.float8_e4m3fn)
    validate.tensor("q", q, dtypes, ("tokens", "heads", "dim"))
    (tokens, heads, dim), keys = q.shape, pool.geometry(q)
    if keys.kv_heads != 1 or keys.key_dim != dim:
        raise ValueError(f"q has head size {dim} but cache is {cache}: pass one with a single head of that size")
    if not 1 <= heads <= _MOST_HEADS or dim > _WIDEST_HEAD:
        raise ValueError(f"q has shape {list(q.shape)}: pass 1 to {_MOST_HEADS} heads of at most {_WIDEST_HEAD}")
    validate.tensor("weights", weights, FLOAT_DTYPES)
    validate.shape("weights", weights, (tokens, heads), "one for each head of q")
    validate.on_device("q", q, table.device, "the batch")
    validate.on_device("weights", weights, table.device, "the batch")
    validate.no_gradient(q=q, weights=weights, **cache._given)
    return table, validate.integer("ratio", ratio, 1, MAX_LENGTH)
