"""`sliced_attention`, `Slicing` and the tile kernels."""

import math
import random
from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, make_case
from torch.nn.attention import SDPBackend, sdpa_kernel

import pagefold as pf
from pagefold import tile_kernels

VARIABLES = {
    "threshold": "VLLM_FUSEDSDPA_QKV_SLICE_SEQ_LEN_THLD",
    "q_chunk": "VLLM_FUSEDSDPA_Q_SLICE_CHUNK_SIZE",
    "kv_chunk": "VLLM_FUSEDSDPA_KV_SLICE_CHUNK_SIZE",
    "causal_chunk": "VLLM_FUSEDSDPA_CAUSAL_QKV_SLICE_CHUNK_SIZE",
}
SMALL = pf.Slicing(1, 2, 4, 2)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


def request(new, cached, device="cpu", **arguments):
    """A ragged case, and its `(q, k, v)`."""
    case = make_case([(new, cached + new)], device, page_size=None, **arguments)
    return case, (case.q, case.cache.k[: cached + new], case.cache.v[: cached + new])


def check(case, result, kernel=None):
    """Beside the two roundings that `Case.check` allows, each tile's result has one.

    For 16-bit inputs, torch's CPU kernel has an exponential that is good to only about 1e-4.
    """
    rough = kernel is tile_kernels.sdpa and case.q.is_cpu and case.q.itemsize == 2
    score_error = 2e-4 if rough else 2e-5
    (out, lse), (exact, exact_lse) = result, case.exact()
    assert out.dtype == case.q.dtype
    magnitude, _ = replace(case, cache=replace(case.cache, v=case.cache.v.abs())).exact()
    assert ((out - exact).abs() <= magnitude * (1.5 * torch.finfo(out.dtype).eps + score_error) + 1e-6).all()
    torch.testing.assert_close(lse, exact_lse.float(), rtol=0, atol=score_error)


def row_statistics(q, k, v, causal, scale):
    """A kernel of Gaudi's kind, in float64."""
    k, v = (side.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for side in (k, v))
    scores = scale * torch.einsum("qhd,khd->hqk", q.double(), k)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(len(k) - len(q) + 1).bool(), -math.inf)
    row_max = scores.amax(-1)
    reciprocal = 1 / (scores - row_max[..., None]).exp().sum(-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), row_max.T, reciprocal.T


KERNELS = {
    "default": None,
    "sdpa": tile_kernels.sdpa,
    "statistics": tile_kernels.from_max_and_reciprocal(row_statistics),
}


def tiles_of(new, cached, slicing=None):
    """`(queries, keys, causal)` of each call of the kernel, as half-open ranges."""
    q, k = (torch.arange(float(count))[:, None, None] for count in (new, cached + new))
    tiles = []

    def record(q, k, v, causal, scale):
        tiles.append(((int(q[0]), int(q[-1]) + 1), (int(k[0]), int(k[-1]) + 1), causal))
        return q.clone(), q[..., 0].clone()

    pf.sliced_attention(q, k, k, slicing=slicing, kernel=record)
    return tiles


class TestTiles:
    def test_five_cached_and_three_new(self):
        context = [(queries, keys, False) for queries in ((0, 2), (2, 3)) for keys in ((0, 4), (4, 5))]
        causal = [((0, 2), (5, 7), True), ((2, 3), (5, 7), False), ((2, 3), (7, 8), True)]
        assert sorted(tiles_of(3, 5, SMALL)) == sorted(context + causal)

    @pytest.mark.parametrize(
        ("new", "cached", "count"), [(6000, 6000, 1), (5000, 9000, 9), (8192, 8192, 1), (1, 8193, 4), (8193, 0, 6)]
    )
    def test_the_defaults(self, new, cached, count):
        assert len(tiles_of(new, cached)) == count

    def test_a_threshold_of_zero_never_slices(self):
        assert tiles_of(9000, 9000, pf.Slicing(0, 1, 1, 1)) == [((0, 9000), (0, 18000), True)]

    def test_the_count_follows_the_formula_and_no_tile_is_too_large(self):
        rng = random.Random(0)
        for _ in range(30):
            new, cached, (cq, ck, cc) = rng.randint(2, 20), rng.randint(0, 20), rng.choices(range(1, 9), k=3)
            tiles, blocks = tiles_of(new, cached, pf.Slicing(1, cq, ck, cc)), math.ceil(new / cc)
            assert len(tiles) == math.ceil(new / cq) * math.ceil(cached / ck) + blocks * (blocks + 1) // 2
            for queries, keys, _ in tiles:
                most = (cq, ck) if keys[0] < cached else (cc, cc)
                assert queries[1] - queries[0] <= most[0] and keys[1] - keys[0] <= most[1]

    def test_no_new_tokens(self):
        out, lse = pf.sliced_attention(torch.ones(0, 4, 8), torch.ones(5, 2, 8), torch.ones(5, 2, 3), return_lse=True)
        assert (out.shape, lse.shape) == ((0, 4, 3), (0, 4))


