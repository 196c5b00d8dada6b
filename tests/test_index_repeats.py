"""A builder remembers calls that passed its checks. A repeated call must still follow all that may have changed."""

import gc
import weakref

import pytest
import torch
from index_support import on_builders, placer
from support import make_case
from torch.fx.experimental.proxy_tensor import make_fx

import pagefold as pf
from pagefold.compat.deepseek_v4 import compute_global_topk_indices_and_lens as entry_slots
from pagefold.compat.sglang import create_flashinfer_kv_indices_triton as copy
from pagefold.indices._arguments import Arguments


def remember(builder, *arguments, **options):
    """A builder remembers a call once it has come twice."""
    builder(*arguments, **options)
    return builder(*arguments, **options)


def entries(device):
    place = placer(device)
    return [place([[0, 3], [2, 1]]), place([0, 0]), place([[5, 9]]), 2, place([True, True], dtype=torch.bool)]


def test_a_repeat_reads_new_values_into_new_results_without_the_checks(device, monkeypatch):
    arguments = entries(device)
    held = [remember(entry_slots, *arguments)]
    monkeypatch.delattr(Arguments, "vector")
    for page in range(1, 100):
        arguments[2][0, 0] = page
        held.append(entry_slots(*arguments))
        entry_slots(*arguments)
    assert [slots[0].tolist() for slots, _ in held] == [[10, 19], *([2 * page, 19] for page in range(1, 100))]


@on_builders("backend")
def test_another_view_of_the_same_memory_is_another_call(backend):
    picks, *rest = entries(backend.device)
    assert remember(entry_slots, picks, *rest)[0].tolist() == [[10, 19], [18, 11]]
    assert entry_slots(picks[:1], *rest)[0].tolist() == [[10, 19]]
    assert entry_slots(picks.t_(), *rest)[0].tolist() == [[10, 18], [19, 11]]
    with pytest.raises(TypeError, match=r"^topk_indices has dtype"):
        entry_slots(picks.view(torch.float32), *rest)


def test_numbers_count_by_type_and_keywords_by_name(device):
    *inputs, out = map(placer(device), ([[4, 5]], [0], [2], [0], [0, 0]))
    remember(copy[(1,)], *inputs, None, out, 2, ENTRY_PAGE_SIZE=2)
    assert out.tolist() == [8, 9]
    copy[(1,)](*inputs, None, out, 2, num_warps=2)
    assert out.tolist() == [4, 5]
    remember(copy[(1,)], *inputs, None, out, 2, 1)
    for grid, size in (((1,), True), ((1,), 1.0), ((True,), 1)):
        with pytest.raises(TypeError, match="pass an int"):
            copy[grid](*inputs, None, out, 2, size)


def test_a_repeat_is_checked_once_checks_are_on(device, monkeypatch):
    arguments = entries(device)
    for check in ("0", "1"):
        monkeypatch.setenv("PAGEFOLD_CHECK", check)
        remember(entry_slots, *arguments)
    arguments[2][0, 1] = -4
    with pytest.raises(ValueError, match=r"^block_table\[0, 1\] is -4"):
        entry_slots(*arguments)


def test_a_repeat_follows_the_back_end_and_refuses_tracers(monkeypatch):
    arguments = entries("cpu")
    remember(entry_slots, *arguments)
    with pytest.raises(ValueError, match=r"^compute_global_topk_indices_and_lens cannot run under make_fx"):
        make_fx(lambda: entry_slots(*arguments))()
    monkeypatch.setenv("PAGEFOLD_BACKEND", "hopper")
    with pytest.raises(ValueError, match=r"^PAGEFOLD_BACKEND=hopper cannot serve"):
        entry_slots(*arguments)


def test_a_compiled_function_calls_builders_outside_the_graph():
    arguments, (*inputs, out) = entries("cpu"), map(placer("cpu"), ([[4, 5]], [0], [2], [0], [0, 0]))

    @torch.compile(backend="eager")
    def step():
        copy[(1,)](*inputs, None, out, 2)
        return entry_slots(*arguments)[0] + out

    assert step().tolist() == [[14, 24], [22, 16]]
    inputs[0][0, 0] = arguments[2][0, 0] = 0
    assert step().tolist() == [[0, 24], [18, 6]]


def test_no_tensor_is_kept(device):
    arguments = entries(device)
    tensors = [
        weakref.ref(tensor) for tensor in (*arguments[:3], *remember(entry_slots, *arguments), *entry_slots(*arguments))
    ]
    del arguments
    gc.collect()
    assert not any(tensor() is not None for tensor in tensors)


@pytest.mark.parametrize("place", [0, 1, 2, 4])
def test_a_tensor_whose_storage_was_freed_is_refused(device, place):
    arguments = entries(device)
    remember(entry_slots, *arguments)
    arguments[place].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="lies outside its storage, which was resized to 0 bytes"):
        entry_slots(*arguments)


@pytest.mark.parametrize("name", ["query_offsets", "seq_lens", "page_table", "first_key"])
def test_a_batch_whose_storage_was_freed_is_refused(device, name):
    batch = make_case([(2, 5)], device, first_key=[1]).batch
    getattr(batch, name).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} lies outside its storage"):
        pf.indices.window_slots(batch, pf.Mask(), 16, tokens=2, width=5)
