"""Products in parts, as sm_80 has them: planes of quantised blocks, and pieces of wide ones. See `products.py`."""

from dataclasses import replace

import pytest
import torch
import triton.backends
from support.cases import FP8, decoded, indices, make_case
from support.codings import PER_TOKEN, stored_in, vllm_rows
from support.sparse_cases import make_sparse

import pagefold as pf
from pagefold._backends.triton import constants, lines, tuning
from pagefold._backends.triton.records import Cut
from pagefold._core.memo import checked_calls

HERE = "cuda" if torch.cuda.is_available() else "cpu"
BF16, FP16 = torch.bfloat16, torch.float16
STEP = [(1, 200), (2, 5), (1, 1)]


def wider(*values):
    """Too slow for CI's interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu if HERE == "cuda" else pytest.mark.slow)


@pytest.fixture(params=[80, pytest.param(89, marks=pytest.mark.gpu)], ids="sm_{}".format)
def compiled_for(request, monkeypatch):
    """The constants of each kernel that is bound. sm_89 has an instruction for FP8, and less shared memory."""
    try:
        older = tuning.imitation(tuning.gpu_of(torch.zeros(1, device=HERE).device), request.param)
    except ValueError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("PAGEFOLD_BACKEND", "triton")
    monkeypatch.setattr(tuning, "gpu_of", lambda _: older)
    made, make = [], constants.constants
    for user in ("operands", "sparse"):
        monkeypatch.setattr(
            f"pagefold._backends.triton.{user}.constants", lambda *a, **k: made.append(make(*a, **k)) or made[-1]
        )
    checked_calls.clear()
    yield made
    checked_calls.clear()


def planes_of(fixed):
    """Only the interpreter leaves a side unwrapped."""
    return tuple(getattr(side, "value", side).planes for side in (fixed.k, fixed.v))


def cache_of_every_code(format, keys):
    """A page for each key, whose K is 0. In 256 keys, every byte meets every place of a word, and every block scale."""
    cache = pf.Cache.zeros((keys, 16, 1, 128), format, device=HERE)
    key = torch.arange(keys)[:, None] * 113 % 256
    if format == "nvfp4":
        nibbles = (key + torch.arange(128) + torch.arange(128) // 16) % 16
        cache.v[:, 0, 0] = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        cache.v_block_scales.view(torch.uint8)[:, 0, 0] = (key + torch.arange(8) * 37 + 127) % 256
    else:
        cache.v.view(torch.uint8)[:, 0, 0] = (key + torch.arange(128) * 3 + 127) % 256
    if format == "int8_per_token":
        cache.v_scale.fill_(1)
    return cache


@pytest.mark.parametrize("dtype", [BF16, wider(FP16)], ids=str)
@pytest.mark.parametrize("format", [FP8[0], wider(FP8[1]), "int8_per_token", "nvfp4"], ids=str)
def test_planes_hold_every_code_exactly(compiled_for, format, dtype):
    keys = 256 if HERE == "cuda" else 2
    cache, q = cache_of_every_code(format, keys), torch.zeros(keys, 4, 128, dtype=dtype, device=HERE)
    batch = pf.Batch(indices(range(keys + 1), HERE), indices([1] * keys, HERE), indices(range(keys), HERE)[:, None])
    out = pf.attention(q, cache, pf.plan(q, cache, batch))
    assert planes_of(compiled_for[0])[1] == (4 if format == "nvfp4" else 2)
    exact = decoded(cache)[1][::16].expand_as(out)
    torch.testing.assert_close(out.double(), exact.to(out.device), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("format", "heads", "dims", "dtype", "planes"),
    [
        ("nvfp4", (4, 1), (192, 128), BF16, (4, 4)),
        wider("nvfp4", (8, 2), (128, 128), FP16, (4, 4)),
        wider("nvfp4", (12, 1), (256, 256), BF16, (4, 4)),
        wider("nvfp4", (4, 1), (80, 80), BF16, (1, 1)),
        (("int8_per_token", FP16), (3, 1), (96, 72), FP16, (2, 1)),
        wider(("fp8_per_token", "nvfp4"), (8, 1), (64, 64), BF16, (2, 4)),
        wider(FP8[0], (8, 2), (128, 100), BF16, (2, 2)),
        wider(FP8[0], (8, 2), (66, 66), BF16, (1, 1)),
    ],
    ids=str,
)
def test_planes_meet_their_own_columns(compiled_for, force_splits, format, heads, dims, dtype, planes):
    force_splits(2)
    case = make_case(STEP, HERE, heads=heads, dims=dims, dtype=dtype, kv_dtype=format, mask=pf.Mask(window=150))
    case.check(case.run(case.plan(max_query_len=1)))
    assert planes_of(compiled_for[0]) == planes


@pytest.mark.parametrize(
    ("format", "dim", "page_size", "head_major", "page_runs"),
    [
        ("int8_per_token", 128, 8, False, 4),
        ("fp8_per_token", 64, 48, True, 4),
        wider("fp8_per_token", 128, 16, False, 2),
        wider("int8_per_token", 96, 64, True, 1),
        wider("int8_per_token", 128, 12, True, 0),
    ],
)
def test_planes_of_vllms_rows_come_from_their_own_pages(compiled_for, format, dim, page_size, head_major, page_runs):
    """The window and the sinks end inside a run of keys, and all that lies between them is poisoned."""
    model = {"heads": (4, 2), "dims": (dim, dim), "dtype": BF16, "kv_dtype": format, "page_size": page_size}
    case = make_case(STEP, HERE, **model, mask=pf.Mask(window=150, sink_tokens=3))
    pool = torch.empty((*case.cache.k.shape[:3], 2 * dim + 8), dtype=torch.uint8, device=HERE).transpose(1, 2)
    cache = vllm_rows(pool.contiguous() if head_major else pool, PER_TOKEN[format][0])
    for target, source in zip(stored_in(cache), stored_in(case.cache), strict=True):
        target.copy_(source)
    case = replace(case, cache=cache)
    case.check(case.run(case.plan(max_query_len=1)))
    assert planes_of(compiled_for[0]) == (2, 2) and compiled_for[0].page_runs == page_runs


def test_only_marked_kernels_fetch_whole_lines(monkeypatch):
    """Other threads may compile meanwhile, and Triton is left as it was, even by a failure."""
    copies = "cp.async.cg.shared.global [ a ], [ b ], 0x10; cp.async.ca.shared.global [ a ], [ b ], 0x4;"
    backend = triton.backends.backends["nvidia"].compiler
    monkeypatch.setattr(backend, "make_ptx", own := lambda _, source: source)
    with pytest.raises(KeyboardInterrupt), lines.hinting():
        assert backend.make_ptx(None, copies) == copies
        assert backend.make_ptx(None, lines._MARK + copies).count("global.L2::128B [") == 2
        raise KeyboardInterrupt
    assert backend.make_ptx is own


@pytest.mark.parametrize(
    ("model", "new", "piece"),
    [
        ({"dims": (96, 96)}, 40, 32),
        ({"dims": (576, 512), "latent": True, "heads": (16, 1)}, 1, 256),
        wider({"dims": (128, 128)}, 8, 64),
        wider({"dims": (192, 192)}, 40, 64),
        wider({"dims": (72, 40), "kv_dtype": FP8[0]}, 40, 64),
        wider({"dims": (160, 160), "kv_dtype": "nvfp4"}, 40, 32),
        wider({"dims": (200, 192), "latent": True}, 40, None),
        wider({"dims": (576, 512), "latent": True, "heads": (128, 1)}, 2, 64),
    ],
    ids=str,
)
def test_pieces_meet_their_own_columns(compiled_for, force_splits, model, new, piece):
    force_splits(2)
    case = make_case([(new, 200)], HERE, **{"heads": (4, 1), "dtype": BF16} | model)
    case.check()
    assert compiled_for[0].piece == piece or (piece is None and compiled_for[0].piece.value < 256)


@pytest.mark.parametrize(("new", "splits"), [(1, 17), (4, 2), wider(4, 24), wider(2, 70)])
def test_splits_combine_in_pairs_and_in_teams(compiled_for, force_splits, new, splits):
    """Each stripe has two blocks. With 17 splits, the last team has one member."""
    force_splits(splits + 1)
    case = make_case([(new, 64 * (2 * splits - 1)), (1, 7)], HERE, heads=(4, 1), dims=(128, 128))
    case.check(case.run(plan := case.plan(max_query_len=new)))
    cuts = plan._schedule.buffers[2].view(-1, len(Cut))
    assert (cuts[:, Cut.TILE] == 0).sum() == splits and compiled_for[0].team == 8


@pytest.mark.parametrize(
    "model",
    [
        {"dims": (320, 256), "heads": (19, 1)},
        wider({"dims": (576, 512), "heads": (40, 1), "dtype": FP16}),
        wider({"dims": (576, 512), "heads": (16, 1), "kv_dtype": FP8[0]}),
        wider({"dims": (576, 512), "heads": (32, 1), "kv_dtype": FP8[0]}),
        wider({"dims": (300, 264), "heads": (5, 1), "page_size": 7}),
    ],
    ids=str,
)
def test_slices_of_a_latent_add_up(compiled_for, model):
    make_case([(1, 100), (1, 3)], HERE, **{"latent": True, "dtype": BF16} | model).check()
    assert compiled_for[0].slices == 4


@pytest.mark.parametrize(
    ("kinds", "heads", "dims"),
    [
        ([None], 20, (576, 512)),
        wider([None, None], 64, (512, 512)),
        wider([None, None], 9, (576, 512)),
        wider(["fp8_584", None], 32, (512, 512)),
        wider(["fp8_656", "nvfp4_352"], 20, (576, 512)),
    ],
    ids=str,
)
def test_a_selection_s_kept_maximum_survives_holes_and_later_peaks(compiled_for, force_splits, kinds, heads, dims):
    """The first token's first block is empty. The second token's scores differ by more than any weight can hold."""
    force_splits(1)
    case = make_sparse([(kind, 70) for kind in kinds], HERE, tokens=2, heads=heads, dims=dims, lens=False)
    case.selections[0].slots[0, :32] = -1
    case.q[1] *= 256
    case.check()
    assert compiled_for[0].slices.value > 1 and (compiled_for[0].keeps_max.value or heads <= 16)
