"""`compat.sglang`: worked examples, brute force and bad input."""

import mmap
import random

import pytest
import torch
from support.cases import Guarded, indices
from support.index_tensors import moved, on_builders, placer, seeded

import pagefold as pf
from pagefold._backends import dispatch
from pagefold.compat import sglang
from pagefold.compat.sglang import create_chunked_prefix_cache_kv_indices as chunked
from pagefold.compat.sglang import create_flashinfer_kv_indices_triton as flashinfer
from pagefold.compat.sglang import create_flashmla_kv_indices_triton as flashmla

OLD = -99  # an element that is not written
TABLE = indices([[8, 9, 10, 11, 20, 21, 22, 23], [-1] * 8, [12, 13, 14, 15, 4, 5, 6, 7]])
ROWS = indices([2, 0])


def blank(*shape, dtype=torch.int32):
    return torch.full(shape, OLD, dtype=dtype)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((2,), {}),
        ((2, 3), {"TOKEN_BLOCK_PARALLEL": True}),
        ([2], {"num_warps": 4}),
        (lambda arguments: (len(arguments["req_pool_indices_ptr"]), arguments["ENTRY_PAGE_SIZE"]), {}),
    ],
)
@on_builders("backend")
def test_segments_keep_their_gaps(backend, grid, options):
    table, rows, lens, offsets, starts, out = map(
        placer(backend.device), (TABLE, ROWS, [3, 2], [0, 4, 6], [2, 3], blank(7))
    )
    assert flashinfer[grid](table, rows, lens, offsets, starts, out, 8, **options) is None
    assert out.tolist() == [14, 15, 4, OLD, 11, 20, OLD]


@on_builders("backend")
def test_a_table_of_pages(backend):
    *inputs, out = map(placer(backend.device), ([[3, 1]], [0], [3], [0], [2], blank(3)))
    flashinfer[(1,)](*inputs, out, 2, 4)
    assert out.tolist() == [14, 15, 4]


@pytest.mark.parametrize(("grid", "written"), [((1,), [12, 13]), ((0,), []), ((2, 0), [])])
@on_builders("backend")
def test_the_grid_says_how_many_items_run(backend, grid, written):
    *inputs, out = map(placer(backend.device), (TABLE, ROWS, [2, 2], [0, 2], blank(4)))
    flashinfer[grid](*inputs, None, out, 8)
    assert out.tolist() == written + [OLD] * (4 - len(written))


@on_builders("backend")
def test_a_chunk_with_an_empty_segment_past_its_request(backend):
    for start in (4, 400):
        *inputs, out = map(placer(backend.device), (TABLE, ROWS, [4, start], [3, 0], [0, 3, 3], blank(3)))
        chunked[(2,)](*inputs, out, 8)
        assert out.tolist() == [4, 5, 6]


@on_builders("backend")
@pytest.mark.parametrize("shape", [(-1,), (2, 3)])
def test_a_dense_page_table(backend, shape):
    *inputs, out = map(placer(backend.device), (TABLE.view(-1), ROWS, [6, 4], blank(2, 3)))
    flashmla[(2, 1)](*inputs, None, out.view(shape), 8, 3, PAGED_SIZE=4)
    assert out.tolist() == [[3, 1, OLD], [2, OLD, OLD]]


@on_builders("backend")
@pytest.mark.parametrize(("grid", "columns"), [((1,), 64), ((1, 2), 128), ((1, 3), 130), ((1, 9), 130)])
def test_a_block_of_the_grid_covers_4096_tokens(backend, grid, columns):
    *inputs, out = map(placer(backend.device), ([range(130 * 64)], [0], [130 * 64], blank(1, 130)))
    flashmla[grid](*inputs, None, out, 130 * 64, 130)
    assert out[0].tolist() == [*range(columns), *[OLD] * (130 - columns)]


def test_grid_sizes():
    assert pf.compat.sglang.get_num_page_per_block_flashmla() == 64
    assert [sglang.get_num_page_per_block_flashmla(size) for size in (32, 8192)] == [128, 0]
    assert [sglang.get_num_kv_index_blocks_flashmla(width, 32) for width in (0, 128, 129, 300)] == [0, 1, 2, 3]
    assert sglang._FLASHMLA_CREATE_KV_BLOCK_SIZE == sglang.FLASHMLA_CREATE_KV_BLOCK_SIZE_TRITON == 4096


