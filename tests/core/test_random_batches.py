"""Seeded random batches against the reference, on every kernel."""

import random

import pytest
import torch
from support.cases import make_case, random_step

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# A GPU kernel is compiled for each model, so many steps share a few of them.
MODELS = {
    "gqa-bf16": {"heads": (8, 2), "dims": (128, 128), "dtype": torch.bfloat16},
    "mha-fp32": {"heads": (2, 2), "dims": (32, 32), "dtype": torch.float32, "page_size": 1, "alibi": True},
    "odd-fp16": {"heads": (3, 1), "dims": (72, 40), "page_size": 7, "softcap": 3.0, "index_dtype": torch.int64},
    "ragged-bf16": {"heads": (2, 2), "dims": (192, 128), "dtype": torch.bfloat16, "page_size": None},
    "e4m3-bf16": {"heads": (10, 2), "dtype": torch.bfloat16, "kv_dtype": E4M3, "page_size": 32, "alibi": True},
    "e5m2-fp16": {"heads": (4, 1), "dims": (80, 80), "kv_dtype": E5M2, "page_size": 256, "softcap": 20.0},
    "e4m3-fp32": {"heads": (4, 2), "dims": (17, 33), "dtype": torch.float32, "kv_dtype": E4M3, "page_size": None},
    "latent-bf16": {"heads": (6, 1), "dims": (160, 128), "dtype": torch.bfloat16, "page_size": 64, "latent": True},
    "latent-e4m3": {
        "heads": (20, 1),
        "dims": (50, 19),
        "kv_dtype": E4M3,
        "page_size": 5,
        "latent": True,
        "alibi": True,
    },
}


@pytest.mark.parametrize("model", MODELS)
def test_matches_the_reference(target, model, force_splits):
    base = 1000 * list(MODELS).index(model)
    for seed in range(base, base + (3 if target.interpreted else 40)):
        rng, generator = random.Random(-seed), torch.Generator().manual_seed(seed)
        arguments = MODELS[model] | random_step(seed, longest=80 if target.interpreted else rng.choice([80, 400]))
        heads = arguments["heads"][0]
        if arguments.pop("alibi", False):
            arguments["alibi_slopes"] = torch.rand(heads, generator=generator) / 4
        if rng.random() < 0.3:
            arguments["sink_logits"] = 2 * torch.randn(heads, generator=generator)
        if rng.random() < 0.3:
            arguments["scale"] = rng.choice([0.02, 0.2, -0.1, 0.0])
        force_splits(rng.choice([None, None, 1, 2, 5]))
        case = make_case(device=target.device, **arguments)
        hints = {"max_query_len": rng.choice([None, None, 1, 500]), "max_seq_len": rng.choice([None, None, 3])}
        try:
            case.check(case.run(case.plan(**hints)))
        except AssertionError as error:
            error.add_note(f"seed {seed}: {arguments} {hints}")
            raise
