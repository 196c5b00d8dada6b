"""The entry point that SGLang loads in each of its processes.

It stands outside the package so that nothing of pagefold is imported unless the backend is chosen. SGLang only logs a
plugin's errors and goes on, so all that can fail happens in the hooks and in the factory, whose errors it passes on.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

NAME = "pagefold"
RELEASE = "1.0.1"
OPTIONS = [f"{role}attention_backend" for role in ("", "prefill_", "decode_", "speculative_draft_")]

# Steps of SGLang's resolution of its settings, and the function of `_settings` that wraps each.
_HOOKS = {
    "validate_removed_options": "review",
    "handle_model_specific_adjustments": "admit_model",
    "validate_training_free_loop": "review",
}


def register() -> None:
    # A release that lacks the first two rejects the name by itself. With them, it comes to the factory's error.
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        from sglang.srt.arg_groups import choices
        from sglang.srt.layers.attention.attention_registry import register_attention_backend

        register_attention_backend(NAME)(lambda runner: _module("_plugin").create_backend(runner))
        choices.add_attention_backend_choices([NAME])
        choices.add_draft_attention_backend_choices([NAME])
        choices.add_chunked_prefix_cache_attention_backend(NAME)
        choices.add_deterministic_attention_backend_choices([NAME])
        choices.add_radix_supported_deterministic_attention_backend_choices([NAME])

        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        for step, wrapper in _HOOKS.items():
            register_resolution_hook(step)(functools.partial(_hook, wrapper))


def refuse_unserved(version: str) -> None:
    """Even a patch may bring an option that changes attention, and nothing tells a backend that it ignores one."""
    if version.partition("+")[0] != RELEASE:
        raise RuntimeError(
            f"the attention backend is {NAME} but SGLang is {version}, and this pagefold serves {RELEASE}: "
            "install that, or choose another --attention-backend"
        )


def _hook(wrapper: str, arguments: Any, step: Callable[[Any], None]) -> None:
    if any(getattr(arguments, option, None) == NAME for option in OPTIONS):
        getattr(_module("_settings"), wrapper)(arguments, step)
    else:
        step(arguments)


def _module(name: str) -> ModuleType:
    import sglang

    refuse_unserved(sglang.__version__)
    return importlib.import_module(f"pagefold.engines.sglang.{name}")
