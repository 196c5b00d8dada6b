"""Measures what each cache format costs a model in accuracy, and prints CSV.

    python benchmarks/cache_formats.py [--model NAME] [--device cuda] [--text FILE]

The default text is the documentation that CPython ships as `pydoc_data.topics` (Python Software Foundation). Weights
are float32, and every position attends to keys and values that it reads from the cache.

Perplexity, and KL divergence from the bfloat16 cache's predictions, are over passages spread through the text. For
recall, lists of 8 random words are hidden at even depths of a longer passage. Each list is then begun again, and each
of its last 3 words counts if it is the likeliest token after the true words before it.

An "error" is the standard error of the difference from bfloat16, over passages or over lists.
"""

import argparse
import random
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import pagefold as pf

FORMATS: dict[str, Any] = {
    "bfloat16": torch.bfloat16,  # the first is the baseline
    "float32": torch.float32,  # shows what the baseline's own rounding comes to
    "float8_e4m3fn": torch.float8_e4m3fn,
    "int8_per_token": "int8_per_token",
    "fp8_per_token": "fp8_per_token",
    "nvfp4": "nvfp4",
    "fp8_per_token/nvfp4": ("fp8_per_token", "nvfp4"),
}
LISTS, WORDS, ASKED = 32, 8, 3  # in a context, in a list, and at its end
VOCABULARY = 2000  # the tokenizer's first words of six letters or more


def passages(text: Tensor, count: int, length: int) -> Tensor:
    return text[: len(text) // count * count].view(count, -1)[:, :length]


def predict(model: Any, passage: Tensor) -> tuple[Tensor, Tensor]:
    """For each format, the mean loss and the mean KL divergence, in nats."""
    losses, divergences, baseline = [], [], None
    for format in FORMATS.values():
        pf.engines.transformers.enable(model, cache_format=format)
        logs = model(passage[None, :-1]).logits[0].log_softmax(-1)
        baseline = logs if baseline is None else baseline
        losses.append(torch.nn.functional.nll_loss(logs, passage[1:]))
        divergences.append((baseline.exp() * (baseline - logs)).sum(-1).mean())
    return torch.stack(losses), torch.stack(divergences)


def recall(model: Any, passage: Tensor, lists: Tensor) -> Tensor:
    """`[lists, formats]`: the share of the asked words that are right. `lists` has a line break at either end."""
    context, shares = passage.view(len(lists), -1).clone(), []
    context[:, : lists.shape[1]] = lists
    for format in FORMATS.values():
        pf.engines.transformers.enable(model, cache_format=format)
        cache = transformers.DynamicCache()
        model(context.view(1, -1), past_key_values=cache, logits_to_keep=1)
        cache.batch_repeat_interleave(len(lists))  # the questions share the context's pages
        answers = model(lists[:, :-2], past_key_values=cache, logits_to_keep=ASKED).logits.argmax(-1)
        shares.append((answers == lists[:, -1 - ASKED : -1]).float().mean(1))
    return torch.stack(shares, 1)


def with_errors(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Of `[samples, formats]`."""
    return samples.mean(0), (samples - samples[:, :1]).std(0) / len(samples) ** 0.5


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    for name, default in {"passages": 12, "passage-tokens": 1024, "contexts": 4, "context-tokens": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    if min(options.passages - 1, options.passage_tokens, options.contexts) < 1:
        parser.error("pass at least 2 passages, and at least 1 for the other numbers")
    if options.context_tokens % LISTS or options.context_tokens < LISTS * (WORDS + 2):
        parser.error(f"--context-tokens: pass a multiple of {LISTS}, from {LISTS * (WORDS + 2)} up")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prose = options.text.read_text("utf-8") if options.text else "\n".join(topics[name] for name in sorted(topics))
    text = torch.tensor(tokenizer.encode(prose, verbose=False), device=options.device)
    if len(text) < max(options.passages * (options.passage_tokens + 1), options.contexts * options.context_tokens):
        parser.error(f"the text has only {len(text)} tokens: pass a longer --text, or fewer passages and contexts")
    loading = {"dtype": torch.float32, "use_kernels": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, **loading).to(options.device)

    scored = [predict(model, passage) for passage in passages(text, options.passages, options.passage_tokens + 1)]
    (loss, loss_error), (kl, kl_error) = (with_errors(torch.stack(each)) for each in zip(*scored, strict=True))

    words = [token for token in range(len(tokenizer)) if re.fullmatch(" [a-z]{6,}", tokenizer.decode([token]))]
    line, rng, shares = tokenizer.encode("\n", add_special_tokens=False)[-1], random.Random(0), []
    for passage in passages(text, options.contexts, options.context_tokens):
        lists = text.new_tensor(rng.sample(words[:VOCABULARY], LISTS * WORDS)).view(LISTS, WORDS)
        shares.append(recall(model, passage, torch.nn.functional.pad(lists, (1, 1), value=line)))
    share, share_error = with_errors(torch.cat(shares))

    print('format,perplexity,error,"KL, nats",error,"recall, %",error')
    columns = loss.exp(), loss.exp() * loss_error, kl, kl_error, 100 * share, 100 * share_error
    for name, row in zip(FORMATS, torch.stack(columns, 1).tolist(), strict=True):
        print("{},{:.3f},{:.3f},{:.5f},{:.5f},{:.1f},{:.1f}".format(name, *row))


if __name__ == "__main__":
    main()
