"""Triton's kernels as they are chosen and compiled for sm_75, sm_80 and sm_86, on the GPU that is there.

Those get other tiles, and widen FP8 by hand, in PTX that the interpreter does not run.
"""

import pytest
import torch
from support.cases import FP8, indices, make_case
from support.indexer_cases import make_index_case
from support.sparse_cases import make_sparse

import pagefold as pf
from pagefold._backends.triton import tuning

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[75, 80, 86], ids="sm_{}".format)
def page_size(request, monkeypatch):
    """One that no other test has, since a call's layout is bound to its kernels once."""
    try:
        older = tuning.imitation(tuning.gpu_of(torch.device("cuda", torch.cuda.current_device())), request.param)
    except ValueError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.setattr(tuning, "gpu_of", lambda _: older)
    return request.param + 1


def test_every_fp8_code_is_widened_in_every_byte_of_a_word(page_size):
    codes = (torch.arange(256) + torch.arange(page_size)[:, None]).to("cuda", torch.uint8)
    v = codes.view(FP8[0])[None, :, None]
    q, slots = torch.zeros(4, 1, 256, dtype=torch.float16, device="cuda"), indices([[0], [1], [2], [3]], "cuda")
    out = pf.sparse_attention(q, pf.Selection(pf.Cache(torch.zeros_like(v), v), slots), scale=1.0)
    torch.testing.assert_close(out, v[0, :4].half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("kv_dtype", "latent"), [(None, False), (FP8[0], False), (FP8[0], True)], ids=str)
def test_attention(page_size, kv_dtype, latent):
    model = {"heads": (32, 8), "dims": (576, 512) if latent else (128, 128), "dtype": torch.bfloat16}
    make_case([(1, 300), (70, 170)], "cuda", page_size=page_size, kv_dtype=kv_dtype, latent=latent, **model).check()


@pytest.mark.parametrize(
    ("kinds", "heads"),
    [([None, None], 16), ([None], 64), (["fp8_584"] * 2, 64), (["fp8_528", "nvfp4_288"], 16), (["fp8_656"], 128)],
    ids=str,
)
def test_sparse_attention(page_size, kinds, heads):
    make_sparse([(kind, 150) for kind in kinds], "cuda", heads=heads, page_size=page_size).check()


@pytest.mark.parametrize("format", [None, "fp8_132", "mxfp4_68"])
def test_the_indexer(page_size, format):
    case = make_index_case([(1, 150), (9, 700)], "cuda", heads=64, format=format, page_size=page_size)
    case.check_scores()
