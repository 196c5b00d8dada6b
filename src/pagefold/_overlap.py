"""Whether views share memory: a kernel that wrote over its own input would be silently wrong."""

from torch import Tensor


def _reach(view: Tensor, period: int = 0) -> int:
    """Bytes from a view's first element to the end of its last, leaving out axes that step by whole periods."""
    item = view.element_size()
    steps = [(size - 1, stride * item) for size, stride in zip(view.shape, view.stride(), strict=True)]
    return item + sum(count * step for count, step in steps if not period or step % period)


def overlap(a: Tensor, b: Tensor) -> bool:
    """False for views that lie apart or interleave, as slices of one fused tensor do."""
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr() or not a.numel() or not b.numel():
        return False
    distance = b.data_ptr() - a.data_ptr()
    if distance >= _reach(a) or -distance >= _reach(b):
        return False
    periods = (stride * a.element_size() for stride in a.stride() if stride)
    return not any(_reach(a, period) <= distance % period <= period - _reach(b, period) for period in periods)


def overlaps_itself(view: Tensor) -> bool:
    """Whether two elements may share an address, as after `expand`."""
    if view.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def require_separate(name: str, written: Tensor, others: dict[str, Tensor]) -> None:
    if overlaps_itself(written):
        raise ValueError(f"{name} has strides {written.stride()}, so its elements share memory: do not expand it")
    for other_name, other in others.items():
        if overlap(written, other):
            raise ValueError(f"{name} is written but shares memory with {other_name}: give it memory of its own")
