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
from support.tiny_models import GREEDY, cache_of, enable, paged_layers, transformers

import pagefold as pf

LENGTHS = [3, 20]
TOLERANCE = 2e-4


def logits_of(model, lengths):
    """Of real tokens: with a cache, without, and generated. And the cache that `generate` leaves."""
    inputs = prompts_for(model, lengths)
    real = inputs.get("decoder_attention_mask", inputs.get("attention_mask")).bool()
    passes = [model(**inputs, use_cache=use_cache).logits[real] for use_cache in (True, False)]
    options = GREEDY | {"max_new_tokens": 6, "bos_token_id": 1}
    generated = transformers.GenerationMixin.generate(model, **copy.deepcopy(inputs), **options)
    return torch.cat([*passes, *generated.logits]), cache_of(generated)


def distance(logits, expected):
    return (logits - expected).abs().max() / expected.abs().max()


def reads_padding(model):
    """Whether eager attention's real tokens depend on the padding's, or on what a token gets that sees nothing."""
    inputs = prompts_for(model, LENGTHS)
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    padding = inputs[name] == 0
    first, second = (model(**inputs | {name: inputs[name].masked_fill(padding, token)}).logits for token in (0, 5))
    return distance(first[~padding], second[~padding]) > TOLERANCE


@torch.no_grad()
def verdict(model_type):
    for attempt in ATTEMPTS:
        try:
            model = eager_model(model_type, attempt)
            lengths = LENGTHS[1:] * 2 if reads_padding(model) else LENGTHS
            expected, _ = logits_of(model, lengths)
            if not expected.isfinite().all() or not expected.any():
                raise ArithmeticError("its logits are not finite, or all 0")
            break
        except Exception as error:
            failure = failure if attempt else error  # noqa: F821 (the first says most)
    else:
        return f"not built: {failure!r}"
    try:
        with (
            mock.patch.object(pf, "plan", wraps=pf.plan) as plan,
            mock.patch.object(pf.mla, "plan", wraps=pf.mla.plan) as mla_plan,
        ):
            logits, cache = logits_of(enable(model), lengths)
    except ValueError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"WRONG: {error!r}"
    if not (error := (logits - expected).abs().max() / expected.abs().max()) < TOLERANCE:
        return f"WRONG: by {error:.1e}"
    if not (plan.called or mla_plan.called):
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
