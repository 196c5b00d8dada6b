"""One vLLM engine. Each has a process of its own, in which these functions run."""

import os
import random
import sys
import time
from typing import Any

from pagefold._tools.race.jobs import Job

# The engine steps in this process, and speaks to nobody outside the machine.
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
# Kernels that are compiled at first use meet prefills, shared prefixes and decodes before any clock runs.
_WARM_UPS = (Job(40, 300, 8, shared=500), Job(1, 20000, 8))

_engine: Any = None


def start(on_pagefold: bool, arguments: dict[str, Any]) -> int:
    """Returns the model's longest request."""
    global _engine
    os.dup2(2, 1)  # vLLM logs to the standard output, which is the table's
    os.environ.update(_ENVIRONMENT | dict(os.environ) | {"PAGEFOLD_VLLM": str(int(on_pagefold))})
    from vllm import LLM

    if on_pagefold:  # a backend is chosen only for stock
        arguments = {name: value for name, value in arguments.items() if name != "attention_backend"}
    try:
        _engine = LLM(**arguments).llm_engine
    except (TypeError, ValueError) as error:  # pydantic's cannot be sent to another process
        raise ValueError(f"{'pagefold' if on_pagefold else 'stock'} did not start: {error}") from None
    if on_pagefold and "pagefold.engines.vllm._plugin" not in sys.modules:
        raise ValueError("vLLM did not load the plugin: install pagefold with pip, and name it in VLLM_PLUGINS if set")
    if arguments.get("load_format") == "dummy" and hasattr(_engine.model_config.hf_text_config, "index_topk"):
        _engine.apply_model(_spread_scores)
    return _engine.model_config.max_model_len


def _spread_scores(model: Any) -> None:
    """Dummy weights are so small that an indexer's scores would all tie as float16, which changes a top-k's work."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.data.fill_(1)
        elif ".indexer." in name and parameter.dtype.itemsize > 1:
            parameter.data *= 64


def warm_up(longest: int) -> None:
    """No request passes `longest`."""
    for job in _WARM_UPS:
        new = min(job.new, longest // 2)
        prompt = min(job.prompt, longest - new)
        run(job._replace(prompt=prompt, new=new, shared=min(job.shared, longest - new - prompt)), "warm-up")


def run(job: Job, seed: str) -> dict[str, float]:
    rng = random.Random(seed)
    prompts, arrivals = job.prompts(rng, _engine.model_config.get_vocab_size()), job.arrivals(rng)
    if job.cached:
        _serve(job._replace(new=1), prompts, arrivals)
    return job.figures(arrivals, _serve(job, prompts, arrivals))


def _serve(job: Job, prompts: list[list[int]], arrivals: list[float]) -> list[list[float]]:
    """The moments of each request's outputs: of all in a stream, and otherwise of the last."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    kind = RequestOutputKind.DELTA if job.rate else RequestOutputKind.FINAL_ONLY
    greedy = SamplingParams(temperature=0, max_tokens=job.new, ignore_eos=True, detokenize=False, output_kind=kind)
    outputs: list[list[float]] = [[] for _ in prompts]
    began, sent = time.perf_counter(), 0
    while sent < len(prompts) or _engine.has_unfinished_requests():
        while sent < len(prompts) and arrivals[sent] <= time.perf_counter() - began:
            (prompt,) = _engine.renderer.render_cmpl([{"prompt_token_ids": prompts[sent]}])
            _engine.add_request(str(sent), prompt, greedy)
            sent += 1
        if _engine.has_unfinished_requests():
            answers, now = _engine.step(), time.perf_counter() - began
            for answer in answers:
                outputs[int(answer.request_id)].append(now)
    return outputs


def stop() -> None:
    if _engine is not None:
        _engine.engine_core.shutdown()
