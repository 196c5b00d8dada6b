"""Many spans, in an order that lets a GPU kernel find a position's by binary search."""

import torch
from torch import Tensor

MOST_SCANNED = 64  # so many a token tries one by one, in less time than ordering them would take


def searchable(spans: Tensor | None) -> Tensor | None:
    """Few spans as they are. More as spans that show each position the same keys, whose starts and ends never fall.

    Each end is raised to the greatest before it, which only makes a span part of an earlier one. Of those that hold a
    position, the first to end after it then has the least start, and the last to start by it has the greatest end.
    """
    if spans is None or spans.shape[1] <= MOST_SCANNED:
        return spans
    starts, order = spans[..., 0].sort(dim=1)
    return torch.stack([starts, spans[..., 1].gather(1, order).cummax(1).values], 2)
