"""Times the decode of transformers' `generate` on a GPU, for each attention with a dynamic and a static cache.

    python benchmarks/generate_settings.py [--rows 32] [--context 4096]

The model is a random Llama with the shapes of Llama 3 8B, and all settings share its weights and take turns. With a
static cache transformers compiles the step and replays it, which a first round pays for. Rates are medians of the
later rounds. FlashAttention takes part where transformers can load it.
"""

import argparse
import copy
import statistics
from typing import Any

import torch
import transformers
from generate import measure

import pagefold.engines.transformers

SHAPES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
ATTENTIONS = "sdpa", "flash_attention_2", "flash_attention_3", "pagefold"


def with_attention(stock: Any, name: str) -> Any:
    model = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    if name == "pagefold":
        pagefold.engines.transformers.enable(model)
    else:
        model.set_attn_implementation(name)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"rows": 32, "context": 4096, "layers": 32, "new-tokens": 65, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if min(options.new_tokens - 1, options.rows, options.rounds, options.context, options.layers) < 1:
        parser.error("pass at least 2 new tokens, and at least 1 for the other numbers")

    length = -(-(options.context + options.new_tokens) // 16) * 16
    sizes = {"num_hidden_layers": options.layers, "vocab_size": 128256, "max_position_embeddings": length}
    config = transformers.LlamaConfig(**SHAPES, **sizes)
    with torch.device(options.device):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.randint(1, config.vocab_size, (options.rows, options.context))
    models = {}
    for name in ATTENTIONS:
        try:
            models[name] = with_attention(stock, name)
        except (ImportError, OSError, ValueError) as error:
            print(f"Without {name}: {str(error).splitlines()[0]}")

    static = transformers.StaticCache(config, length)  # one for all: at new addresses, a step is captured again
    rates: dict[tuple[str, str], list[float]] = {(name, kind): [] for name in models for kind in ("dynamic", "static")}
    for _ in range(1 + options.rounds):
        for (name, kind), measured in rates.items():
            static.reset()
            cache = {"past_key_values": static} if kind == "static" else {}
            measured.append(measure(models[name], prompts, options.new_tokens, **cache)[1])

    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {vars(options)}\n")
    medians = {setting: statistics.median(measured[1:]) for setting, measured in rates.items()}
    best = max(rate for (name, _), rate in medians.items() if name != "pagefold")
    print("| Attention | Cache | Tokens/s | Over the default | Over the best of the others |\n" + "|---" * 5 + "|")
    for (name, kind), rate in medians.items():
        print(f"| {name} | {kind} | {rate:.0f} | {rate / medians['sdpa', 'dynamic']:.2f} | {rate / best:.2f} |")


if __name__ == "__main__":
    main()