class TestEnvironment:
    def test_defaults(self):
        assert pf.Slicing.from_env() == pf.Slicing() == pf.Slicing(8192, 4096, 4096, 4096)

    @pytest.mark.parametrize("field", VARIABLES)
    def test_each_variable_sets_its_field_and_blanks_are_fine(self, monkeypatch, field):
        for text, expected in ((" 17\t", {field: 17}), ("+3", {field: 3}), ("", {}), ("  ", {})):
            monkeypatch.setenv(VARIABLES[field], text)
            assert pf.Slicing.from_env() == pf.Slicing(**expected)

    @pytest.mark.parametrize("field", VARIABLES)
    def test_a_malformed_value_is_named(self, monkeypatch, field):
        too_low = -1 if field == "threshold" else 0
        for text in (str(too_low), "4k", "1.5", "1e3", "1_000", "4 096", "0x10", "9" * 5000):
            monkeypatch.setenv(VARIABLES[field], text)
            with pytest.raises(ValueError, match=f"{VARIABLES[field]}='{text}'"):
                tiles_of(1, 1)
        for value, error in ((too_low, ValueError), (2.0, TypeError), (True, TypeError)):
            with pytest.raises(error, match=f"{field}={value}"):
                pf.Slicing(**{field: value})

    def test_they_are_read_at_each_call_unless_slicing_is_given(self, monkeypatch):
        assert len(tiles_of(3, 5)) == 1
        for field, variable in VARIABLES.items():
            monkeypatch.setenv(variable, str(getattr(SMALL, field)))
        assert (len(tiles_of(3, 5)), len(tiles_of(3, 5, pf.Slicing()))) == (7, 1)


