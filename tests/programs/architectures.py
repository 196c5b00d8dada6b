"""Builds a tiny random model of each architecture that transformers has, and compares pagefold with eager attention.

    PYTHONPATH=tests python -m programs.architectures [MODEL_TYPE ...]

Each must be right or refused. One that cannot be built with all its kinds of layer does not count. "In place" says
that its cache is not paged, and "without padding" that eager attention has no one result for a padded batch. Run it for
a new version of transformers: it takes a few minutes.
"""

import collections
import copy
import sys
from unittest import mock

import torch
from support.any_model import ATTEMPTS, classes, eager_model, prompts_for
from support.media_inputs import media_inputs
from support.tiny_models import GREEDY, cache_of, enable, paged_layers, transformers

from pagefold._backends import dispatch
from pagefold._contract.calls import AttentionCall, SparseCall
from pagefold._core.memo import checked_calls

LENGTHS = [3, 20]
TOLERANCE = 2e-4


def own_logits(model, inputs):
    """The last column's in each forward call of the model's own `generate`, and the last cache."""
    found, head = [], getattr(model, "lm_head", None)  # some call `forward` itself, which runs no hook

    def note(part, _, output):
        if (logits := output if part is head else getattr(output, "logits", None)) is not None:
            found.append((logits[:, -1].clone(), None if part is head else cache_of(output)))

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_forward_hook(note):
        model.generate(**inputs, max_new_tokens=6)
    return torch.cat([logits for logits, _ in found]), found[-1][1]


def logits_of(model, lengths, pad_token=0):
    """Of real tokens: with a cache, without, and generated. And the cache that `generate` leaves."""
    if inputs := media_inputs(model, lengths, pad_token):
        return own_logits(model, inputs)
    inputs = prompts_for(model, lengths)
    real = inputs.get("decoder_attention_mask", inputs.get("attention_mask")).bool()
    inputs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"][~real] = pad_token
    passes = [model(**inputs, use_cache=use_cache).logits for use_cache in (True, False)]
    if model.config._attn_implementation == "pagefold" and not all(
        each.isfinite().all() for each in passes
    ):  # a masked mean would be NaN
        raise ArithmeticError("its logits are not all finite")
    options = GREEDY | {"max_new_tokens": 6, "bos_token_id": 1}
    generated = transformers.GenerationMixin.generate(model, **copy.deepcopy(inputs), **options)
    return torch.cat([*(each[real] for each in passes), *generated.logits]), cache_of(generated)


def distance(logits, expected):
    return (logits - expected).abs().max() / expected.abs().max()


@torch.no_grad()
def verdict(model_type):
    for attempt in ATTEMPTS:
        try:
            model = eager_model(model_type, attempt)
            expected, _ = logits_of(model, lengths := LENGTHS)
            if not distance(logits_of(model, lengths, pad_token=5)[0], expected) < TOLERANCE:  # its padding leaks
                expected, _ = logits_of(model, lengths := LENGTHS[1:] * 2)
            if not expected.isfinite().all() or not expected.any():
                raise ArithmeticError("its logits are not finite, or all 0")
            break
        except Exception as error:
            failure = failure if attempt else error  # noqa: F821 (the first says most)
    else:
        return f"not built: {failure!r}"
    try:
        with mock.patch.object(dispatch, "bind", wraps=dispatch.bind) as bind:
            checked_calls.clear()
            logits, cache = logits_of(enable(model), lengths)
    except ValueError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"WRONG: {error!r}"
    if not (error := (logits - expected).abs().max() / expected.abs().max()) < TOLERANCE:
        return f"WRONG: by {error:.1e}"
    if not any(isinstance(call.args[0], (AttentionCall, SparseCall)) for call in bind.call_args_list):
        return "WRONG: it never reached pagefold"
    return (
        "right" + " in place" * (cache is None or not paged_layers(cache)) + " without padding" * (lengths != LENGTHS)
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    counts = collections.Counter()
    for name in sys.argv[1:] or classes():
        print(name, found := verdict(name).partition("\n")[0], flush=True)
        counts[found.partition(":")[0]] += 1
    print(dict(counts))
    sys.exit(bool(counts["WRONG"]))
