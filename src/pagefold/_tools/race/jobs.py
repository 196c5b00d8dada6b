"""The jobs of a race, and the figures that they yield."""

import itertools
import random
import re
import statistics
from typing import NamedTuple


class Job(NamedTuple):
    requests: int
    prompt: int  # a request's own tokens
    new: int
    shared: int = 0  # tokens ahead of every prompt
    cached: bool = False  # prompts are in the prefix cache before the clock starts
    rate: float | None = None  # requests a second, at random moments. Otherwise all arrive at once
    repeats: int = 1  # in a round. The host's noise weighs most on a short job

    @property
    def length(self) -> int:
        return self.shared + self.prompt + self.new

    def prompts(self, rng: random.Random, vocabulary: int) -> list[list[int]]:
        prefix = rng.choices(range(vocabulary), k=self.shared)
        return [prefix + rng.choices(range(vocabulary), k=self.prompt) for _ in range(self.requests)]

    def arrivals(self, rng: random.Random) -> list[float]:
        """In seconds from the start."""
        gaps = (rng.expovariate(self.rate) if self.rate else 0.0 for _ in range(self.requests - 1))
        return [0.0, *itertools.accumulate(gaps)]

    def figures(self, arrivals: list[float], outputs: list[list[float]]) -> dict[str, float]:
        """`outputs` has the moments at which each request was answered. Less is better."""
        if not self.rate:
            return {"s": max(moments[-1] for moments in outputs)}
        waits = {
            "first token": [moments[0] - arrival for arrival, moments in zip(arrivals, outputs, strict=True)],
            "between tokens": [later - earlier for each in outputs for earlier, later in itertools.pairwise(each)],
        }
        return {
            f"{name}, p{percent}, ms": 1e3 * statistics.quantiles(seconds, n=100, method="inclusive")[percent - 1]
            for name, seconds in waits.items()
            for percent in (50, 99)
        }


JOBS = {
    "one-user": Job(1, 1000, 128, repeats=5),
    "chat": Job(128, 1000, 200),
    "long": Job(2, 60000, 100),
    "shared": Job(128, 100, 100, shared=16000),
    "long-decode": Job(8, 16000, 200, cached=True),
    "arrivals": Job(80, 1000, 100, rate=20),
}


def job_named(name: str) -> Job:
    if own := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)\+([1-9]\d*)(:cached)?", name):
        return Job(int(own[1]), int(own[2]), int(own[3]), cached=bool(own[4]))
    if name not in JOBS:
        form = "REQUESTSxPROMPT+NEW, such as 16x2048+128 or 32x16000+200:cached"
        raise ValueError(f"--jobs has {name!r}: pass {', '.join(JOBS)}, or {form}")
    return JOBS[name]
