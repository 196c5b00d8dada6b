"""The requests of one engine step."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pagefold._contract.limits import MAX_LENGTH
from pagefold._core import validate
from pagefold._core.memo import checked_calls
from pagefold._core.validate import INDEX_DTYPES
from pagefold._torch.gate import admit
from pagefold._torch.private import has_storage

_BY_REQUEST = (
    ("page_table", INDEX_DTYPES, ("requests", "width")),
    ("spans", INDEX_DTYPES, ("requests", "spans", "2")),
    ("first_key", INDEX_DTYPES, ("requests",)),
    ("causal", (torch.bool, *INDEX_DTYPES), ("requests",)),
    ("sink_tokens", INDEX_DTYPES, ("requests",)),
)
_TREE_REMEDY = (
    "pass int64 [tokens], a word of bits for each. If mask[..., i, j] says that a request's new token i sees its new "
    "token j, the words are (mask.long() << torch.arange(mask.shape[-1], device=mask.device)).sum(-1).flatten()"
)


@dataclass(frozen=True, eq=False)
class Batch:
    """Any mix of prefill, decode and padding. Index tensors are int32 or int64, with any strides, on one device.

    Args:
        query_offsets: `[requests + 1]`, from 0. Request `r` owns rows `query_offsets[r]:query_offsets[r + 1]` of `q`.
        seq_lens: `[requests]`, the keys of each request, its new tokens included.
        page_table: `[requests, width]`. Without it the cache is ragged: requests' keys lie one after another.
        spans: `[requests, spans, 2]`, half-open position ranges seen both ways (images). `start == end` is padding.
        first_key: `[requests]`. No key below it is seen (left padding, bounded replay).
        tree: `[tokens]` int64. Bit `i` says that the token sees its request's `i`-th new token, of at most 64.
            A request whose words are all 0 is an ordinary one, of any length.
        tree_offsets: `[requests + 1]`, for trees whose earlier levels are cached. Request `r` then has the words
            `tree[tree_offsets[r]:tree_offsets[r + 1]]`, one for each of as many of its last keys, and bits count from
            the first of those.
        shard: `(rank, world)`. The table holds only pages `rank, rank + world, ...` of each request, and only their
            keys are seen. Lengths and positions still count all keys.
        causal: `[requests]`, which may be bool. Takes the place of `Mask.causal`. Where it is false or 0, a token sees
            `Mask.lookahead` later keys, or all.
        sink_tokens: `[requests]`. Takes the place of `Mask.sink_tokens`.
    """

    query_offsets: Tensor
    seq_lens: Tensor
    page_table: Tensor | None = None
    _: KW_ONLY
    spans: Tensor | None = None
    first_key: Tensor | None = None
    tree: Tensor | None = None
    tree_offsets: Tensor | None = None
    shard: tuple[int, int] | None = None
    causal: Tensor | None = None
    sink_tokens: Tensor | None = None

    def __post_init__(self) -> None:
        self._check_tensors()
        if self.shard is not None:
            object.__setattr__(self, "shard", _shard(self.shard, self.page_table))

    def _check_tensors(self) -> None:
        validate.layout("query_offsets", self.query_offsets, INDEX_DTYPES, ("requests + 1",))
        validate.layout("seq_lens", self.seq_lens, INDEX_DTYPES, ("requests",))
        requests, device = self.seq_lens.shape[0], self.seq_lens.device
        if requests > MAX_LENGTH:
            raise ValueError(f"seq_lens has {requests} entries: pass at most {MAX_LENGTH} requests at a time")
        validate.shape("query_offsets", self.query_offsets, (requests + 1,), "one entry more than seq_lens")
        validate.on_device("query_offsets", self.query_offsets, device, "seq_lens")
        for name, dtypes, axes in _BY_REQUEST:
            if (value := getattr(self, name)) is not None:
                validate.layout(name, value, dtypes, axes)
                if value.shape[0] != requests:
                    validate.shape(name, value, (requests, *value.shape[1:]), "one row for each entry of seq_lens")
                validate.on_device(name, value, device, "seq_lens")
        if self.spans is not None:
            validate.shape("spans", self.spans, (*self.spans.shape[:2], 2), "a start and an end for each span")
        if self.tree is not None:
            _check_tree(self.tree)
            validate.on_device("tree", self.tree, device, "seq_lens")
        if self.tree_offsets is not None:
            if self.tree is None:
                raise ValueError("tree_offsets is given but tree is None: pass both, or neither")
            validate.layout("tree_offsets", self.tree_offsets, INDEX_DTYPES, ("requests + 1",))
            validate.shape("tree_offsets", self.tree_offsets, (requests + 1,), "one entry more than seq_lens")
            validate.on_device("tree_offsets", self.tree_offsets, device, "seq_lens")


def review(batch: Batch) -> None:
    """For a call that takes a batch, whose tensors may have been resized or freed since it was made."""
    if type(batch) is not Batch:
        validate.instance("batch", batch, Batch)
    if (signature := signature_of(batch)) is None or not checked_calls.get(signature):
        batch._check_tensors()
        for name in () if is_compiling() else vars(batch):
            if isinstance(value := getattr(batch, name), Tensor):
                validate.memory(name, value)
        if signature is not None:
            checked_calls.remember(signature, True)


def word_offsets(batch: Batch) -> Tensor | None:
    """Where each request's words begin in `tree`. None without one."""
    if batch.tree is None:
        return None
    return batch.query_offsets if batch.tree_offsets is None else batch.tree_offsets


def signature_of(batch: Batch) -> Hashable:
    """All that `_check_tensors` reads and that can change. It admits the tensors, or is None if one is not plain."""
    if is_compiling():
        return None
    signature: list[object] = ["batch"]
    for name, value in vars(batch).items():
        if value is None:
            continue
        if type(value) is Tensor and has_storage(value):
            admit(name, value)
            signature += name, value.shape, value.dtype, value.device
        elif name != "shard":
            return None
    return tuple(signature)


def _check_tree(tree: Tensor) -> None:
    if isinstance(tree, Tensor) and tree.dtype == torch.bool:
        raise TypeError(f"tree has dtype {tree.dtype}: {_TREE_REMEDY}")
    if isinstance(tree, Tensor) and tree.ndim > 1:
        raise ValueError(f"tree has shape {list(tree.shape)}: {_TREE_REMEDY}")
    validate.layout("tree", tree, (torch.int64,), ("tokens",))


def _shard(shard: tuple[int, int], page_table: Tensor | None) -> tuple[int, int]:
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise TypeError(f"shard={shard!r}: pass a pair of ints (rank, world)")
    if page_table is None:
        raise ValueError(f"shard={shard} but page_table is None: a shard is a share of the pages, so pass a table")
    world = validate.integer("shard's world", shard[1], 1, MAX_LENGTH)
    return validate.integer("shard's rank", shard[0], 0, world - 1), world
