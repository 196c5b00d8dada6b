"""Chooses the back end of sparse attention, and has index values checked before it runs."""

import contextlib
import importlib
from collections.abc import Sequence

from torch import Tensor

from pagefold._backends import dispatch
from pagefold._backends.cpu import sparse as cpu_sparse
from pagefold._backends.hopper import sparse as hopper_sparse
from pagefold._backends.interface import Results, Schedule, Source, SparseLaunch
from pagefold._backends.turns import turns_of


def bind(q: Tensor, sources: Sequence[Source], scale: float, results: Results) -> SparseLaunch:
    """The result keeps no tensor. It serves any of these layouts for as long as `dispatch.forced_choice` stays."""
    name = dispatch.general_backend(q.device)
    hot = hopper_sparse.bind(q, sources, scale, results) if dispatch.prefers_hopper(q.device) else None
    general: SparseLaunch | None = None

    def run(q: Tensor, sources: Sequence[Source], sink_logits: Tensor | None, results: Results) -> None:
        nonlocal general
        if dispatch.screen(name, q.device):
            _check_keys(sources, len(q))
        elif name == "cpu":
            for source in sources:
                dispatch.check_scales(source.pool)
        if hot is None or not hot(q, sources, sink_logits, results):
            if general is None:
                general = importlib.import_module(f"pagefold._backends.{name}.sparse").bind(q, sources, scale, results)
            general(q, sources, sink_logits, results)

    def run_in_turn(q: Tensor, sources: Sequence[Source], sink_logits: Tensor | None, results: Results) -> None:
        plans = [(turns_of(each.keys), each.keys) for each in sources if isinstance(each.keys, Schedule)]
        with contextlib.ExitStack() as held:
            for turns, schedule in sorted(plans, key=lambda plan: id(plan[0])):  # one order, so no deadlock
                held.enter_context(turns.lock)
                turns.before_reading(schedule)
            run(q, sources, sink_logits, results)

    return run_in_turn if q.is_cuda and any(isinstance(each.keys, Schedule) for each in sources) else run


def _check_keys(sources: Sequence[Source], tokens: int) -> None:
    for index, source in enumerate(sources):
        if isinstance(source.keys, Tensor):
            lens = None if source.lens is None else source.lens.cpu()
            cpu_sparse.check_slots(source._replace(keys=source.keys.cpu(), lens=lens), index, tokens)
            dispatch.check_scales(source.pool)
        else:
            dispatch.check_reads(source.keys, tokens, source.pool)
