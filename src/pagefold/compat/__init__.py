"""Drop-ins under other libraries' names and arguments. Each loads on first use."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("deepseek_v4", "deepseek_v41", "flash_attn", "flash_mla", "sglang"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
