"""What the host knows of a step's requests: from the caller's copies, or from the batch itself."""

import operator

import torch
from torch import Tensor

from pagefold._backends import dispatch
from pagefold._backends.cpu.checks import check_step
from pagefold._contract.schedule import Step
from pagefold._core import validate
from pagefold._core.validate import INDEX_DTYPES
from pagefold.mla._pieces import Request

_FACTS = ("first_key", "causal", "sink_tokens")  # in the order of `Request`


def host_view(
    step: Step, tokens: int, page_size: int, offsets: Tensor | None, seq_lens: Tensor | None
) -> tuple[Tensor, Tensor, list[Request]]:
    """The offsets, the lengths or their upper bounds, and the requests. Checked, since they decide what is written.

    The batch is read if the caller gave no copies, or if that waits for nothing more than other checks do.
    """
    if (offsets is None) != (seq_lens is None):
        raise ValueError("only one of query_offsets_cpu and seq_lens_cpu is given: pass both, or neither")
    # Of the table, a check reads only the shape.
    known = step._replace(spans=None, first_key=None, tree=None, tree_offsets=None, causal=None, sink_tokens=None)
    if offsets is not None and seq_lens is not None:
        _check_copies(step, offsets, seq_lens)
        known = known._replace(query_offsets=offsets, seq_lens=seq_lens)
        check_step(known, tokens, page_size)
    if offsets is None or dispatch.checks_values(step.seq_lens.device):
        offsets, seq_lens = torch.cat([step.query_offsets, step.seq_lens]).cpu().tensor_split([len(step.query_offsets)])
        read = {name: each.cpu() for name in (*_FACTS, "spans") if (each := getattr(step, name)) is not None}
        known = known._replace(query_offsets=offsets, seq_lens=seq_lens, **read)
        check_step(known, tokens, page_size)

    starts, lengths = known.query_offsets.tolist(), known.seq_lens.tolist()
    facts = [starts, map(operator.sub, starts[1:], starts), lengths]
    for name in _FACTS:
        given = getattr(known, name)
        facts.append([Request._field_defaults[name]] * len(lengths) if given is None else given.tolist())
    if known.spans is not None:
        facts.append(_longest_spans(known.spans, known.seq_lens, known.query_offsets.diff()))
    return known.query_offsets, known.seq_lens, [*map(Request, *facts)]


def _check_copies(step: Step, offsets: Tensor, seq_lens: Tensor) -> None:
    for name, copy, original, differs, relation in (
        ("query_offsets", offsets, step.query_offsets, torch.ne, "equal"),
        ("seq_lens", seq_lens, step.seq_lens, torch.lt, "at least"),
    ):
        validate.tensor(f"{name}_cpu", copy, INDEX_DTYPES)
        validate.shape(f"{name}_cpu", copy, original.shape, f"as the batch's {name} has")
        if not copy.is_cpu:
            raise ValueError(f"{name}_cpu is on {copy.device}: pass a tensor on the CPU")
        if dispatch.checks_values(original.device) and differs(copy, original.cpu()).any():
            raise ValueError(f"{name}_cpu is {copy} but the batch has {original}: make it {relation} that")


def _longest_spans(spans: Tensor, seq_lens: Tensor, query_lens: Tensor) -> list[int]:
    """Of each request's that hold a new token, as far as they have keys."""
    starts, ends = spans[..., 0].clamp(min=0), spans[..., 1].clamp(min=0).minimum(seq_lens[:, None])
    lengths = (ends - starts) * (ends > (seq_lens - query_lens)[:, None])
    return torch.nn.functional.pad(lengths, (0, 1)).amax(1).tolist()
