"""An engine's tensors, as pagefold takes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

import pagefold as pf


def fp8_scale(scale: Tensor) -> Tensor:
    """A layer's scale as a `Cache` takes it: the same memory, unless a checkpoint gave it another dtype."""
    return scale.detach().float().flatten()


def leading(rows: Tensor, count: int) -> Tensor:
    """Less the rows that pad a step to the size of a CUDA graph. Most steps have none, and a view takes time."""
    return rows if rows.shape[0] == count else rows[:count]


def parts_of(rows: Tensor, rank: int, scale: Tensor | float | None = None) -> pf.Cache:
    """The latents as keys and the rotated parts as values, so that one `append` joins the two."""
    return pf.Cache(rows[..., :rank], rows[..., rank:], k_scale=scale, v_scale=scale)


def spans_of(ranges: Sequence[Sequence[tuple[int, int]]], device: torch.device) -> Tensor | None:
    """`Batch`'s spans, from each request's ranges, which include their ends."""
    width = max(map(len, ranges), default=0)
    if not width:
        return None
    padded = [[(first, last + 1) for first, last in row] + [(0, 0)] * (width - len(row)) for row in ranges]
    spans = torch.tensor(padded, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return spans.to(device, non_blocking=True)
