"""Hopper's lists of chosen keys, and its bias. tests/core has what all back ends must do with them."""

import random
import re

import pytest
import torch
from backends.test_hopper import BF16, E4M3, LLAMA, hopper_plan, needs_hopper, needs_nvrtc
from support.cases import assert_same_bits, make_case
from support.choices import random_choices, with_bias, with_blocks

import pagefold as pf
from pagefold._backends.hopper import compiler, variant

MODELS = {  # and the size of their blocks
    "minimax-m3": ({"heads": (32, 2), "dims": (128, 128), "page_size": 128}, 128),
    "minimax-m3-fp8": ({"heads": (32, 2), "dims": (128, 128), "page_size": 128, "kv_dtype": E4M3}, 128),
    "qwen-qsa": ({"heads": (24, 2), "dims": (256, 256)}, 4),
    "step5": ({"heads": (32, 2), "dims": (192, 192), "page_size": 64}, 8),
    "glm-flash": ({"heads": (16, 1), "dims": (512, 512), "latent": True, "page_size": 64}, 4),
    "512": ({"heads": (16, 2), "dims": (512, 512)}, 16),
    "int8": ({"kv_dtype": "int8_per_token"}, 32),
    "nvfp4-single-keys": ({"kv_dtype": "nvfp4", "heads": (3, 3)}, 1),
}


@needs_nvrtc
@pytest.mark.parametrize(("source", "unit"), [("plan/lists.cu", 4), ("dense/attend.cu", 16)])
def test_the_kernels_of_blocks_compile_cleanly_without_spills(source, unit):
    _, report = compiler.build(source, variant.Variant(LLAMA._replace(heads=128), 132, list_unit=unit).header())
    assert not re.search(r"warning|Performance Loss|[1-9]\d* bytes spill", report), report


def check_on_hopper(case):
    plan = hopper_plan(case)
    result = case.run(plan)
    assert plan.explain().startswith("hopper: "), plan.explain()
    case.check(result)
    for _ in range(3):
        assert_same_bits(case.run(plan), result)


@pytest.mark.gpu
@needs_hopper
class TestOnHopper:
    @pytest.mark.parametrize("model", MODELS)
    def test_random_blocks(self, model, force_splits):
        geometry, size = MODELS[model]
        for seed in range(8):
            force_splits(random.Random(seed).choice([None, 1, 3]))
            check_on_hopper(random_choices(seed, "cuda", bias=False, sizes=[size], longest=400, dtype=BF16, **geometry))

    @pytest.mark.parametrize("model", MODELS)
    def test_more_lists_than_processors(self, model):
        geometry, size = MODELS[model]
        case = make_case([(1, 3000), (700, 2500), (4, 2000)], "cuda", dtype=BF16, **geometry)
        check_on_hopper(with_blocks(case, size, 512 // size, tail=True))

    @pytest.mark.parametrize("model", MODELS)
    def test_decodes_in_stripes(self, model, force_splits):
        """Lists are shorter than their room, or longer by a tail, and stripes hold many tiles or a part of one."""
        geometry, size = MODELS[model]
        for seed, (requests, splits) in enumerate([(1, None), (5, None), (150, None), (5, 3), (5, 1)]):
            force_splits(splits)
            lengths = random.Random(seed).choices([1, 130, 700, 1531, 2048], k=requests)
            case = make_case([(1, length) for length in lengths], "cuda", dtype=BF16, padding=seed % 2, **geometry)
            check_on_hopper(with_blocks(case, size, 768 // size, each_head=seed != 1, tail=seed < 3, seed=seed))

    @pytest.mark.parametrize("by", ["position", "distance"])
    @pytest.mark.parametrize("model", ["minimax-m3", "glm-flash"])
    def test_a_bias_that_reaches_some_blocks_of_long_requests(self, model, by):
        case = make_case([(1, 9000), (300, 2500), (4, 2000)], "cuda", dtype=BF16, **MODELS[model][0])
        for seed, count in enumerate([1024, 1024, 1021]):
            check_on_hopper(with_bias(case, by, count, seed=seed))

    @pytest.mark.parametrize("by", ["position", "distance"])
    @pytest.mark.parametrize(
        ("dim", "kv_dtype", "dtype"),
        [(64, BF16, torch.float32), (192, BF16, BF16), (384, BF16, torch.float32), (128, E4M3, torch.float16)],
        ids=["float32", "blocks of 64 keys", "halves", "fp8"],
    )
    def test_the_other_shapes_of_a_staged_bias(self, dim, kv_dtype, dtype, by):
        case = make_case([(300, 1500), (40, 40)], "cuda", dtype=BF16, dims=(dim, dim), kv_dtype=kv_dtype, padding=3)
        check_on_hopper(with_bias(case, by, 701, dtype=dtype))

    def test_a_bias_over_all_of_a_window(self, force_splits):
        case = make_case(
            [(900, 2501), (70, 70)], "cuda", dtype=BF16, mask=pf.Mask(window=512), **MODELS["minimax-m3"][0]
        )
        for splits in (None, 3):
            force_splits(splits)
            check_on_hopper(with_bias(case, "distance", 515))

    def test_triton_takes_blocks_beside_a_bias(self):
        case = with_bias(with_blocks(make_case([(3, 70)], "cuda"), 4, 6), "distance", 20)
        case.check(case.run(plan := hopper_plan(case)))
        assert "blocks beside ALiBi or a bias" in plan.explain()
