"""Folding attention over separate sets of keys into attention over all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pagefold import _ops, _validate
from pagefold._validate import FLOAT_DTYPES


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, sink_logits: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Folds two or more partial results into `(out, lse)`. Where a part's LSE is infinite its `out` is ignored.

    Args:
        outs: Each `[tokens, heads, v_dim]` with its own strides, computed without sink logits.
        lses: Each float32 `[tokens, heads]`, a natural log, with its own strides.
        sink_logits: `[heads]`, counted once. The returned LSE leaves them out.
        out: Where to write the result. It may be one of `outs`.
    """
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (Sequence, Tensor)):
            raise TypeError(f"{name} is a {type(parts).__name__}: pass a list or tuple of tensors")
    if len(outs) < 2 or len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}: pass two or more of each, in pairs")
    outs, lses = list(outs), list(lses)
    first = outs[0]
    _validate.tensor("outs[0]", first, FLOAT_DTYPES, ("tokens", "heads", "v_dim"))
    for index, (part, part_lse) in enumerate(zip(outs, lses, strict=True)):
        for name, value, dtype, axes in (
            (f"outs[{index}]", part, first.dtype, 3),
            (f"lses[{index}]", part_lse, torch.float32, 2),
        ):
            _validate.tensor(name, value, (dtype,))
            _validate.shape(name, value, first.shape[:axes], "to match outs[0]")
            _validate.on_device(name, value, first.device, "outs[0]")
            _validate.no_gradient(**{name: value})
    sinks = _validate.per_head("sink_logits", sink_logits, first.shape[1], first.device)
    if out is not None:
        _validate.output(out, first.shape, first, "outs[0]")
    _validate.no_gradient(sink_logits=sink_logits, out=out)

    result = first.new_empty(first.shape) if out is None else out
    lse = first.new_empty(first.shape[:2], dtype=torch.float32)
    _ops.merge([_validate.with_unit_stride(part) for part in outs], lses, sinks, result, lse)
    return result, lse
