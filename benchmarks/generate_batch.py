"""Times transformers' `generate_batch` on its own attention and on pagefold, over the same random prompts.

    python benchmarks/generate_batch.py [--device cuda]

"Prompts" is the time until every request has its first token, and "decode" the rate of the tokens after that.
"""

import argparse
import time
from typing import Any

import torch
import transformers

import pagefold as pf

PAGE_SIZE = 256  # transformers' default


def generate(model: Any, prompts: list[list[int]], new_tokens: int, limits: Any) -> tuple[float, list[Any]]:
    """When it started, and the results. The cache is sized for them: by default it would fill the machine."""
    pages = 2 * len(prompts) * -(-(len(prompts[0]) + new_tokens) // PAGE_SIZE)
    batching = transformers.ContinuousBatchingConfig(num_blocks=pages, **limits)
    generation = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    start = time.perf_counter()
    results = list(model.generate_batch(prompts, generation, batching, record_timestamps=True).values())
    if len(results) < len(prompts) or any(result.error for result in results):
        raise SystemExit("generate_batch failed: see its log above")
    return start, results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attention", nargs="+", default=["sdpa", "pagefold"], help="the first is the baseline")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    for name, default in {"requests": 16, "prompt-tokens": 2048, "new-tokens": 32, "step-tokens": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--step-requests", type=int, help="the most in a step. SDPA's dense mask spans them all")
    options = parser.parse_args()
    limits = {"max_batch_tokens": options.step_tokens, "max_requests_per_batch": options.step_requests}

    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    print(f"{versions}, {options.dtype} on {options.device}, {torch.get_num_threads()} threads\n")
    print("| Attention | Prompts, s | Decode, tokens/s | Total, s | Speed-up | Same answers |\n" + "|---" * 6 + "|")
    baseline = None
    for attention in options.attention:
        loading = {"dtype": options.dtype, "use_kernels": False}
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, **loading).to(options.device)
        if attention == "pagefold":
            pf.engines.transformers.enable(model)
        else:
            model.set_attn_implementation(attention)
        shape, seeded = (options.requests, options.prompt_tokens), torch.Generator().manual_seed(0)
        prompts = torch.randint(model.config.vocab_size, shape, generator=seeded).tolist()
        generate(model, [prompt[:64] for prompt in prompts[:2]], 4, limits)  # warms up
        start, results = generate(model, prompts, options.new_tokens, limits)

        stamps = [stamp for result in results for stamp in result.timestamps]
        prompted, end = max(result.timestamps[0] for result in results), max(stamps)
        decode = sum(stamp > prompted + 1e-3 for stamp in stamps) / max(end - prompted, 1e-3)
        answers = [result.generated_tokens for result in results]
        baseline = baseline or (end - start, answers)
        same = sum(ours == theirs for ours, theirs in zip(answers, baseline[1], strict=True))
        times = f"{prompted - start:.1f} | {decode:.1f} | {end - start:.1f} | {baseline[0] / (end - start):.2f}"
        print(f"| {attention} | {times} | {same} of {len(answers)} |", flush=True)


if __name__ == "__main__":
    main()
