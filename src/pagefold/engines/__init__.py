"""Adapters for inference engines. Each loads on first use, since it imports its engine."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("transformers", "vllm"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
