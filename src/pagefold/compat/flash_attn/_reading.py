"""The attention of a checked call, once any new tokens are in the cache."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pagefold._backends import dispatch, faults
from pagefold._backends.cpu import checks
from pagefold._contract.calls import NO_BLOCKS, AttentionCall, Launch, Scoring, Source, SparseCall, quick
from pagefold._contract.schedule import Hints, Schedule, Step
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
        t, self._invariant = like.tensors, like.options.invariant
        self._longest_q = t.q.shape[1] if t.q.ndim == 4 else None
        only_numbers = t.sinks is None and t.alibi_slopes is None and t.rel_bias is None and t.qv is None
        self._scoring = scoring_of(like, t.k.shape[-1], None) if only_numbers else None
        self._planners: dict[Hashable, one_shot.Planner] = {}
        self._launches: dict[Hashable, Launch[AttentionCall]] = {}
        # Queries that come as e4m3 lose nothing if a kernel rounds them to that.
        self._fp8_arithmetic = t.q.dtype == torch.float8_e4m3fn and not self._invariant and t.rotary_cos is None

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
        scoring, bias = self._scoring or scoring_of(call, pool.k.shape[-1], requests)
        out, lse = results or (q[:0], None)
        direct = out if factors is None else torch.empty(out.shape, dtype=q.dtype, device=q.device)
        kind = None
        if call.tensors.qv is not None:  # whether its keys are copied depends on addresses
            kind, requests = (pool.k.shape, pool.k.stride(), table is requests.table), requests._replace(table=table)

        def read(schedule: Schedule) -> None:
            attention = quick(AttentionCall, (schedule, q, pool, scoring, direct, lse, q_rope, NO_BLOCKS, bias))
            if results is None:
                checks.check(attention)
            elif (launch := self._launches.get((kind, schedule.variant))) is None:
                self._launches.setdefault((kind, schedule.variant), dispatch.bind(attention))(attention)
            else:
                launch(attention)

        if table is None and not pool.k.shape[0]:
            _see_nothing(direct, lse)
        elif (listed := call.tensors.gather_kv_indices) is not None:
            slots = listed_slots(call, self.route.window, requests, listed)
            _attend_listed(operands, slots, scoring, direct, lse, call.options.invariant)
        elif self.route.fixed:
            read(kept(self, q.device, lambda: self._plan_of_shapes(call, operands, requests)))
        else:
            step = step_for(call, self.route, requests)
            if (planner := self._planners.get(own := (kind, step.seq_lens.dtype))) is None:
                planner = self._planners[own] = self._planner_for(operands, step)
            planner.lend(step, self._longest_q or call.sizes.max_seqlen_q, call.sizes.max_seqlen_k, read)
        if factors is not None and results is not None:
            torch.mul(direct, factors, out=out)

    def _plan_of_shapes(self, call: Call, operands: Operands, requests: Requests | None) -> Schedule:
        step = step_for(call, self.route, requests or plain_requests(call, keys_of(call)[2]))
        return self._planner_for(operands, step).plan(step, self._longest_q, call.tensors.k.shape[1])

    def _planner_for(self, operands: Operands, step: Step) -> one_shot.Planner:
        fp8_arithmetic = self._fp8_arithmetic and operands.factors is None
        # Keys outside a cache are mostly a prefill's, and some builds make those invariant unless told otherwise.
        hints = Hints(None, None, self._invariant, fp8_arithmetic, long_segments=step.page_table is None)
        return one_shot.Planner(operands.q, operands.pool, step, hints)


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
