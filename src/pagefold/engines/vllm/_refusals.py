"""What the plugin and both backends say when they cannot serve."""

from typing import Any

from torch import Tensor

REMEDY = "unset PAGEFOLD_VLLM to run vLLM's own kernels"


def refuse_mixed_causality(step: Any) -> None:
    if isinstance(step.causal, Tensor):
        raise ValueError(
            f"causal differs from request to request, as in a diffusion model, but pagefold's MLA is causal: {REMEDY}"
        )


def refuse_settings(config: Any, own: dict[str, object]) -> None:
    """For a model whose layers are of its own class. `own` names more settings, each with whether it is made."""
    from vllm import envs

    model, parallel = config.model_config, config.parallel_config
    present = own | {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "microbatches": parallel.use_ubatching,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "images that are seen both ways (language_model_only=True leaves them out)": model.is_mm_prefix_lm,
    }
    if causes := [cause for cause, there in present.items() if there]:
        raise ValueError(f"pagefold cannot serve this model with {', '.join(causes)}: change that, or {REMEDY}")


def refuse_specialised_decode(config: Any) -> None:
    """vLLM has by now turned `monokernel` into its other spelling."""
    options = config.additional_config
    if isinstance(options, dict) and options.get("decode_backend") == "latency_specialized":
        raise ValueError(
            "monokernel, or decode_backend=latency_specialized, attends by kernels of its own, past any backend: "
            f"leave it out, or {REMEDY}"
        )


def refuse_sharding(present: dict[str, object]) -> None:
    if causes := [cause for cause, there in present.items() if there]:
        raise ValueError(
            f"pagefold has no decode context parallelism with {', '.join(causes)}: "
            f"set decode_context_parallel_size=1, or {REMEDY}"
        )
