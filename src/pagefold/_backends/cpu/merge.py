"""`merge` on the CPU."""

from torch import Tensor

from pagefold._backends.cpu import chosen_isa, library
from pagefold._backends.cpu.arguments import DTYPES, address, pack, view
from pagefold._contract.calls import Launch, MergeCall


def bind(like: MergeCall) -> Launch[MergeCall]:
    return _merge if like.lse.numel() else lambda _: None


def _merge(call: MergeCall) -> None:
    core, (outs, lses, sink_logits, out, lse) = library.load(), call
    narrowest = min((out, *outs), key=Tensor.element_size).dtype
    sizes, result = (DTYPES[narrowest], *out.shape, len(outs)), (*view(out), lse.data_ptr())
    fields = pack(chosen_isa(core), *core.threads(), *sizes, address(sink_logits), *result)
    parts = b"".join(pack(*view(part), *view(part_lse)) for part, part_lse in zip(outs, lses, strict=True))
    core.raise_for(core.merge(fields, parts))
