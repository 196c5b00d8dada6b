"""One engine. Each has a process of its own, in which these functions run."""

import os
import random
from typing import Any

from pagefold._tools.race.in_sglang import Sglang
from pagefold._tools.race.in_vllm import Vllm
from pagefold._tools.race.jobs import Job

Kind = type[Vllm] | type[Sglang]
KINDS: dict[str, Kind] = {"vllm": Vllm, "sglang": Sglang}

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # an engine speaks to nobody outside the machine
# Kernels that are compiled at first use meet prefills, shared prefixes and decodes before any clock runs.
_WARM_UPS = (Job(40, 300, 8, shared=500), Job(1, 20000, 8))

_engine: Any = None


def start(kind: Kind, on_pagefold: bool, arguments: dict[str, Any]) -> int:
    """Returns the model's longest request."""
    global _engine
    os.dup2(2, 1)  # engines log to the standard output, which is the table's
    os.environ.update(_LOOPBACK | kind.ENVIRONMENT | dict(os.environ))
    try:
        _engine = kind(on_pagefold, arguments)
    except (TypeError, ValueError) as error:  # pydantic's cannot be sent to another process
        raise ValueError(f"{'pagefold' if on_pagefold else 'stock'} did not start: {error}") from None
    return _engine.longest


def warm_up(longest: int) -> None:
    """No request passes `longest`."""
    for job in _WARM_UPS:
        new = min(job.new, longest // 2)
        prompt = min(job.prompt, longest - new)
        run(job._replace(prompt=prompt, new=new, shared=min(job.shared, longest - new - prompt)), "warm-up")


def run(job: Job, seed: str) -> dict[str, float]:
    rng = random.Random(seed)
    prompts, arrivals = job.prompts(rng, _engine.vocabulary), job.arrivals(rng)
    if job.cached:
        _engine.serve(job._replace(new=1), prompts, arrivals)
    return job.figures(arrivals, _engine.serve(job, prompts, arrivals))


def stop() -> None:
    if _engine is not None:
        _engine.stop()
