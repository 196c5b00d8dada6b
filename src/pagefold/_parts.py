"""Partial results inside the library: merging them on any device, and into a float32 running result."""

import functools
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

from pagefold import _ops, _validate

Part = tuple[Tensor, Tensor]  # out [tokens, heads, v_dim] and float32 lse [tokens, heads]


@functools.cache
def has_backend(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and importlib.util.find_spec("triton") is not None)


def merge_into(out: Tensor, parts: Sequence[Part], sink_logits: Tensor | None = None) -> Part:
    """`merge` for one or more checked parts. Any of them, and `out`, may be float32; the others share a dtype."""
    outs, lses = [_validate.with_unit_stride(part) for part, _ in parts], [lse for _, lse in parts]
    if has_backend(out.device):
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
        _ops.merge(outs, lses, sink_logits, out, lse)
        return out, lse
    lse = torch.stack(lses).logsumexp(0)
    total = lse if sink_logits is None else torch.logaddexp(lse, sink_logits)
    terms = (
        torch.where(part_lse[..., None] == -torch.inf, 0.0, part * (part_lse - total).exp()[..., None])
        for part, part_lse in parts
    )
    return out.copy_(functools.reduce(torch.add, terms)), lse
