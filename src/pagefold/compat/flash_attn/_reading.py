"""The attention of a checked call, once any new tokens are in the cache."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pagefold._backends import dispatch, faults
from pagefold._backends.cpu import checks
from pagefold._contract.calls import NO_BLOCKS, AttentionCall, Launch, Scoring, Source, SparseCall, quick
from pagefold._contract.schedule import Hints, Schedule
from pagefold._core import one_shot
from pagefold.compat.flash_attn._call import Call, request_count
from pagefold.compat.flash_attn._kept import kept
from pagefold.compat.flash_attn._limits import Limits, wording
from pagefold.compat.flash_attn._operands import Operands, is_plain, operands_of, scoring_of
from pagefold.compat.flash_attn._requests import Requests, keys_of, plain_requests
from pagefold.compat.flash_attn._steps import listed_slots, route_of, step_for


class Reader:
    """For calls that differ from a checked one only in addresses, values and `Sizes`. It keeps none of its tensors."""

    def __init__(self, like: Call) -> None:
        self.route = route_of(like)
        self.wording = wording(like, self.route.renumbered)
        self.needs_requests = not (self.route.fixed and is_plain(like) and like.tensors.alibi_slopes is None)
        self._planners: dict[Hashable, one_shot.Planner] = {}
        self._launches: dict[Hashable, Launch[AttentionCall]] = {}
        # Queries that come as e4m3 lose nothing if a kernel rounds them to that.
        self._fp8_arithmetic = like.tensors.q.dtype == torch.float8_e4m3fn and not like.options.invariant
        self._fp8_arithmetic &= like.tensors.rotary_cos is None

    def read(
        self,
        call: Call,
        limits: Limits,
        keys: tuple[Tensor, Tensor],
        requests: Requests,
        results: tuple[Tensor, Tensor | None] | None,
    ) -> None:
        """`results` are in the core's layouts. Without them, this only refuses the index values that it would."""
        with faults.worded(self.wording):
            try:
                if call.tensors.q.shape[:-2].numel() and request_count(call.tensors):
                    self.attend(call, keys, requests, results)
                elif results is not None:
                    _see_nothing(*results)
            except ValueError as error:
                limits.explain(error, call.options.names.table, self.route.renumbered)
                raise
            if results is not None:
                limits.enforce(requests.offsets, *results)

    def attend(
        self, call: Call, keys: tuple[Tensor, Tensor], requests: Any, results: tuple[Tensor, Tensor | None] | None
    ) -> None:
        """Within `wording`, for a call with queries. Unless it `needs_requests`, those may be None."""
        operands = operands_of(call, *keys, requests)
        q, q_rope, pool, table, factors = operands
        shape = pool.k.shape
        scoring, bias = scoring_of(call, shape[-1], requests)
        if table is not None and table is not requests.table:
            requests = requests._replace(table=table)
        out, lse = results or (q[:0], None)
        direct = out if factors is None else torch.empty(out.shape, dtype=q.dtype, device=q.device)
        if not shape[0] and table is None:
            _see_nothing(direct, lse)
        elif (listed := call.tensors.gather_kv_indices) is not None:
            slots = listed_slots(call, self.route.window, requests, listed)
            _attend_listed(operands, slots, scoring, direct, lse, call.options.invariant)
        else:

            def read(schedule: Schedule) -> None:
                attention = quick(AttentionCall, (schedule, q, pool, scoring, direct, lse, q_rope, NO_BLOCKS, bias))
                if results is None:
                    return checks.check(attention)
                kind = schedule.variant, shape, pool.k.stride()  # the last two change where `qv` has the keys copied
                if (launch := self._launches.get(kind)) is None:
                    launch = self._launches[kind] = dispatch.bind(attention)
                launch(attention)
                return None

            if self.route.fixed:
                read(kept(self, q.device, lambda: self._plan(call, operands, requests)))
            else:
                self._plan(call, operands, requests, read)
        if factors is not None and results is not None:
            torch.mul(direct, factors, out=out)

    def _plan(self, call: Call, operands: Operands, requests: Requests | None, read: Any = None) -> Any:
        """Returns the schedule, or lends it to `read`."""
        q, (longest_q, longest_k, _) = call.tensors.q, call.sizes
        longest_q = q.shape[1] if q.ndim == 4 else longest_q
        longest_k = call.tensors.k.shape[1] if self.route.fixed else longest_k
        fp8_arithmetic = self._fp8_arithmetic and operands.factors is None
        hints = quick(Hints, (longest_q, longest_k, call.options.invariant, fp8_arithmetic))
        step = step_for(call, self.route, requests or plain_requests(call, keys_of(call)[2]))
        kind = step.seq_lens.dtype, step.page_table is not None and (step.page_table.dtype, step.page_table.stride())
        if (planner := self._planners.get(kind)) is None:
            planner = self._planners[kind] = one_shot.Planner(operands.q, operands.pool, step)
        return planner.plan(step, hints) if read is None else planner.lend(step, hints, read)


def _see_nothing(out: Tensor, lse: Tensor | None) -> None:
    out.zero_()
    if lse is not None:
        lse.fill_(-torch.inf)


def _attend_listed(
    operands: Operands, slots: Tensor, scoring: Scoring, out: Tensor, lse: Tensor | None, invariant: bool
) -> None:
    """Lenient, since a bad offset is for `Limits` to report."""
    source = Source(operands.pool, slots, None, lenient=True)
    scale, _, sink_logits, _ = scoring
    dispatch.run(SparseCall(operands.q, [source], scale, sink_logits, out, lse, None, operands.q_rope, invariant))
