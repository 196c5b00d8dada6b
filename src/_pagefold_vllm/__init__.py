"""The entry point that vLLM loads in each of its processes.

It stands outside the package so that nothing of pagefold is imported unless PAGEFOLD_VLLM is set. vLLM only logs an
error in importing a plugin and goes on without it, so all that can fail happens in the call, whose errors it passes on.
"""

import os
import sys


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
    from pathlib import Path

    import vllm

    from _pagefold_vllm import releases

    releases.refuse_unserved(vllm.__version__, Path(vllm.__file__).parent)
    from pagefold.engines.vllm import _plugin

    _plugin.install()
