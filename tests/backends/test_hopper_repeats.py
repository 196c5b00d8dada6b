"""Each way in which keys reach Hopper's shared memory gives the same bits in call after call, on a full GPU.

A barrier that ends its phase early spoils one head in about one call of 40, which a single call would miss.
"""

import pytest
import torch
from backends.test_hopper import BF16, E4M3, hopper_plan, needs_hopper, queued_jobs
from support.cases import make_case
from support.choices import with_blocks

pytestmark = [pytest.mark.gpu, needs_hopper]

LLAMA = {"heads": (32, 8), "dims": (128, 128)}
MODELS = {
    "llama": LLAMA,
    "llama-e4m3": LLAMA | {"kv_dtype": E4M3},
    "llama-int8": LLAMA | {"kv_dtype": "int8_per_token"},
    "latent": {"heads": (128, 1), "dims": (576, 512), "latent": True},
}
STEPS = {"decode": [(1, 1024)] * 64, "prefill": [(1024, 4096)]}
PAGES = {  # their size, and how many are consecutive
    "scattered": (1, 2),
    "ranges": (1, 500),
    "consecutive": (1, 10**6),
    "of-4": (4, None),
    "of-16": (16, None),
}


def assert_repeats(case, plan):
    case.check(first := case.run(plan))
    assert torch.stack([(case.run(plan)[0] != first[0]).any() for _ in range(1500)]).sum() == 0


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("pages", PAGES)
@pytest.mark.parametrize("model", MODELS)
def test_no_block_is_read_before_it_has_come(model, pages, step, force_splits):
    force_splits(1 if step == "prefill" else None)
    size, consecutive = PAGES[pages]
    requests = [(64, 4096)] if (model, step) == ("latent", "prefill") else STEPS[step]
    case = make_case(requests, "cuda", dtype=BF16, page_size=size, consecutive=consecutive, **MODELS[model])
    plan = hopper_plan(case)
    if (model, pages, step) == ("llama", "scattered", "prefill"):
        assert queued_jobs(plan, "widening") > 0
    assert_repeats(case, plan)


@pytest.mark.parametrize("size", [4, 16])
def test_chosen_blocks(size):
    case = with_blocks(make_case([*STEPS["decode"], (200, 1024)], "cuda", dtype=BF16, **LLAMA), size, 512 // size)
    assert_repeats(case, hopper_plan(case))
