"""Runs a Hugging Face transformers model on pagefold. Importing this registers `attn_implementation="pagefold"`."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "transformers is not installed: pip install 'pagefold[transformers]'", name="transformers"
    ) from error

from pagefold.engines.transformers import _enable
from pagefold.engines.transformers._enable import enable

_enable.register()

__all__ = ["enable"]
