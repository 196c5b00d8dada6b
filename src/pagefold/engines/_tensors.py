"""An engine's tensors, as pagefold takes them."""

from torch import Tensor


def fp8_scale(scale: Tensor) -> Tensor:
    """A layer's scale as a `Cache` takes it: the same memory, unless a checkpoint gave it another dtype."""
    return scale.detach().float().flatten()


def leading(rows: Tensor, count: int) -> Tensor:
    """Less the rows that pad a step to the size of a CUDA graph. Most steps have none, and a view takes time."""
    return rows if rows.shape[0] == count else rows[:count]
