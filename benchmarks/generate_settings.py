"""Times transformers' `generate` on a GPU, for each attention with a dynamic and a static cache.

    python benchmarks/generate_settings.py [--rows 32] [--context 4096] [--padded] [--prompt]

The model is a random Llama with the shapes of Llama 3 8B, and all settings share its weights and take turns. Decode
starts from a cache of random keys. With a static cache transformers compiles the step and replays it, which a first
round pays for. Figures are medians of the later rounds. FlashAttention takes part where transformers can load it.
"""

import argparse
import copy
import statistics
from typing import Any, NamedTuple

import torch
import transformers
from generate import measure

import pagefold.engines.transformers

SHAPES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
ATTENTIONS = "sdpa", "flash_attention_2", "flash_attention_3", "pagefold"


class Job(NamedTuple):
    rows: int = 32
    context: int = 4096
    padded: bool = False  # on the left, so that the rows have from all to half of the context
    prompt: bool = False  # the prompt is run and timed, and not the decode
    new_tokens: int = 33


def random_llama(layers: int, device: str) -> Any:
    config = transformers.LlamaConfig(**SHAPES, num_hidden_layers=layers, vocab_size=128256)
    config.max_position_embeddings = 131072
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def with_attention(stock: Any, name: str) -> Any:
    model = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    if name == "pagefold":
        pagefold.engines.transformers.enable(model)
    else:
        model.set_attn_implementation(name)
    return model


def static_cache(model: Any, job: Job) -> Any:
    return transformers.StaticCache(model.config, -(-(job.context + job.new_tokens) // 16) * 16)


def milliseconds(model: Any, cache: Any, job: Job) -> float:
    """Of the prompt, or of a decode step."""
    config, device = model.config, model.device
    prompts = torch.randint(1, config.vocab_size, (job.rows, job.context), device=device)
    padding = torch.arange(job.rows, device=device) * job.padded * job.context // (2 * job.rows)
    mask = (torch.arange(job.context, device=device) >= padding[:, None]).long()
    cache.reset()
    if job.prompt:
        options = {"attention_mask": mask, "past_key_values": cache, "disable_compile": True}
        return 1e3 * measure(model, prompts, 2, **options)[0]
    shape = 2, job.rows, config.num_key_value_heads, job.context - 1, config.head_dim
    keys, values = torch.randn(shape, dtype=model.dtype, device=device)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, values, layer)
    return 1e3 * job.rows / measure(model, prompts, job.new_tokens, attention_mask=mask, past_key_values=cache)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (Job._field_defaults | {"layers": 32, "rounds": 3}).items():
        kind = {"action": "store_true"} if default is False else {"type": int, "help": "default: %(default)s"}
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, **kind)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    job = Job(*(getattr(options, name) for name in Job._fields))
    if min(job.new_tokens - 1, job.context - 1, job.rows, options.rounds, options.layers) < 1:
        parser.error("pass at least 2 for the new tokens and the context, and at least 1 for the other numbers")

    stock, models = random_llama(options.layers, options.device), {}
    for name in ATTENTIONS:
        try:
            models[name] = with_attention(stock, name)
        except (ImportError, OSError, ValueError) as error:
            print(f"Without {name}: {str(error).splitlines()[0]}")

    static = static_cache(stock, job)  # one for all: at new addresses, a step is captured again
    times: dict[tuple[str, str], list[float]] = {(name, kind): [] for name in models for kind in ("dynamic", "static")}
    for _ in range(1 + options.rounds):
        for (name, kind), measured in times.items():
            cache = static if kind == "static" else transformers.DynamicCache(config=stock.config)
            measured.append(milliseconds(models[name], cache, job))

    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {vars(options)}\n")
    medians = {setting: statistics.median(measured[1:]) for setting, measured in times.items()}
    best = min(time for (name, _), time in medians.items() if name != "pagefold")
    print("| Attention | Cache | ms | Speed over the default | Over the best of the others |\n" + "|---" * 5 + "|")
    for (name, kind), time in medians.items():
        print(f"| {name} | {kind} | {time:.2f} | {medians['sdpa', 'dynamic'] / time:.2f} | {best / time:.2f} |")


if __name__ == "__main__":
    main()
