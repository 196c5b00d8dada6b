"""CUDA C++ to a cubin by NVRTC, with a cache on disk that processes can share and can do without."""

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from pagefold._backends.hopper import structs

_SOURCES = Path(__file__).with_name("cuda")
_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++20", b"-default-device", b"--ptxas-options=--verbose"]
_OLDEST_NVRTC = (12, 3)
_DIGEST_BYTES = 32


@functools.cache
def unavailable() -> str | None:
    """Why nothing can be compiled here."""
    try:
        version = _version()
    except Exception as error:  # a missing package, or a missing library, for which the package has types of its own
        return f"NVRTC does not load ({error}): install the packages cuda-bindings and nvidia-cuda-nvrtc"
    return None if version >= _OLDEST_NVRTC else f"NVRTC is version {version}: it needs {_OLDEST_NVRTC} or later"


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0]!r}")
    return result[1] if len(result) == 2 else result[1:]


def _version() -> tuple[int, int]:
    return _checked(_nvrtc().nvrtcVersion())


@functools.cache
def _sources() -> dict[str, bytes]:
    files = {path.relative_to(_SOURCES).as_posix(): path.read_bytes() for path in sorted(_SOURCES.glob("*/*.cu*"))}
    return files | {"structs.h": structs.HEADER.encode()}


def build(source: str, model_header: str, invariant: bool = False) -> tuple[bytes, str]:
    """The cubin of `source`, a path under cuda/, and the compiler's report of registers and spills."""
    nvrtc, headers = _nvrtc(), _sources() | {"model.h": model_header.encode()}
    names = [name.encode() for name in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(headers[source], b"main.cu", len(names), [*headers.values()], names))
    # The compiler might fuse a multiply and an add in one copy of some code and not in another, which is not invariant.
    options = _OPTIONS + [b"--fmad=false"] * invariant
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC could not compile {source}; set PAGEFOLD_BACKEND=triton to go on.\n{report}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin_of(source: str, model_header: str, invariant: bool = False) -> bytes:
    """As `build`, by way of the cache. A file there is a digest, which shows damage, and then the cubin."""
    key = hashlib.sha256(repr((source, model_header, invariant, _sources(), _OPTIONS, _version())).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = (cache_folder() / key).read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    cubin, _ = build(source, model_header, invariant)
    try:
        # A rename publishes the whole file at once, so ranks that start together need no lock.
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(Path(scratch).with_name(key))
    except OSError as error:
        _warn_of_no_cache(error)
    return cubin


def cache_folder() -> Path:
    """Makes it if need be. Raises `OSError` unless only this user can write there: code is loaded from it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pagefold")
    try:
        base = Path(os.environ.get("PAGEFOLD_CACHE_DIR", "").strip() or default).expanduser()
    except RuntimeError:
        raise OSError("there is no home folder") from None
    folder = base / "cubins"
    for each in (base, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")
    return folder


def _warn_of_no_cache(error: OSError) -> None:
    # The default filter shows one text once, so it leaves out the name of a scratch file.
    warnings.warn(
        f"PAGEFOLD_CACHE_DIR={os.environ.get('PAGEFOLD_CACHE_DIR', '')!r}: compiled kernels cannot be kept "
        f"({error.strerror or error}), so each process compiles them anew. Set it to a folder that only you can write",
        stacklevel=1,
    )
