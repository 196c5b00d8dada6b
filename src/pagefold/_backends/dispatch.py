"""The one way from a call's record to a back end, with what must come before any kernel on a GPU."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pagefold._backends import choice, faults, scratch
from pagefold._backends.choice import general_backend, module_of
from pagefold._backends.cpu import checks
from pagefold._backends.turns import turns_of
from pagefold._contract import index_calls, settings
from pagefold._contract.calls import (
    MODULES,
    AppendCall,
    AttentionCall,
    Call,
    Compression,
    CopyCall,
    EntryScores,
    Launch,
    MassCall,
    PlanCall,
    ReadCall,
    RotaryCall,
    SparseCall,
    quick,
)
from pagefold._contract.geometry import Geometry
from pagefold._contract.schedule import Capacity, Hints, Row, Schedule, Step
from pagefold._torch.allocate import empty

_CPU = torch.device("cpu")
_ROW_COLUMNS = len(Row)

# An engine's log sets this. It gets the first call of each binding that Hopper leaves to Triton, and the reason.
on_handover: Callable[[Any, str], None] | None = None


def bind(call: Call) -> Launch[Call]:
    """For calls of these layouts and numbers; without a plan, for as long as `choice.forced_choice` stays the same."""
    operation = MODULES[type(call)]
    if isinstance(call, MassCall):  # Triton reads the rows of Hopper's plans too
        device, backend = call.mass.device, "cpu" if call.schedule.backend == "cpu" else "triton"
    else:
        device = _device_of(call)
        backend = call.schedule.backend if isinstance(call, AttentionCall) else general_backend(device)
    if isinstance(call, SparseCall) and choice.prefers_hopper(device):
        backend = "hopper"
    launch = _launch_of(backend, operation, call)
    if backend == "cpu":  # which checks index values as it runs
        return launch
    fallback: Any = None

    def screened(call: Any) -> str | None:
        nonlocal fallback
        faults.raise_pending()
        if checks_values(device):
            checks.check(call)
        if reason := launch(call):  # Triton serves every call, from any back end's plan
            if fallback is None:
                fallback = _launch_of("triton", operation, call)
                if on_handover:
                    on_handover(call, reason)
            fallback(call)
        return reason

    def in_turn(call: Any) -> None:
        turns = turns_of(schedule := call.schedule)
        with turns.lock:
            turns.before_reading(schedule)
            turns.handed_on = screened(call)

    def in_turns(call: Any) -> None:
        plans = [(turns_of(each), each) for each in _plans_of(call)]
        with contextlib.ExitStack() as held:
            for turns, schedule in sorted(plans, key=lambda plan: id(plan[0])):  # one order, so no deadlock
                held.enter_context(turns.lock)
                turns.before_reading(schedule)
            screened(call)

    return in_turn if isinstance(call, AttentionCall) else in_turns if _plans_of(call) else screened


def _device_of(call: Any) -> torch.device:
    if isinstance(call, (AppendCall, ReadCall)):
        return call.slots.device
    if isinstance(call, RotaryCall):
        return call.positions.device
    return (call.source if isinstance(call, CopyCall) else call.out).device


def _plans_of(call: Any) -> list[Schedule]:
    if isinstance(call, SparseCall):
        return [each.keys for each in call.sources if isinstance(each.keys, Schedule)]
    return [call.schedule] if isinstance(call, MassCall) else []


def _launch_of(backend: str, operation: str, like: object) -> Launch[Any]:
    """A `q` in two parts is joined, unless Hopper can read them where they lie."""
    module = module_of(backend, operation)
    if not isinstance(like, (AttentionCall, SparseCall)) or like.q_rope is None:
        return module.bind(like)
    in_place = module.bind(like) if backend == "hopper" else None
    whole: Any = None
    shape, decline = (*like.q.shape[:2], like.q.shape[2] + like.q_rope.shape[2]), getattr(module, "decline", None)

    def launch(call: Any) -> str | None:
        nonlocal whole
        if in_place and not in_place(call):
            return None
        joined = call._replace(q=call.q.new_empty(shape), q_rope=None)
        whole = whole or module.bind(joined)
        if whole is not decline:  # which reads nothing, and leaves the joining to the fallback
            torch.cat((call.q, call.q_rope), 2, out=joined.q)  # `out` keeps autocast away
        return whole(joined)

    return launch


def run(call: Call) -> None:
    bind(call)(call)


def run_sparse(call: SparseCall) -> str:
    """`run`, which returns the back end that served."""
    if bind(call)(call):
        return "triton"
    return "hopper" if choice.prefers_hopper(call.q.device) else general_backend(call.q.device)


def follow_up(call: EntryScores | Compression, device: torch.device) -> None:
    """`run` after an index builder of the same public call, which has screened it."""
    module_of(general_backend(device), MODULES[type(call)]).run(call)


def checks_values(device: torch.device) -> bool:
    """Whether index values on `device` are checked on the host."""
    if device == _CPU:
        return True
    is_set = settings.raw_value(b"PAGEFOLD_CHECK") is not None
    return is_set and settings.enabled("PAGEFOLD_CHECK") and not scratch.is_capturing(device.index)


def screen(backend: str, device: torch.device) -> bool:
    """Comes before a launch. Raises what earlier kernels have found, and says whether to check host copies."""
    if backend == "cpu":
        return False
    faults.raise_pending()
    return checks_values(device)


def table_dtype(backend: str) -> torch.dtype:
    """The CPU's messages quote a bad entry, so it keeps them whole."""
    return torch.int64 if backend == "cpu" else torch.int32


