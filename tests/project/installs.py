"""An sdist, a wheel and a git URL each install outside the checkout, beside torch alone, and run.

`make test-install` runs this. It builds the native core three times, so `make test` leaves it out.
"""

import os
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version

import pytest
from support import ROOT

TORCH = os.environ.get("TORCH") or f"torch=={version('torch').partition('+')[0]}"  # never pip's choice

pytestmark = pytest.mark.timeout(3600)


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def tracked(*folders):
    return set(run("git", "ls-files", *folders, cwd=ROOT).splitlines())


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture(scope="module")
def built(outside):
    """The wheel is built from the checkout and not from the sdist, whose own install does that."""
    run(
        sys.executable,
        "-m",
        "build",
        "--sdist",
        "--wheel",
        f"-Cbuild-dir={outside}/build",
        ROOT,
        "-o",
        ".",
        cwd=outside,
    )
    (sdist,), (wheel,) = outside.glob("*.tar.gz"), outside.glob("*.whl")
    return {"sdist": sdist, "wheel": wheel}


@pytest.fixture(scope="module")
def programs(outside):
    run(sys.executable, "-m", "venv", "venv", cwd=outside)
    run(outside / "venv/bin/pip", "install", TORCH, cwd=outside)
    return outside / "venv/bin"


def test_the_wheel_holds_the_package_and_the_core_and_no_more(built):
    names = {name for name in zipfile.ZipFile(built["wheel"]).namelist() if not name.endswith("/")}
    metadata = {name for name in names if ".dist-info/" in name}
    sources = {name.removeprefix("src/") for name in tracked("src")}
    assert {"pagefold/py.typed", "pagefold/_backends/hopper/cuda/dense/attend.cu"} <= sources
    assert names - metadata == sources | {"pagefold/_backends/cpu/libpagefold_cpu.so"}
    assert any(name.endswith("licenses/LICENSE") for name in metadata)
    assert "-py3-none-" in built["wheel"].name, "one wheel serves every Python"


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_the_core_links_to_neither_torch_nor_python(built, outside):
    core = zipfile.ZipFile(built["wheel"]).extract("pagefold/_backends/cpu/libpagefold_cpu.so", outside / "unpacked")
    needed = [line for line in run("readelf", "--dynamic", core, cwd=outside).splitlines() if "NEEDED" in line]
    assert needed and not any(word in line for line in needed for word in ("torch", "c10", "python", "omp"))


def test_the_sdist_holds_the_sources_and_nothing_built(built):
    with tarfile.open(built["sdist"]) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} == tracked() | {"PKG-INFO"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs(request, programs, outside, source):
    """The git URL installs what is committed."""
    requirement = f"git+{ROOT.as_uri()}" if source == "git" else request.getfixturevalue("built")[source]
    run(programs / "pip", "uninstall", "--yes", "pagefold", cwd=outside)
    run(programs / "pip", "install", requirement, cwd=outside)
    place = run(programs / "python", "-c", "import pagefold; print(pagefold.__file__)", cwd=outside)
    assert place.startswith(str(outside))
    assert "self-check passed" in run(programs / "pagefold", "info", cwd=outside)
    assert "allowed): right" in run(programs / "pagefold", "demo", cwd=outside)
    assert "pages skipped" in run(programs / "pagefold", "show", "decode-window", cwd=outside)
