"""Partial results inside the library: merging them on any device, and into a float32 running result."""

import functools
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

from pagefold._contract.calls import MergeCall
from pagefold._core.merge import run_merge

Part = tuple[Tensor, Tensor]  # out [tokens, heads, v_dim] and float32 lse [tokens, heads]

_CHAIN = 64  # merges, each of which can move an LSE near 20 by 1e-6


@functools.cache
def has_backend(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and importlib.util.find_spec("triton") is not None)


def merge_into(out: Tensor, parts: Sequence[Part], sink_logits: Tensor | None = None) -> Part:
    """`merge` for one or more checked parts. Any of them, and `out`, may be float32; the others share a dtype."""
    outs, lses = [part for part, _ in parts], [lse for _, lse in parts]
    if has_backend(out.device):
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
        run_merge(MergeCall(outs, lses, sink_logits, out, lse))
        return out, lse
    lses = [lse.masked_fill(lse == torch.inf, -torch.inf) for lse in lses]
    lse = torch.stack(lses).logsumexp(0)
    total = lse if sink_logits is None else torch.logaddexp(lse, sink_logits)
    terms = (
        torch.where(part_lse[..., None] == -torch.inf, 0.0, part * (part_lse - total).exp()[..., None])
        for part, part_lse in zip(outs, lses, strict=True)
    )
    return out.copy_(functools.reduce(torch.add, terms)), lse


class RunningMerge:
    """Merges parts as they come, into the float32 `buffer`, which `so_far` may hold already.

    Each merge rounds the running LSE. So after `_CHAIN` of them the result moves on, as one part of another such merge.
    """

    def __init__(self, buffer: Tensor, so_far: Sequence[Part] = ()) -> None:
        self._buffer, self._recent, self._merges = buffer, list(so_far), 0
        self._earlier: RunningMerge | None = None

    def add(self, parts: Sequence[Part]) -> None:
        self._recent, self._merges = [merge_into(self._buffer, [*self._recent, *parts])], self._merges + 1
        if self._merges == _CHAIN:
            self._earlier = self._earlier or RunningMerge(torch.empty_like(self._buffer))
            self._earlier.add(self._recent)
            self._recent, self._merges = [], 0

    def parts(self) -> list[Part]:
        """All that was added, as a few parts for a last merge."""
        return [*(self._earlier.parts() if self._earlier else ()), *self._recent]
