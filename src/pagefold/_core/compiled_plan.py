"""`dispatch.prepare` and `dispatch.fill` for a function that torch.compile is tracing.

It cannot follow a back end's choice of kernels, which reads the environment and the device. So the choice is made in an
operator's fake implementation, which is ordinary Python on symbolic sizes, and enters the graph as constants.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefold._backends import choice, dispatch
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Capacity, Hints, Row, Schedule
from pagefold._torch import operator
from pagefold._torch.private import constant_in_graphs

_ROW_COLUMNS = len(Row)

# A back end, its variant, why the others declined, and whether it has buffers.
_Choice = tuple[str, tuple[int, ...], tuple[tuple[str, str], ...], bool]
_choices: list[_Choice] = []


class _Work(NamedTuple):
    like: Tensor  # on the device
    geometry: Geometry
    capacity: Capacity
    hints: Hints


class _ChosenWork(NamedTuple):
    work: _Work
    backend: str
    variant: tuple[int, ...]


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[Schedule, dict[str, str]]:
    like = torch.empty(0, device=device)
    work = _Work(like, geometry, capacity, hints)
    backend, variant, declined, has_buffers = _choice(_choose_operator(work).shape[1])
    models = _model_operator(_ChosenWork(work, backend, variant)) if has_buffers else ()
    rows, table = like.new_empty((capacity.tokens, _ROW_COLUMNS), dtype=torch.int32), None
    if geometry.page_size is not None:
        table = like.new_empty((capacity.requests, capacity.table_width), dtype=dispatch.table_dtype(backend))
    buffers = tuple([like.new_empty(model.shape, dtype=model.dtype) for model in models])
    return Schedule(backend, variant, hints.invariant, rows, buffers, table), dict(declined)


@constant_in_graphs
def _choice(index: int) -> _Choice:
    return _choices[index]


def _choose_kernels(work: _Work) -> Tensor:
    """An empty tensor whose width is the choice's index: a tensor's shape is what a trace takes as a constant."""
    backend, variant, vectors, declined = choice.choose_kernels(*work[1:], work.like.device)
    chosen = backend, tuple(map(int, variant)), tuple(declined.items()), bool(vectors)
    if chosen not in _choices:
        _choices.append(chosen)
    return work.like.new_empty((0, _choices.index(chosen)))


def _model_buffers(chosen: _ChosenWork) -> list[Tensor]:
    """With the shapes and dtypes of the schedule's buffers."""
    work, backend, variant = chosen
    *kernels, vectors, _ = choice.choose_kernels(*work[1:], work.like.device)
    if kernels != [backend, variant]:
        raise ValueError(f"plan was compiled for {backend} under other settings: call torch.compiler.reset()")
    return [work.like.new_zeros((), dtype=dtype).expand(length) for length, dtype in vectors]


# Inductor drops the first two from the graph, since only their results' shapes are used.
_choose_operator = operator.define("choose_kernels", _choose_kernels, returns="Tensor")
_model_operator = operator.define("model_buffers", _model_buffers, returns="Tensor[]")
fill = operator.define("plan", dispatch.fill)
