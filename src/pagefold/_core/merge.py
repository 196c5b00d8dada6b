"""Folding attention over separate sets of keys into attention over all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._contract.calls import MergeCall
from pagefold._core import validate
from pagefold._core.validate import FLOAT_DTYPES
from pagefold._torch import operator
from pagefold._torch.gate import mark_written
from pagefold._torch.overlap import require_separate
from pagefold._torch.tracing import traced


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, sink_logits: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Combines two or more parts into `(out, lse)`. Where a part's LSE is infinite its `out` is ignored.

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
    validate.tensor("outs[0]", first, FLOAT_DTYPES, ("tokens", "heads", "v_dim"))
    shape, device = first.shape, first.device
    for kind, parts, dtype, wanted in (("outs", outs, first.dtype, shape), ("lses", lses, torch.float32, shape[:2])):
        for index, part in enumerate(parts):
            validate.tensor(name := f"{kind}[{index}]", part, (dtype,))
            validate.shape(name, part, wanted, "to match outs[0]")
            validate.on_device(name, part, device, "outs[0]")
            if part.requires_grad:
                validate.no_gradient(**{name: part})
    sinks = validate.per_head("sink_logits", sink_logits, shape[1], device)
    if out is not None:
        validate.output(out, shape, first, "outs[0]")
    validate.no_gradient(sink_logits=sink_logits, out=out)

    result = first.new_empty(shape) if out is None else out
    lse = first.new_empty(shape[:2], dtype=torch.float32)
    run_merge(MergeCall(outs, lses, sinks, result, lse))
    return result, lse


def run_merge(call: MergeCall) -> None:
    """For checked parts."""
    (_operator if traced(call.out, *call.outs) else _run)(call)


def _run(call: MergeCall) -> None:
    outs, lses, sink_logits, out, lse = call
    outs, sink_logits = [*map(validate.with_unit_stride, outs)], validate.as_float32("sink_logits", sink_logits)
    # Each element is read before it is written, so `out` may be exactly one of the parts.
    place = (out.data_ptr(), out.stride())
    others = {f"outs[{index}]": part for index, part in enumerate(outs) if (part.data_ptr(), part.stride()) != place}
    others |= {f"lses[{index}]": part for index, part in enumerate(lses)}
    require_separate("out", out, {**others, "sink_logits": sink_logits})
    mark_written((out,))
    dispatch.run(MergeCall(outs, lses, sink_logits, out, lse))


_operator = operator.define("merge", _run)
