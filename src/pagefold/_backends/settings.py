"""Environment variables, read at each use, and the hook by which tests steer KV splitting."""

import functools
import os

# For tests, read when planning: 1 splits no keys, and n cuts them into about n pieces however few they are.
forced_splits: int | None = None

_YES, _NO = ("1", "true", "on", "yes"), ("0", "false", "off", "no")

# `os.environ.get` raises and catches two exceptions for an unset variable, which takes a microsecond.
_encoded_environment = os.environ._data  # type: ignore[attr-defined]
_encode = functools.cache(os.environ.encodekey)


def raw_value(variable: str) -> object:
    """Changes when the variable does, and is None if it is unset."""
    return _encoded_environment.get(_encode(variable))


def choice(variable: str, options: tuple[str, ...]) -> str | None:
    """One of `options`, whatever its case and surrounding blanks, or None if the variable is unset or empty."""
    if raw_value(variable) is None:
        return None
    raw = os.environ.get(variable, "")
    value = raw.strip().lower()
    if value and value not in options:
        raise ValueError(f"{variable}={raw!r}: set it to one of {', '.join(options)}, or unset it")
    return value or None


def enabled(variable: str) -> bool:
    return raw_value(variable) is not None and choice(variable, _YES + _NO) in _YES
