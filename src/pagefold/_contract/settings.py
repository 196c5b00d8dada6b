"""Environment variables, read at each use, and the hooks by which tests and the benchmark steer kernels."""

import ctypes
import difflib
import functools
import os
import warnings

# For tests, read when planning: 1 splits no keys, and n cuts them into about n pieces however few they are.
forced_splits: int | None = None
# For the benchmark, read before a GPU's first Triton kernel: attention is tiled and compiled as for this older GPU.
imitated_arch: int | None = None
IMITABLE = {75: 64, 80: 163, 86: 99, 89: 99}  # and the KiB of shared memory that a program has there

VARIABLES = (
    "PAGEFOLD_BACKEND",
    "PAGEFOLD_CACHE_DIR",
    "PAGEFOLD_CHECK",
    "PAGEFOLD_CPU_ISA",
    "PAGEFOLD_VLLM",
    "PAGEFOLD_VLLM_FP8_ARITHMETIC",
)

_YES, _NO = ("1", "true", "on", "yes"), ("0", "false", "off", "no")

# A variable's bytes, or None. `os.environ.get` would take four times as long, which is a tenth of a small call.
raw_value = ctypes.pythonapi["getenv"]  # ctypes passes bytes sooner if it is not told their type
raw_value.restype = ctypes.c_char_p


def choice(variable: str, options: tuple[str, ...]) -> str | None:
    """One of `options`, whatever its case and surrounding blanks, or None if the variable is unset or empty."""
    raw = os.environ.get(variable, "")
    value = raw.strip().lower()
    if value and value not in options:
        raise ValueError(f"{variable}={raw!r}: set it to one of {', '.join(options)}, or unset it")
    return value or None


def enabled(variable: str) -> bool:
    return raw_value(variable.encode()) is not None and choice(variable, _YES + _NO) in _YES


def unknown_variables() -> dict[str, str]:
    """A message for each variable that looks like one of pagefold's and is not."""
    messages = {}
    for name in sorted(os.environ):
        if name.upper().startswith("PAGEFOLD_") and name not in VARIABLES and not name.startswith("PAGEFOLD_TEST_"):
            close = difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0.85)
            remedy = f"did you mean {close[0]}?" if close else f"the variables are {', '.join(VARIABLES)}"
            messages[name] = f"{name} is set but has no effect: {remedy}"
    return messages


@functools.cache
def review() -> None:
    """Before a process's first work: mistakes that would otherwise show only on a GPU, or never."""
    enabled("PAGEFOLD_CHECK")
    for message in unknown_variables().values():  # no error, since a cluster may set variables named after a service
        warnings.warn(message, stacklevel=2)
