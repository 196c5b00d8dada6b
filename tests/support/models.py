"""The real model that tests share, and a recording of what its attention layers are given.

    python tests/support/models.py FILE

writes the recording. With PAGEFOLD_TEST_RECORDING=FILE, a machine that cannot fetch the model tests on that instead.
"""

import functools
import os
import sys

import pytest
import torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDED_LAYERS = (0, 11, 18, 29)

_TEXT = """A lighthouse keeper on the northern coast wrote down the weather four times a day for thirty-one years.
On 14 March 1902 the entry reads: "Wind NNE, force 9; glass 28.4 and falling. No ships." Nobody asked him to keep the
second notebook, in which he counted birds. Today that notebook is the more valuable of the two. Why?

def mean(values):
    return sum(values) / len(values)  # 3 + 4 + 5 = 12, and 12 / 3 = 4

Der Leuchtturm steht noch, aber die Lampe brennt seit 1974 nicht mehr. Summarise all this in two sentences.
"""


def unavailable(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason}, and CI must not skip the real model")
    pytest.skip(reason)


@functools.cache
def _fetch():
    """The tokenizer, or why the model cannot be had. A machine with no network waits for the answer once."""
    try:
        import transformers

        transformers.AutoConfig.from_pretrained(SMOLLM2)
        return transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    except (ModuleNotFoundError, OSError) as error:
        return error


def smollm2_tokenizer():
    if isinstance(found := _fetch(), Exception):
        unavailable(f"{SMOLLM2} cannot be had: {str(found).splitlines()[0]}")
    return found


def load_smollm2():
    """A new float32 model on eager attention, and its tokenizer."""
    tokenizer = smollm2_tokenizer()
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, **options), tokenizer


def record():
    """`{layer: (q, k, v)}`, each float32 `[tokens, heads, dim]` after the rotary embedding."""
    model, tokenizer = load_smollm2()
    from transformers import AttentionInterface

    recording = {}

    def recorder(module, q, k, v, mask, **options):
        if module.layer_idx in RECORDED_LAYERS:
            recording[module.layer_idx] = tuple(states[0].transpose(0, 1).contiguous() for states in (q, k, v))
        return AttentionInterface()["sdpa"](module, q, k, v, None, **options)

    AttentionInterface.register("recorder", recorder)
    model.set_attn_implementation("recorder")
    turns = [{"role": "user", "content": _TEXT}, {"role": "assistant", "content": _TEXT}]
    with torch.no_grad():
        model.model(**tokenizer(tokenizer.apply_chat_template(turns, tokenize=False), return_tensors="pt"))
    return recording


def load_recording():
    path = os.environ.get("PAGEFOLD_TEST_RECORDING")
    return torch.load(path) if path else record()


if __name__ == "__main__":
    torch.save(record(), sys.argv[1])
