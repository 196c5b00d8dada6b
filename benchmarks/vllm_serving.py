"""Serves the same requests with stock vLLM and with PAGEFOLD_VLLM=1, in turn, and prints a table.

All requests arrive at once, with random tokens that share no prefix. Each run is a new engine with vLLM's defaults, and
follows one request that warms it up. A cell is the median of the rounds.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ENGINES = {"stock": "0", "pagefold": "1"}
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # by default the worker leaves one core idle
}


class AttentionClock:
    """Extends vLLM's worker. It times attention and cache writes on the host, which on a GPU says little."""

    model_runner: Any

    def start_clock(self) -> list[str]:
        """The names of the attention backends."""
        self._seconds = {"prefill": 0.0, "decode": 0.0}
        names = set()
        for layer in self.model_runner.compilation_config.static_forward_context.values():
            if hasattr(layer, "impl"):
                names.add(layer.attn_backend.get_name())
                for method in ("forward", "forward_mha", "forward_mqa", "do_kv_cache_update"):
                    if hasattr(layer.impl, method):
                        setattr(layer.impl, method, self._timed(getattr(layer.impl, method)))
        return sorted(names)

    def read_clock(self) -> dict[str, float]:
        """Seconds in the steps that prefill, decodes beside them included, and in the steps that only decode."""
        return self._seconds

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **options)
            requests = self.model_runner.input_batch.num_reqs
            tokens = self.model_runner.query_start_loc.np[requests]
            self._seconds["decode" if tokens == requests else "prefill"] += time.perf_counter() - start
            return result

        return timed


def serve(arguments: argparse.Namespace, engine: str) -> dict[str, float]:
    os.environ |= ENVIRONMENT | os.environ.copy() | {"PAGEFOLD_VLLM": ENGINES[engine]}
    from vllm import LLM, SamplingParams

    llm = LLM(
        arguments.model,
        dtype=arguments.dtype,
        enforce_eager=arguments.eager,
        max_model_len=arguments.prompt + arguments.output,
        disable_log_stats=False,
        worker_extension_cls=f"{Path(__file__).stem}.AttentionClock",
    )
    rng, words = random.Random(0), range(llm.llm_engine.model_config.get_vocab_size())
    warm_up, *prompts = (rng.choices(words, k=arguments.prompt) for _ in range(1 + arguments.requests))
    options = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    llm.generate([warm_up], SamplingParams(max_tokens=4, **options), use_tqdm=False)
    backends = llm.collective_rpc("start_clock")[0]
    if any(name.startswith("PAGEFOLD") != (engine == "pagefold") for name in backends):
        raise RuntimeError(f"the {engine} run got {backends}: install pagefold, and name it in VLLM_PLUGINS if set")

    results = llm.generate(prompts, SamplingParams(max_tokens=arguments.output, **options), use_tqdm=False)
    attention = llm.collective_rpc("read_clock")[0]
    llm.llm_engine.engine_core.shutdown()
    start = min(result.metrics.queued_ts for result in results)
    firsts = [result.metrics.first_token_ts - start for result in results]
    total = max(result.metrics.last_token_ts for result in results) - start
    return {
        "Mean time to first token, s": statistics.mean(firsts),
        "Output tokens per second": arguments.requests * arguments.output / total,
        "Steps that prefill, s": max(firsts),
        "Attention in them, s": attention["prefill"],
        "Steps that only decode, s": total - max(firsts),
        "Attention in those, s": attention["decode"],
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text}: pass at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--dtype", default="auto", help="as for vLLM")
    parser.add_argument("--requests", type=positive, default=16, help="how many")
    parser.add_argument("--prompt", type=positive, default=2048, help="tokens of each prompt")
    parser.add_argument("--output", type=positive, default=128, help="tokens of each answer")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each engine")
    parser.add_argument("--eager", action="store_true", help="do not compile the model")
    arguments = parser.parse_args()

    runs: dict[str, list[dict[str, float]]] = {engine: [] for engine in ENGINES}
    for _ in range(arguments.rounds):
        for engine in ENGINES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs[engine].append(process.submit(serve, arguments, engine).result())
            print(engine, {figure: round(value, 2) for figure, value in runs[engine][-1].items()}, file=sys.stderr)
    print("| | Stock | pagefold | Gain |\n|---|---|---|---|")
    for figure in runs["stock"][0]:
        stock, ours = (statistics.median(run[figure] for run in runs[engine]) for engine in ENGINES)
        less, more = (ours, stock) if figure.endswith(", s") else (stock, ours)
        print(f"| {figure} | {stock:.2f} | {ours:.2f} | {f'{more / less:.2f}' if less else ''} |")


if __name__ == "__main__":
    main()
