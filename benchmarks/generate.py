"""Times transformers' `generate` on SDPA and on pagefold, in turns, over the same weights and random prompts.

    python benchmarks/generate.py [--device cuda]

"Prompt" is the time to the first token. "Decode" is the rate of the later ones, from each round's mean step, so that
work done only in some steps counts. Each is the median of the rounds.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers

import pagefold as pf


class Clock:
    """A streamer. It is given the prompts, then each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(model: Any, prompts: torch.Tensor, new_tokens: int, **options: Any) -> tuple[float, float]:
    """Seconds to the first token, and tokens a second after it."""
    clock, greedy = Clock(), {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    options.setdefault("attention_mask", torch.ones_like(prompts))
    model.generate(prompts, **greedy, max_new_tokens=new_tokens, streamer=clock, **options)
    start, first, *later = clock.times
    return first - start, len(prompts) * len(later) / (later[-1] - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 4096], help="default: %(default)s")
    for name, default in {"rows": 1, "new-tokens": 33, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    if min(options.new_tokens - 1, options.rows, options.rounds, *options.contexts) < 1:
        parser.error("pass at least 2 new tokens, and at least 1 for the other numbers")

    loading = {"dtype": options.dtype, "attn_implementation": "sdpa", "use_kernels": False}
    stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, **loading).to(options.device)
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    pf.engines.transformers.enable(ours)

    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    print(f"{versions}, {options.dtype} on {options.device}, {torch.get_num_threads()} threads\n")
    print("| Context | Prompt, s: SDPA | pagefold | Speed-up | Decode, tokens/s: SDPA | pagefold | Speed-up |")
    print("|---" * 7 + "|")
    for context in options.contexts:
        seeded = torch.Generator().manual_seed(0)
        prompts = torch.randint(stock.config.vocab_size, (options.rows, context), generator=seeded).to(options.device)
        rounds: dict[Any, list[tuple[float, float]]] = {stock: [], ours: []}
        for model in rounds:
            measure(model, prompts[:, :128], 4)  # warms up
        for number in range(options.rounds):
            for model in (ours, stock) if number % 2 else (stock, ours):
                rounds[model].append(measure(model, prompts, options.new_tokens))
        (their_time, their_rate), (our_time, our_rate) = (
            map(statistics.median, zip(*each, strict=True)) for each in rounds.values()
        )
        prompt = f"{their_time:.2f} | {our_time:.2f} | {their_time / our_time:.2f}"
        print(f"| {context} | {prompt} | {their_rate:.1f} | {our_rate:.1f} | {our_rate / their_rate:.2f} |", flush=True)


if __name__ == "__main__":
    main()
