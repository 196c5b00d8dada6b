"""Bad values in a step with expanded requests, whose kernels see only the workspace and the pieces."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pagefold._backends import dispatch, faults
from pagefold._backends.cpu.checks import check_reads
from pagefold._backends.turns import turns_of
from pagefold._contract.geometry import Pool
from pagefold._contract.schedule import Step
from pagefold._core.plan import Plan as KernelPlan
from pagefold.mla._expanded import upload

_OTHER_OFFSETS = faults.code_of("query_offsets_cpu differs from the batch's query_offsets: make it equal that")
_SHORT_LENGTH = faults.code_of("seq_lens_cpu[{index}] is below the batch's seq_lens[{index}]: make it at least that")


class Guard:
    """`whole` is a plan of the caller's batch, which never runs: its planner judges the values as for any other.

    `offsets` are the host's, and `bounds` are the caller's upper bounds of the lengths, if it gave copies.
    """

    def __init__(self, whole: KernelPlan, step: Step, offsets: Tensor, bounds: Tensor | None) -> None:
        self._schedule = whole._schedule
        self._verdict: tuple[Tensor, Tensor] | None = None  # demands as in `Schedule`, and the host's offsets
        if self._schedule.backend != "cpu":
            from pagefold._backends.triton import refusals  # slow to import

            demands, device = refusals.demands_in(self._schedule, len(step.seq_lens)), step.seq_lens.device
            sent = upload(torch.cat([offsets] if bounds is None else [offsets, bounds]).long(), device)
            offsets, limits = sent[: len(offsets)], sent[len(offsets) :]
            if bounds is not None:
                short, moved = torch.nn.functional.pad(step.seq_lens > limits, (1, 0)), step.query_offsets != offsets
                # Word `r + 1` is request `r`'s, between two offsets. Word 0 is the padding's, after the last.
                moved[1:] = moved[1:] | moved[:-1]
                moved[0] = step.query_offsets[-1] != offsets[-1]
                own = demands.masked_fill(short, -_SHORT_LENGTH).masked_fill(moved, -_OTHER_OFFSETS)
                demands = torch.where(demands < 0, demands, own)
            self._verdict = demands, offsets

    def sound(self) -> Tensor | None:
        """Which requests have only good values, but for their pages. None if the host has found that all have."""
        return None if self._verdict is None else self._verdict[0][1:] >= 0

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """These were made with the plan, so other streams treat them as its own."""
        self._schedule = self._schedule._replace(buffers=(*self._schedule.buffers, *(self._verdict or ()), *tensors))

    def enter(self, q: Tensor, pool: Pool) -> None:
        """Comes before anything is read or written."""
        with (turns := turns_of(self._schedule)).lock:
            turns.before_reading(self._schedule)
        if self._verdict is None or dispatch.screen(self._schedule.backend, q.device):
            check_reads(self._schedule, len(q), pool)

    def leave(self, pool: Pool, out: Tensor, lse: Tensor) -> None:
        """Comes last, so that the call itself does not raise what it reports."""
        if self._verdict is not None:
            from pagefold._backends.triton import refusals

            refusals.refuse_demands(*self._verdict, len(pool.k), pool.k_scale, out, lse)
