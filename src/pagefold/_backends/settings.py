"""Environment variables, read at each use, and the hook by which tests steer KV splitting."""

import os

# For tests, read when planning: 1 splits no keys, and n cuts them into about n pieces however few they are.
forced_splits: int | None = None


def choice(variable: str, options: tuple[str, ...]) -> str | None:
    """One of `options`, whatever its case and surrounding blanks, or None if the variable is unset or empty."""
    raw = os.environ.get(variable)
    value = raw.strip().lower() if raw else ""
    if value and value not in options:
        raise ValueError(f"{variable}={raw!r}: set it to one of {', '.join(options)}, or unset it")
    return value or None


def enabled(variable: str) -> bool:
    return choice(variable, ("1", "0", "true", "false", "on", "off", "yes", "no")) in ("1", "true", "on", "yes")
