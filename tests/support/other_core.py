"""A pytest plugin that runs the CPU's tests on another build of the core. See `test-arm` in the Makefile.

It must load before the package does, so it is named with `-p`.
"""

import shlex
from pathlib import Path

import pytest
from support import exported_calls
from support.emulation import EmulatedCore, watch_storages

EMULATED = pytest.StashKey[EmulatedCore]()


def pytest_addoption(parser):
    parser.addoption("--core", type=Path, required=True, help="the library to test in place of the installed one")
    parser.addoption("--server", help="a command that runs core_server.cpp, for a library of another processor")
    parser.addoption("--best-isa", help="the newest instruction set that the core must find")
    parser.addoption("--every-function", action="store_true", help="fail unless the server calls all of the core's")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace
    storages = watch_storages() if options.server else None
    from pagefold._backends.cpu import library

    if options.server:
        native = EmulatedCore(shlex.split(options.server), options.core.resolve(), storages)
        early_config.stash[EMULATED] = native
        early_config.add_cleanup(native.close)
        core = library.Library(native, native.parallel_for)
    else:
        core = library.open_library(options.core.resolve())
    if options.best_isa and core.supported_isas[:1] != (options.best_isa,):
        raise pytest.UsageError(f"--best-isa is {options.best_isa} but the core can run {core.supported_isas}")
    library.load = lambda: core


def pytest_collection_modifyitems(config, items):
    from support.cases import ISAS, Target

    from pagefold._backends import cpu

    # Each emulated processor is there for its newest instruction set.
    isas = cpu.supported_isas()[: 1 if config.option.server else None]

    def wanted(value):
        if isinstance(value, Target):
            return value.backend == "cpu" and wanted(value.isa)
        return not isinstance(value, str) or value not in ISAS or value in isas

    def runs_on_the_core(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return not item.get_closest_marker("gpu") and all(map(wanted, parameters))

    items[:] = filter(runs_on_the_core, items)


def pytest_sessionfinish(session):
    if session.config.option.every_function and session.exitstatus == pytest.ExitCode.OK:
        # The operations make their own checks. `list_jobs` writes outside tensors, where the server cannot reach.
        operations = {f"pagefold_{name}" for name in exported_calls() if not name.startswith(("check_", "list_jobs"))}
        assert "pagefold_attend" in operations
        if missed := operations - session.config.stash[EMULATED].called:
            pytest.exit(f"no test called {', '.join(sorted(missed))}: add one to arm_tests.txt", returncode=1)