class TestResults:
    @pytest.mark.parametrize("kernel", KERNELS)
    @pytest.mark.parametrize(
        "model",
        [
            {"dtype": torch.bfloat16, "dims": (128, 128)},
            {"dtype": torch.float32, "dims": (20, 12), "heads": (6, 2)},
        ],
        ids=["bf16", "fp32"],
    )
    def test_match_the_reference(self, device, kernel, model):
        rng = random.Random(1)
        for new, cached in ((1, 0), (1, 70), (45, 0), (33, 150), (70, 9)):
            for threshold in (0, 1):
                slicing = pf.Slicing(threshold, *rng.choices([16, 25, 64], k=3))
                case, tensors = request(new, cached, device, **model, scale=rng.choice([None, 0.2, -0.1, 0.0]))
                options = {"slicing": slicing, "kernel": KERNELS[kernel], **case.options}
                check(case, pf.sliced_attention(*tensors, **options, return_lse=True), KERNELS[kernel])

    def test_the_probe(self, backend):
        _, tensors = request(3, 5, backend.device, probe=True)
        assert_probe(pf.sliced_attention(*tensors, slicing=SMALL, return_lse=True), [2.5, 3, 3.5], [6, 7, 8])

    def test_the_merge_example(self, device):
        """Scores ln 1 and ln 3 on the values 2 and 6 give (5, ln 4). With ln 4 on 10, they give (7.5, ln 8)."""
        k, v = (torch.tensor(values, device=device)[:, None, None] for values in ([1.0, 3, 4], [2.0, 6, 10]))
        q = torch.ones_like(k[:1])
        assert_probe(tile_kernels.native(q, k[:2].log(), v[:2], False, 1.0), [5], [4])
        assert_probe(pf.sliced_attention(q, k.log(), v, scale=1.0, slicing=SMALL, return_lse=True), [7.5], [8])

    @pytest.mark.parametrize("merged_by", ["a back end", "torch"])
    def test_many_tiles_are_rounded_once(self, device, monkeypatch, merged_by):
        """A bfloat16 running mean would stay at 1, since no single key moves it by half its last place."""
        monkeypatch.setattr("pagefold._core.parts.has_backend", lambda _: merged_by == "a back end")
        k = torch.zeros(1024, 1, 8, dtype=torch.bfloat16, device=device)
        v = k + 1
        v[512:] = 1.125
        assert (pf.sliced_attention(k[:1], k, v, slicing=pf.Slicing(1, 1, 4, 1)) == 1.0625).all()

    @pytest.mark.parametrize("merged_by", ["a back end", "torch"])
    @pytest.mark.parametrize("mark", [-math.inf, math.inf])
    def test_a_tile_of_padding_is_an_empty_set(self, device, monkeypatch, merged_by, mark):
        """The kernel masks keys 0 to 5, wherever they fall, and leaves NaN in rows that see nothing."""
        monkeypatch.setattr("pagefold._core.parts.has_backend", lambda _: merged_by == "a back end")

        def masking(q, k, v, causal, scale):
            real = v[:, 0, 0] >= 6
            out, lse = tile_kernels.native(q, k[real], v[real], causal, scale)
            return out.masked_fill(lse.isinf()[..., None], math.nan), lse.masked_fill(lse.isinf(), mark)

        _, tensors = request(3, 5, device, probe=True)
        for slicing in (SMALL, pf.Slicing()):
            result = pf.sliced_attention(*tensors, slicing=slicing, kernel=masking, return_lse=True)
            assert_probe(result, [0, 6, 6.5], [0, 1, 2])

    def test_a_compiled_function_may_call_it(self):
        """Traced folds would be wrong: torch keeps the first offset of a view that is both read and written."""
        case, tensors = request(7, 9, dtype=torch.float32)
        attend = torch.compile(
            lambda: pf.sliced_attention(*tensors, slicing=SMALL, return_lse=True), backend="aot_eager"
        )
        check(case, attend())

    def test_a_device_without_a_back_end(self):
        q, k = torch.empty(3, 4, 8, device="meta"), torch.empty(8, 2, 8, device="meta")
        out, lse = pf.sliced_attention(q, k, k[..., :5], slicing=SMALL, return_lse=True)
        assert (out.shape, lse.shape, out.is_meta) == ((3, 4, 5), (3, 4), True)

    @pytest.mark.gpu
    def test_no_sync(self):
        case, tensors = request(70, 300, "cuda", dtype=torch.bfloat16, dims=(128, 128))
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = pf.sliced_attention(*tensors, slicing=pf.Slicing(1, 64, 64, 64), return_lse=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        check(case, result)


class TestKernels:
    @pytest.mark.parametrize("causal", [False, True])
    @pytest.mark.parametrize(
        ("device", "choice"),
        [
            ("cpu", "FLASH_ATTENTION"),
            ("cpu", "MATH"),
            *(
                pytest.param("cuda", choice, marks=pytest.mark.gpu)
                for choice in ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")
            ),
        ],
    )
    def test_sdpa_on_each_of_torchs_kernels(self, device, choice, causal, monkeypatch):
        if choice != "MATH":
            monkeypatch.delattr(tile_kernels, "_unfused")
        heads = (4, 4) if choice == "EFFICIENT_ATTENTION" else (4, 2)
        for new, cached in ((37, 0), (37, 50), (37, -20), (3, -3)):
            case, tensors = request(new, cached, device, heads=heads, dims=(60, 40), mask=pf.Mask(causal), scale=0.1)
            with sdpa_kernel(getattr(SDPBackend, choice)):
                check(case, tile_kernels.sdpa(*tensors, causal, 0.1), tile_kernels.sdpa)

    def test_a_maximum_and_a_reciprocal_become_an_lse(self):
        row_max = torch.tensor([[math.log(3), -math.inf, -math.inf, -1e30, -1e30]])
        reciprocal = torch.tensor([[0.75, 0, math.nan, 0, math.inf]])
        q = torch.ones(1, 5, 1)
        out, lse = tile_kernels.from_max_and_reciprocal(lambda *_: (q, row_max, reciprocal))(q, q, q, False, 1.0)
        assert out is q
        torch.testing.assert_close(lse, torch.tensor([[math.log(4), *[-math.inf] * 4]]))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": torch.ones(9, 4, 8)}, ValueError, "k has 8 rows but q has 9"),
        ({"q": torch.ones(3, 3, 8)}, ValueError, "q has 3 heads"),
        ({"q": torch.ones(1, 3, 4, 8)}, ValueError, "q has shape"),
        ({"q": torch.ones(3, 4, 8, requires_grad=True)}, ValueError, "q has requires_grad"),
        ({"k": torch.ones(8, 2, 7)}, ValueError, "k has shape"),
        ({"k": torch.ones(8, 2, 8).half()}, TypeError, "k has dtype"),
        ({"v": torch.ones(7, 2, 8)}, ValueError, "v has shape"),
        ({"v": torch.ones(8, 2, 0)}, ValueError, "v has shape"),
        ({"v": torch.ones(8, 2, 8, device="meta")}, ValueError, "v is on meta"),
        ({"scale": math.nan}, ValueError, "scale=nan"),
        ({"slicing": (1, 2, 3, 4)}, TypeError, "slicing is a tuple"),
        ({"kernel": "sdpa"}, TypeError, "kernel='sdpa'"),
        ({"kernel": lambda q, *_: q}, TypeError, r"return \(out, lse\)"),
        ({"kernel": lambda q, *_: (q, q[..., 0].T)}, ValueError, r"kernel's lse has shape \[4, 3\]"),
        ({"kernel": lambda q, *_: (q[..., :4], q[..., 0])}, ValueError, "kernel's out has shape"),
    ],
)
def test_bad_input(change, error, words):
    arguments = {"q": torch.ones(3, 4, 8), "k": torch.ones(8, 2, 8), "v": torch.ones(8, 2, 8)}
    with pytest.raises(error, match=words):
        pf.sliced_attention(**arguments | change)
