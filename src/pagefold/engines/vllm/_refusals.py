"""What the plugin and both backends say when they cannot serve."""

from typing import Any

from torch import Tensor

REMEDY = "unset PAGEFOLD_VLLM to run vLLM's own kernels"


def refuse_mixed_causality(step: Any) -> None:
    if isinstance(step.causal, Tensor):
        raise ValueError(
            f"causal differs from request to request, as in a diffusion model, but pagefold's MLA is causal: {REMEDY}"
        )


def refuse_sharding(present: dict[str, object]) -> None:
    if causes := [cause for cause, there in present.items() if there]:
        raise ValueError(
            f"pagefold has no decode context parallelism with {', '.join(causes)}: "
            f"set decode_context_parallel_size=1, or {REMEDY}"
        )