@on_builders("backend")
def test_rows_beyond_32_bit_addresses(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "checks_values", lambda *_: False)  # it would copy all 8 GiB
    if backend.device == "cuda":
        memory = torch.empty(2**31 + 8, dtype=torch.int32, device="cuda")
    else:
        with open(tmp_path / "table", "w+b") as file:  # sparse, so only the page in use takes room
            file.truncate(4 * (2**31 + 8))
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.int32)
    table = memory.as_strided((3, 8), (2**30, 1))
    table[2] = TABLE[2]
    row, zero, length, out = map(placer(backend.device), ([2], [0], [8], blank(3, 8)))
    flashinfer[(1,)](table, row, length, zero, None, out[0], 2**30)
    chunked[(1,)](table, row, zero, length, zero, out[1], 2**30)
    flashmla[(1,)](table, row, length, None, out[2:], 2**30, 8, 1)
    assert (out.cpu() == TABLE[2]).all()
    far = torch.tensor([2**31], device=backend.device)
    flashinfer[(1,)](out.neg_(), zero, length, far, None, memory, 8)
    assert torch.equal(table[2], out[0])


@seeded(cpu=120, triton=12)
def test_random_segments_in_any_layout(backend, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kernel, size = (flashinfer, chunked, flashmla)[seed % 3], rng.choice([1, 1, 2, 16])
    expand, sample = size if kernel is flashinfer else 1, size if kernel is flashmla else 1
    shared = 20_000 if backend.backend == "cpu" else 300  # among threads, or programs
    positions, batch = 16 * (shared if seed % 5 == 0 else 5), rng.randint(1, 7)

    def laid_out(values):
        values = torch.as_tensor(values).to(backend.device, rng.choice([torch.int32, torch.int64]))
        return rng.choice([values, values.repeat_interleave(2, -1)[..., ::2]])

    table = laid_out(torch.randint(0 if kernel is flashmla else -2, 50, (4, positions // expand), generator=generator))
    rows = rng.choices(range(4), k=batch)
    starts = [rng.randrange(positions) // sample * sample for _ in rows]
    lens = [rng.choice([-3, 0, positions - start, rng.randint(1, positions - start)]) for start in starts]
    mapping = torch.randperm(50 * expand, generator=generator) if kernel is flashinfer and seed % 2 else None
    offsets, end = [0] * batch, 0
    for item in rng.sample(range(batch), batch):
        offsets[item] = end + rng.choice([0, 0, 2])
        end = offsets[item] + max(lens[item], 0)

    expected = blank(batch, positions // sample) if kernel is flashmla else blank(end + 1)
    out = laid_out(expected.clone())
    for item, (row, start, length) in enumerate(zip(rows, starts, lens, strict=True)):
        position = torch.arange(start, start + max(length, 0), sample)
        values = (table.cpu()[row, position // expand] * expand + position % expand) // sample
        if mapping is not None:
            values = torch.where(values < 0, -1, mapping[values.clamp(min=0)])
        (expected[item] if kernel is flashmla else expected[offsets[item] :])[: len(values)] = values

    rows, starts, lens, offsets = map(laid_out, (rows, starts, lens, offsets))
    if kernel is flashinfer:
        mapping = None if mapping is None else laid_out(mapping)
        kernel[(batch,)](table, rows, lens, offsets, starts, out, table.stride(0), size, token_mapping=mapping)
    elif kernel is chunked:
        kernel[(batch,)](table, rows, starts, lens, offsets, out, table.stride(0))
    else:
        grid = (batch, sglang.get_num_kv_index_blocks_flashmla(out.shape[1], size))
        kernel[grid](table, rows, lens, starts, out, table.stride(0), out.stride(0), size)
    assert torch.equal(out.int().cpu(), expected)


def good_arguments(kernel, out):
    common = {"req_to_token_ptr": TABLE, "req_pool_indices_ptr": ROWS, "req_to_token_ptr_stride": 8}
    lens, offsets, starts = indices([3, 2]), indices([0, 4, 6]), indices([4, 0])
    if kernel is chunked:
        chunk = {"chunk_start_idx_ptr": starts, "chunk_seq_lens_ptr": lens, "chunk_cu_seq_lens_ptr": offsets}
        return common | chunk | {"chunk_kv_indices_ptr": out}
    own = {"kv_indptr": offsets} if kernel is flashinfer else {"kv_indices_ptr_stride": out.stride(0), "PAGED_SIZE": 4}
    return common | own | {"page_kernel_lens_ptr": lens, "kv_start_idx": starts, "kv_indices_ptr": out}


@pytest.mark.parametrize(
    ("kernel", "name", "value", "message"),
    [
        (flashinfer, "req_to_token_ptr", TABLE.float(), "req_to_token_ptr has dtype"),
        (flashinfer, "req_to_token_ptr", TABLE[None], "req_to_token_ptr has shape"),
        (flashinfer, "req_to_token_ptr_stride", 7, "req_to_token_ptr_stride=7"),
        (flashinfer, "req_pool_indices_ptr", indices([2, 3]), r"req_pool_indices_ptr\[1\] is 3"),
        (flashinfer, "req_pool_indices_ptr", indices([2, -1]), r"req_pool_indices_ptr\[1\] is -1"),
        (flashinfer, "req_pool_indices_ptr", indices([2]), "req_pool_indices_ptr has shape"),
        (flashinfer, "req_pool_indices_ptr", ROWS.to("meta"), "req_pool_indices_ptr is on meta"),
        (flashinfer, "page_kernel_lens_ptr", [3, 2], "page_kernel_lens_ptr is a list"),
        (flashinfer, "page_kernel_lens_ptr", indices([5, 2]), r"page_kernel_lens_ptr\[0\] is 5"),
        (flashinfer, "page_kernel_lens_ptr", torch.tensor([3, 2**63 - 1]), r"page_kernel_lens_ptr\[1\]"),
        (flashinfer, "page_kernel_lens_ptr", indices([3, 3]), "kv_indices_ptr has 6 elements"),
        (flashinfer, "kv_start_idx", indices([4, -1]), r"kv_start_idx\[1\] is -1"),
        (flashinfer, "kv_start_idx", torch.tensor([4, 2**63 - 1]), r"kv_start_idx\[1\]"),
        (flashinfer, "kv_indptr", None, "kv_indptr is a NoneType"),
        (flashinfer, "kv_indptr", indices([0, -1]), r"kv_indptr\[1\] is -1"),
        (flashinfer, "kv_indptr", indices([1, 0]), r"kv_indptr\[0\] is 1 but segment 1 runs up to 2"),
        (flashinfer, "kv_indptr", torch.tensor([0, 2**63 - 1]), "kv_indices_ptr has 6 elements"),
        (flashinfer, "kv_indices_ptr", TABLE[1], "kv_indices_ptr is written but shares memory"),
        (flashinfer, "kv_indices_ptr", blank(1).expand(6), "kv_indices_ptr has strides"),
        (flashinfer, "kv_indices_ptr", torch.zeros(6), "kv_indices_ptr has dtype"),
        (flashinfer, "req_to_token_ptr", TABLE.long() << 28, r"kv_indices_ptr is int32 but .*\[0, 0\] gives slot 2147"),
        (
            flashinfer,
            "token_mapping",
            torch.arange(24) << 28,
            r"kv_indices_ptr is int32 but .*\[0, 0\] gives slot 2147",
        ),
        (flashmla, "req_to_token_ptr", TABLE.long() << 30, r"req_to_token_ptr\[0, 0\] is 8589934592"),
        (flashinfer, "ENTRY_PAGE_SIZE", 0, "ENTRY_PAGE_SIZE=0"),
        (flashinfer, "token_mapping", torch.arange(9), r"token_mapping has 9 entries.*\[0, 1\] gives slot 9"),
        (chunked, "chunk_start_idx_ptr", None, "chunk_start_idx_ptr is a NoneType"),
        (chunked, "chunk_seq_lens_ptr", indices([3, 9]), r"chunk_seq_lens_ptr\[1\] is 9"),
        (chunked, "chunk_cu_seq_lens_ptr", indices([0, 5]), "chunk_kv_indices_ptr has 6 elements"),
        (flashmla, "kv_start_idx", indices([2, 0]), r"kv_start_idx\[0\] is 2: round"),
        (flashmla, "req_pool_indices_ptr", indices([2, 1]), r"req_to_token_ptr\[1, 0\] is -1"),
        (flashmla, "page_kernel_lens_ptr", indices([3, 5]), "kv_indices_ptr has 1 columns"),
        (flashmla, "kv_indices_ptr", blank(1, 4), "kv_indices_ptr has shape"),
        (flashmla, "kv_indices_ptr_stride", 2, "kv_indices_ptr_stride=2"),
        (flashmla, "PAGED_SIZE", 3, "PAGED_SIZE=3"),
    ],
)
def test_bad_input_writes_nothing(kernel, name, value, message):
    out = Guarded(blank(2, 1) if kernel is flashmla else blank(6))
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        kernel[(2,)](**good_arguments(kernel, out.view) | {name: value})
    assert (out.view == OLD).all()
    kernel[(2,)](**good_arguments(kernel, out.view))
    assert (out.view != OLD).any()
    out.assert_intact()


@on_builders("backend")
def test_a_checked_launch_raises_what_the_cpu_raises(backend, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    arguments = moved(good_arguments(flashinfer, blank(6)) | {"req_pool_indices_ptr": indices([2, 3])}, backend.device)
    with pytest.raises(ValueError, match=r"^req_pool_indices_ptr\[1\] is 3 but req_to_token_ptr has 3 rows"):
        flashinfer[(2,)](**arguments)
    assert (arguments["kv_indices_ptr"] == OLD).all()


def test_bad_launches():
    arguments = good_arguments(chunked, blank(6))
    with pytest.raises(TypeError, match=r"\[grid\]"):
        chunked(**arguments)
    for grid in (2, (), (-1,), (2.0,)):
        with pytest.raises((TypeError, ValueError), match=r"^grid="):
            chunked[grid](**arguments)
    elsewhere = moved(arguments, "meta")
    with pytest.raises(ValueError, match=r"^no back end serves device meta"):
        chunked[(2,)](**elsewhere)
