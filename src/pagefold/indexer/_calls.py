"""The indexer's public calls, with every check that the host can make."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.calls import INDEX_SCORES
from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.validate import FLOAT_DTYPES, INDEX_DTYPES
from pagefold._torch import tracing
from pagefold._torch.tracing import traced
from pagefold.indexer import _run
from pagefold.indexer._bounds import check_bounds
from pagefold.indexer._entries import paged_table, table_of

_MOST_HEADS, _WIDEST_HEAD = 128, 256  # a token's queries stay in a GPU's shared memory
_LARGEST_BLOCK = 2**16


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
    table, ratio = _check_entries("top_k", q, weights, cache, batch, ratio, fp8_arithmetic)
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
    queries = _run.Queries(cache._pool_for(is_traced), *step, ratio, fp8_arithmetic)
    call = _run.TopKCall(queries, block_size, within, *picks)
    (_run.top_k_operator if is_traced else _run.top_k)(call)
    return picks


def top_blocks(
    q: Tensor,
    cache: Cache,
    batch: Batch,
    k: int,
    *,
    block_size: int,
    score: Literal["max", "relu", "bounds"],
    groups: int | None = None,
    weights: Tensor | None = None,
    first_blocks: int = 0,
    last_blocks: int = 0,
    fp8_arithmetic: bool = False,
) -> Tensor:
    """int32 `[tokens, groups, k]`, the `ids` of `Blocks`: each group's best blocks in rising order, and then -1.

    The token at position `p` picks among the `(p + 1) // block_size` finished blocks. With "max" or `last_blocks`, it
    picks among blocks 0 to `p // block_size`, its own. Of equal scores the earlier wins, and NaN beats every number.

    Args:
        q: `[tokens, heads, dim]`, in a dtype as for `scores`. A group is `heads // groups` consecutive heads.
        cache: Paged, as `score` says. Consecutive groups share each of its KV heads.
        batch: The requests. Lengths count tokens, and the table holds the pages of `cache`.
        k: Blocks in a list, the forced ones included.
        block_size: Tokens in a block.
        score: With "max", `cache` has a key for each token, and a block scores the largest `q . key` of the group's
            heads and its keys up to `p`. With "relu", it has a pooled key for each block, which scores the sum over the
            heads of `weight * max(q . key, 0)`. With "bounds", it is the `Cache(lows, highs)` of `update_bounds`, and a
            block scores the sum over heads and channels of `weight * max(q * low, q * high)`.
        groups: Lists for each token. The default is the cache's KV heads.
        weights: `[tokens, heads]`, of either sign. The default is 1, and "max" takes none.
        first_blocks: How many of a request's first blocks are kept, whatever they score.
        last_blocks: The same for the token's own block and those before it.
        fp8_arithmetic: As for `scores`.
    """
    table = _check("top_blocks", q, weights, cache, batch, fp8_arithmetic)
    (tokens, heads, _), kv_heads = q.shape, cache._k.shape[2]
    if not isinstance(score, str) or score not in INDEX_SCORES:
        raise ValueError(f"score={score!r}: pass one of {', '.join(map(repr, INDEX_SCORES))}")
    if score == "max" and weights is not None:
        raise ValueError("weights is a tensor but score='max' weighs no heads: pass None")
    if score == "bounds":
        check_bounds("cache", cache)
    groups = kv_heads if groups is None else validate.integer("groups", groups, 1)
    if heads % groups or groups % kv_heads:
        raise ValueError(
            f"groups={groups}: pass a divisor of the {heads} heads of q that is a multiple of the cache's {kv_heads}"
        )
    k = validate.integer("k", k, 1, MAX_LENGTH)
    block_size = validate.integer("block_size", block_size, 1, _LARGEST_BLOCK)
    forced = validate.integer("first_blocks", first_blocks, 0), validate.integer("last_blocks", last_blocks, 0)
    if forced[0] + forced[1] > k:
        raise ValueError(f"k={k} counts first_blocks={forced[0]} and last_blocks={forced[1]}: pass at least their sum")

    ids = _indices(table, tokens, groups, k)
    step = (q, weights, batch.query_offsets, batch.seq_lens, table)
    is_traced = traced(cache._k, cache._v, *[each for each in step if each is not None])
    ratio = 1 if score == "max" else block_size
    queries = _run.Queries(cache._pool_for(is_traced), *step, ratio, fp8_arithmetic)
    call = _run.TopBlocksCall(queries, score, block_size, *forced, ids)
    (_run.top_blocks_operator if is_traced else _run.top_blocks)(call)
    return ids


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
    table, ratio = _check_entries("scores", q, weights, cache, batch, ratio, fp8_arithmetic)
    out = q.new_full((q.shape[0], validate.integer("width", width, 0, MAX_LENGTH)), -torch.inf, dtype=torch.float32)
    step = (q, weights, batch.query_offsets, batch.seq_lens, table)
    is_traced = traced(cache._k, *step)
    call = _run.ScoresCall(_run.Queries(cache._pool_for(is_traced), *step, ratio, fp8_arithmetic), out)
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


def _check(call: str, q: Tensor, weights: Tensor | None, cache: Cache, batch: Batch, fp8_arithmetic: bool) -> Tensor:
    """Returns the table."""
    validate.flag("fp8_arithmetic", fp8_arithmetic)
    table, pool = paged_table(call, "cache", cache, batch), cache._pool
    dtypes = (pool.k.dtype,) if pool.k.dtype in FLOAT_DTYPES else (*FLOAT_DTYPES, torch.float8_e4m3fn)
    validate.tensor("q", q, dtypes, ("tokens", "heads", "dim"))
    tokens, heads, dim = q.shape
    if pool.widths()[0] != dim:
        raise ValueError(f"q has head size {dim} but cache is {cache}: pass one with keys of that size")
    if not 1 <= heads <= _MOST_HEADS or dim > _WIDEST_HEAD:
        raise ValueError(f"q has shape {list(q.shape)}: pass 1 to {_MOST_HEADS} heads of at most {_WIDEST_HEAD}")
    validate.on_device("q", q, table.device, "the batch")
    if weights is not None:
        validate.tensor("weights", weights, FLOAT_DTYPES)
        validate.shape("weights", weights, (tokens, heads), "one for each head of q")
        validate.on_device("weights", weights, table.device, "the batch")
    validate.no_gradient(q=q, weights=weights, **cache._given)
    return table


def _check_entries(
    call: str, q: Tensor, weights: Tensor, cache: Cache, batch: Batch, ratio: int, fp8_arithmetic: bool
) -> tuple[Tensor, int]:
    """The table and the ratio."""
    validate.instance("weights", weights, Tensor)
    table = _check(call, q, weights, cache, batch, fp8_arithmetic)
    if cache._k.shape[2] != 1:
        raise ValueError(f"cache is {cache}: pass one with a single head, or call top_blocks")
    return table, validate.integer("ratio", ratio, 1, MAX_LENGTH)