def prepare(
    geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> tuple[Schedule, dict[str, str]]:
    """An unfilled schedule, and why the other back ends declined."""
    kernels = choice.choose_kernels(geometry, capacity, hints, device)
    return allocate(kernels, geometry, capacity, hints, device), kernels[3]


def allocate(
    kernels: choice.Choice, geometry: Geometry, capacity: Capacity, hints: Hints, device: torch.device
) -> Schedule:
    name, variant, vectors, _ = kernels
    (tokens, requests, width), index, table = capacity, -1 if device.index is None else device.index, None
    rows = empty((tokens, _ROW_COLUMNS), (_ROW_COLUMNS, 1), torch.int32, index)
    if geometry.page_size is not None:
        table = empty((requests, width), (width, 1), table_dtype(name), index)
    buffers = tuple([empty((length,), (1,), dtype, index) for length, dtype in vectors])
    return quick(Schedule, (name, variant, hints.invariant, rows, buffers, table))


def refills_for(like: Schedule, geometry: Geometry, step: Step) -> Any:
    """Hopper's `Refills`, if they serve such steps, and else None."""
    if like.backend != "hopper" or not (refills := module_of("hopper", "refills")).serves(step):
        return None
    return refills.Refills(like, geometry, step)


def fill(call: PlanCall) -> None:
    schedule = call.schedule
    planner = module_of(schedule.backend, "plan")
    if schedule.backend == "cpu":
        return planner.fill(call)
    turns = turns_of(schedule)
    if screen(schedule.backend, turns.device):
        checks.check(call)
    with turns.lock:
        turns.before_filling(schedule)
        return planner.fill(call)


def describe(schedule: Schedule, geometry: Geometry) -> list[str]:
    """A line for each back end that runs, and one on shared prefixes."""
    planner = module_of(schedule.backend, "plan")
    lines = [f"{schedule.backend}: {planner.describe(schedule, geometry)}"]
    if schedule.backend == "hopper" and (reason := turns_of(schedule).handed_on):
        lines.insert(0, f"triton: served the last layer, which hopper declined: {reason}")
        sharing = "triton served the last layer from hopper's plan"
    elif schedule.invariant or geometry.page_size is None:
        sharing = "the plan is invariant" if schedule.invariant else "the cache is ragged"
    else:
        sharing = planner.sharing(schedule, geometry)
    if isinstance(sharing, str):
        return [*lines, f"shared prefixes: read for each request, since {sharing}"]
    most, together = sharing
    requests = f"requests of up to {most} new tokens" if most > 1 else "requests of one new token"
    reads = f"once for each {together} tokens of" if together else "once for all"
    return [*lines, f"shared prefixes: where it pays, read {reads} {requests}"]


def copy_of(schedule: Schedule) -> Schedule:
    turns = turns_of(schedule)
    with turns.lock:
        turns.before_reading(schedule)
        copy = schedule.mapped(Tensor.clone)
    turns_of(copy).before_filling(copy)
    return copy


def bind_builder(call: index_calls.Call, site: index_calls.Site) -> index_calls.Launch:
    return module_of(general_backend(site[0]), "indices").bind(call, site)


def run_builders(
    calls: Sequence[index_calls.Call], device: torch.device, operands: Sequence[index_calls.Operand]
) -> list[index_calls.Launch]:
    """In order, since a call may read what the last one wrote. Returns their launches."""
    backend, site, launches = general_backend(device), index_calls.site_of(device, operands), []
    builder, checks_copies = module_of(backend, "indices"), screen(backend, device)
    for call in calls:
        if checks_copies:
            checks.check_builder(call, operands)
        launches.append(launch := builder.bind(call, site))
        launch()
    return launches


def variable_of_repeats(device: torch.device) -> bytes | None:
    """Launches may stand in for `run_builders` while this variable stays as it is. None if it checks host copies."""
    if general_backend(device) == "cpu":
        return b"PAGEFOLD_BACKEND"
    return None if device == _CPU or settings.enabled("PAGEFOLD_CHECK") else b"PAGEFOLD_CHECK"  # a GPU has one builder
