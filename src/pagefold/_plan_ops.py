"""`dispatch.prepare` and `dispatch.fill` for a function that torch.compile is tracing.

It cannot follow a back end's choice of kernels, which reads the environment and the device. So the choice is made in an
operator's fake implementation, which is ordinary Python on symbolic sizes, and enters the graph as constants.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefold import _ops
from pagefold._backends import dispatch
from pagefold._backends.interface import Capacity, Geometry, Hints, Row, Rule, Schedule, Step

_GEOMETRY = (
    "int heads, int kv_heads, int key_dim, int value_dim, ScalarType q_dtype, ScalarType kv_dtype, int? page_size, "
    "bool latent, str? format"
)
_WORK = f"Tensor like, SymInt[] capacity, SymInt? max_query_len, SymInt? max_seq_len, bool invariant, {_GEOMETRY}"
_ROW_COLUMNS = len(Row)

# A back end, its variant, why the others declined, and whether it has buffers.
_Choice = tuple[str, tuple[int, ...], tuple[tuple[str, str], ...], bool]
_choices: list[_Choice] = []


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[Schedule, dict[str, str]]:
    like = torch.empty(0, device=device)
    work = like, [*capacity], *hints, *geometry
    backend, variant, declined, has_buffers = _choice(torch.ops.pagefold.choose_kernels(*work).shape[1])
    models = torch.ops.pagefold.model_buffers(backend, variant, *work) if has_buffers else ()
    rows, table = like.new_empty((capacity.tokens, _ROW_COLUMNS), dtype=torch.int32), None
    if geometry.page_size is not None:
        table = like.new_empty((capacity.requests, capacity.table_width), dtype=dispatch.table_dtype(backend))
    buffers = tuple([like.new_empty(model.shape, dtype=model.dtype) for model in models])
    return Schedule(backend, variant, rows, buffers, table), dict(declined)


def fill(schedule: Schedule, geometry: Geometry, step: Step) -> None:
    *tensors, rule, shard = step
    torch.ops.pagefold.plan(*schedule, *tensors, [*rule], shard, *geometry)


def _choice(index: int) -> _Choice:
    return _choices[index]


_choice._dynamo_marked_constant = True  # type: ignore[attr-defined]  # as `assume_constant_result`, less its imports


def _choose(like: Tensor, capacity: Sequence[int], *rest: Any) -> dispatch.Choice:
    return dispatch.choose_kernels(Geometry(*rest[3:]), Capacity(*capacity), Hints(*rest[:3]), like.device)


def _choose_kernels(like: Tensor, *work: Any) -> Tensor:
    """An empty tensor whose width is the choice's index: a tensor's shape is what a trace takes as a constant."""
    backend, variant, vectors, declined = _choose(like, *work)
    choice = backend, tuple(map(int, variant)), tuple(declined.items()), bool(vectors)
    if choice not in _choices:
        _choices.append(choice)
    return like.new_empty((0, _choices.index(choice)))


def _model_buffers(backend: str, variant: Sequence[int], like: Tensor, *work: Any) -> list[Tensor]:
    """With the shapes and dtypes of the schedule's buffers."""
    *kernels, vectors, _ = _choose(like, *work)
    if kernels != [backend, tuple(variant)]:
        raise ValueError(f"plan was compiled for {backend} under other settings: call torch.compiler.reset()")
    return [like.new_zeros((), dtype=dtype).expand(length) for length, dtype in vectors]


# Inductor drops these two from the graph, since only their results' shapes are used.
for _name, _schema, _function in (
    ("choose_kernels", f"({_WORK}) -> Tensor", _choose_kernels),
    ("model_buffers", f"(str backend, int[] variant, {_WORK}) -> Tensor[]", _model_buffers),
):
    _ops.library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))
    _ops.library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pagefold::{_name}", _function, lib=_ops.library)


@_ops.operator(
    "plan",
    "str backend, int[] variant, Tensor(a!) rows, Tensor(b!)[] buffers, Tensor(c!)? own_table, Tensor query_offsets, "
    "Tensor seq_lens, Tensor? page_table, Tensor? spans, Tensor? first_key, Tensor? tree, SymInt[] rule, "
    f"SymInt[] shard, {_GEOMETRY}",
)
def _plan(backend: str, variant: list[int], rows: Tensor, buffers: list[Tensor], *rest: Any) -> None:
    own_table, offsets, seq_lens, table, spans, first_key, tree, rule, (rank, world), *geometry = rest
    step = Step(offsets, seq_lens, table, spans, first_key, tree, Rule(*rule), (rank, world))
    dispatch.fill(Schedule(backend, tuple(variant), rows, tuple(buffers), own_table), Geometry(*geometry), step)
