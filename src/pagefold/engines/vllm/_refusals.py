"""What the plugin and both backends say when they cannot serve."""

from typing import Any

from torch import Tensor

REMEDY = "unset PAGEFOLD_VLLM to run vLLM's own kernels"


def refuse_mixed_causality(step: Any) -> None:
    if isinstance(step.causal, Tensor):
        raise ValueError(
            f"causal differs from request to request, as in a diffusion model, and a plan has one mask: {REMEDY}"
        )
