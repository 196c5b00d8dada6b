"""Adapters for inference engines. Each loads on first use, since it needs its engine installed."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name == "transformers":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
