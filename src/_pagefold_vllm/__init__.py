"""The entry point that vLLM loads in each of its processes.

It stands outside the package so that nothing of pagefold is imported unless PAGEFOLD_VLLM is set. vLLM only logs an
error in importing a plugin and goes on without it, so all that can fail happens in the call, whose errors it passes on.
"""

import os
import sys

_SERIES = "0.32"  # vLLM changes its attention interface from one minor release to the next


def register() -> None:
    if not os.environ.get("PAGEFOLD_VLLM"):
        return
    try:
        _install_if_enabled()
    except BaseException:
        # vLLM loads plugins once, so a second try in this process, as in a notebook, would get its own kernels.
        if plugins := sys.modules.get("vllm.plugins"):
            vars(plugins)["plugins_loaded"] = False
        raise


def _install_if_enabled() -> None:
    from pagefold._contract import settings

    if not settings.enabled("PAGEFOLD_VLLM"):
        return
    from vllm import __version__

    if not __version__.startswith(f"{_SERIES}."):
        raise RuntimeError(
            f"PAGEFOLD_VLLM is set but vLLM is {__version__}, and this pagefold serves {_SERIES}: "
            f"install vLLM {_SERIES}, or unset the variable to run vLLM's own kernels"
        )
    from pagefold.engines.vllm import _plugin

    _plugin.install()
