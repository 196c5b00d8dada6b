"""What a layer adds to its scores, and the keys that it chooses, as transformers gives them: by column."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold.engines.transformers._lazy import Lazy


def attention(q: Tensor, cache: pf.Cache, plan: pf.Plan, *, sinks: Tensor | None, **options: Any) -> Any:
    """With `sinks`, a sink logit for each `[token, head]`, as Inkling 2 has."""
    if sinks is None:
        return pf.attention(q, cache, plan, **options)
    out, lse = pf.attention(q, cache, plan, **options, return_lse=True)
    return (out * (lse - sinks).sigmoid()[..., None]).to(out.dtype)


def has_sink(options: dict[str, Any]) -> bool:
    return options["sinks"] is not None or options["sink_logits"] is not None


def mean_where_blind(out: Tensor, blind: Tensor, values: Tensor) -> Tensor:
    """Eager attention hides keys by a finite term, so without a sink a token that sees none weighs all alike.

    `out` is `[rows, queries, heads, dim]`, `blind` is `[rows, queries, 1 or heads]`, and `values` are transformers'.
    """
    mean = values.mean(2).repeat_interleave(out.shape[2] // values.shape[1], 1)
    return torch.where(blind[..., None], mean[:, None].to(out.dtype), out)


class ByDistance(Lazy):
    """Inkling's bias. `terms` is `[rows, heads, queries, reach]`. It stays so as the layer scales and casts it."""

    def __init__(self, terms: Tensor, query_columns: Tensor, key_columns: Tensor) -> None:
        self.terms, self._columns = terms, (query_columns, key_columns)
        self.shape = torch.Size([*terms.shape[:3], len(key_columns)])
        self.dtype, self.device = terms.dtype, terms.device

    def _make(self) -> Tensor:
        distance, reach = self._columns[0][:, None] - self._columns[1], self.terms.shape[3]
        index = distance.where((distance >= 0) & (distance < reach), reach)
        return torch.nn.functional.pad(self.terms, (0, 1)).gather(3, index.expand(self.shape))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if self.changed():
            return super().to(*args, **kwargs)
        return ByDistance(self.terms.to(*args, **kwargs), *self._columns)

    def float(self) -> Any:
        return self.to(torch.float32)

    def __mul__(self, factor: Any) -> Any:
        if self.changed() or not isinstance(factor, Tensor) or factor.shape[-1:] != (1,):
            return self.tensor() * factor
        return ByDistance(self.terms * factor, *self._columns)


def relative_logits(module: Any, relative_states: Tensor, query_positions: Tensor, key_positions: Tensor) -> ByDistance:
    """Stands for the forward call of Inkling's module, which spreads these terms over every key."""
    return ByDistance((relative_states @ module.proj).transpose(1, 2), query_positions, key_positions)


class Choice(NamedTuple):
    """`ids` is `[rows, queries, lists, k]`, and names blocks of `size` columns of the keys. -1 names none."""

    ids: Tensor
    size: int

    @classmethod
    def of(cls, module: Any, indices: Tensor | None, block_indices: Tensor | None) -> "Choice | None":
        """transformers has a list for each token, or for each group of heads and then each token."""
        ids = indices if block_indices is None else block_indices
        if ids is None:
            return None
        size = 1 if block_indices is None else module.indexer.block_size
        return cls(ids[:, :, None] if ids.ndim == 3 else ids.transpose(1, 2), size)

    def for_heads(self, kv_heads: int) -> "Choice":
        lists = self.ids.shape[2]
        return self if lists in (1, kv_heads) else self._replace(ids=self.ids.repeat_interleave(kv_heads // lists, 2))
