import collections
import functools
import gc
import importlib.util
import os
import random

# Before torch loads. Where test processes share cores, threads that spin while idle slow small operators tenfold.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as kernels are defined
    if importlib.util.find_spec("triton"):
        importlib.import_module("support.quick_interpreter").install()

from support import exported_calls
from support.cases import TARGETS, Target, pending_fault
from support.models import unavailable

from pagefold._backends import cpu, dispatch, scratch
from pagefold._contract import settings
from pagefold._contract.calls import AppendCall, AttentionCall, PlanCall
from pagefold._core.memo import checked_calls


def pytest_addoption(parser):
    parser.addoption("--fuzz-cases", type=int, default=300, help="cases for the CPU; other back ends get a share")
    parser.addoption("--fuzz-seed", type=int, default=0, help="added to each case's seed")


def mark_slow_cases(items):
    """Of each test's cases under Triton's interpreter or torch's compiler, all but a seeded third."""
    cases = collections.defaultdict(list)
    for item in items:
        interpreted = "interpreter" in item.name.partition("[")[2]
        if (interpreted or item.path.parent.name == "compiling") and not item.get_closest_marker("gpu"):
            cases[item.originalname, item.parent.name, interpreted].append(item)
    for test, own in cases.items():
        for item in random.Random(str(test)).sample(own, 2 * len(own) // 3):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # ahead of `-m`
def pytest_collection_modifyitems(items):
    mark_slow_cases(items)
    # The longest tests start early, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: "compile_and_fit" not in item.name)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True, scope="session")
def collections_skip_the_imports():
    """Walking all that the tests have imported takes most of a second."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for variable in ("PAGEFOLD_BACKEND", "PAGEFOLD_CPU_ISA", "PAGEFOLD_CHECK"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    """So every test also shows that its good values are not reported."""
    yield
    assert pending_fault() is None
    assert not any(arena.words.any() for arena in scratch._arenas.values())


@pytest.fixture(autouse=True, scope="session")
def structs_have_the_cores_sizes():
    """So every test of the CPU also shows that Python packs as many fields as C++ reads."""
    core = cpu.library.load()

    def checked(name):
        function, size = getattr(core, name), getattr(core, f"{name}_bytes")()

        def sized_call(fields, *more):
            assert len(fields) == size, name
            return function(fields, *more)

        return sized_call

    for name in exported_calls():
        setattr(core, name, checked(name))


def activate(target: Target, monkeypatch) -> Target:
    if target.isa and target.isa not in cpu.supported_isas():
        pytest.skip(f"this CPU lacks {target.isa}")
    if target.interpreted and torch.cuda.is_available():
        pytest.skip("the Triton kernels run on the GPU here, not under the interpreter")
    if target.backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("PAGEFOLD_BACKEND", target.backend)
    if target.isa:
        monkeypatch.setenv("PAGEFOLD_CPU_ISA", target.isa)
    return target


def parameters(targets):
    return [pytest.param(t, id=t.name, marks=[pytest.mark.gpu] if t.device == "cuda" else []) for t in targets]


@pytest.fixture(params=parameters(TARGETS))
def target(request, monkeypatch):
    """Every kernel: each instruction set, Triton under the interpreter, and each GPU back end."""
    return activate(request.param, monkeypatch)


@pytest.fixture(params=parameters([Target("cpu", "cpu", "cpu"), *(t for t in TARGETS if not t.isa)]))
def backend(request, monkeypatch):
    """Every back end, the CPU's with its best instruction set alone."""
    return activate(request.param, monkeypatch)


@pytest.fixture(params=parameters([t for t in TARGETS if t.backend != "cpu"]))
def unchecked(request, monkeypatch):
    """Kernels that meet bad index values as they do on a GPU, with no check on the host before them."""
    if request.param.interpreted:
        monkeypatch.setattr(dispatch, "checks_values", lambda *_: False)
    return activate(request.param, monkeypatch)


@pytest.fixture(params=parameters([t for t in TARGETS if t.device == "cuda"]))
def gpu_backend(request, monkeypatch):
    return activate(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device, with the back end that dispatch picks."""
    return request.param


@pytest.fixture
def force_splits(monkeypatch):
    def force(count):
        monkeypatch.setattr(settings, "forced_splits", count)
        checked_calls.clear()  # a sparse call chooses its splits when it is bound

    yield force
    checked_calls.clear()


@pytest.fixture
def rows_round_alike(monkeypatch):
    """The interpreter's products are NumPy's, whose BLAS, unlike a GPU, may round a row by its place in the matrix."""
    monkeypatch.setattr(np, "matmul", functools.partial(np.einsum, "...ik,...kj->...ij"))


@pytest.fixture
def transformers_inference():
    if not importlib.util.find_spec("transformers"):
        unavailable("transformers is not installed")
    importlib.import_module("pagefold.engines.transformers")  # which registers its name
    with torch.no_grad():
        yield


@pytest.fixture
def on_call(monkeypatch):
    """Takes a function, which then sees the record of each call that reaches a back end."""

    def watch(see):
        bind, fill = dispatch.bind, dispatch.fill

        def watched(run):
            return lambda call: (see(call), run(call))[1]

        monkeypatch.setattr(dispatch, "bind", lambda like: watched(bind(like)))
        monkeypatch.setattr(dispatch, "fill", watched(fill))
        checked_calls.clear()

    yield watch
    checked_calls.clear()


@pytest.fixture
def calls(on_call):
    """Counts what reaches the back ends."""
    counts, names = collections.Counter(), {PlanCall: "fill", AppendCall: "append", AttentionCall: "attend"}
    on_call(lambda call: counts.update([names[type(call)]] if type(call) in names else []))
    return counts
