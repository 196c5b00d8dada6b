"""A builder remembers calls that passed its checks. A repeated call must still follow all that may have changed."""

import gc
import weakref

import pytest
import torch
from support.cases import make_case
from support.index_calls import OLD, good_calls
from support.index_calls import batch as small_batch
from support.index_tensors import moved, on_builders, placer
from torch._C._dynamo.guards import _reinterpret_tensor
from torch.fx.experimental.proxy_tensor import make_fx

import pagefold as pf
from pagefold.compat.deepseek_v4 import compute_global_topk_indices_and_lens as entry_slots
from pagefold.compat.sglang import create_flashinfer_kv_indices_triton as copy
from pagefold.indices._arguments import Arguments


def remember(builder, *arguments, **options):
    """A builder remembers a call once it has come twice."""
    builder(*arguments, **options)
    return builder(*arguments, **options)


def written_by(call):
    return {name for name, value in call.arguments.items() if torch.is_tensor(value) and (value == OLD).all()}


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


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_view_of_the_same_memory_is_refused():
    picks, *rest = entries("cpu")
    remember(entry_slots, picks, *rest)
    nested = torch.nested.as_nested_tensor(picks)
    assert nested.data_ptr() == picks.data_ptr()
    with pytest.raises(TypeError, match=r"^topk_indices is nested"):
        entry_slots(nested, *rest)


def test_a_tensor_that_came_twice_is_checked_in_both_places():
    (*inputs, out), zero = map(placer("cpu"), ([[4, 5]], [2], [0, 0])), placer("cpu")([0])
    remember(copy[(1,)], inputs[0], zero, inputs[1], zero, None, out, 2)
    with pytest.raises(TypeError, match=r"^kv_indptr has dtype"):
        copy[(1,)](inputs[0], zero, inputs[1], zero.view(torch.float32), None, out, 2)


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


@pytest.mark.parametrize("name", good_calls())
def test_a_storage_that_shrinks_or_is_freed_is_refused(device, name):
    function, arguments = good_calls()[name]
    for key in [key for key, value in arguments.items() if torch.is_tensor(value) and key != "scale"]:  # a Cache's
        given = moved(good_calls()[name].arguments, device) | {k: v for k, v in arguments.items() if k.endswith("_cpu")}
        given[key] = given[key].clone()
        remember(function, **given)
        for size in (given[key].nbytes - 1, 0):
            given[key].untyped_storage().resize_(size)
            with pytest.raises(ValueError, match=f"lies outside its storage, which was resized to {size} bytes"):
                function(**given)


@pytest.mark.parametrize(("offset", "size"), [(0, 12), (1, 16)])
def test_a_storage_that_ends_early_at_the_same_address_is_refused(offset, size):
    memory, (picks, *rest) = torch.zeros(8, dtype=torch.int32), entries("cpu")

    def placed(offset, size):
        """`picks` at `memory[1]`, in a storage of `size` bytes that starts `offset` elements before."""
        storage = torch._C._construct_storage_from_data_pointer(memory[1 - offset :].data_ptr(), picks.device, size)
        return _reinterpret_tensor(picks.new_empty(0).set_(storage), (2, 2), (2, 1), offset)  # which checks no bounds

    remember(entry_slots, placed(0, 16), *rest)
    with pytest.raises(ValueError, match=r"^topk_indices lies outside its storage"):
        entry_slots(placed(offset, size), *rest)


@pytest.mark.parametrize("name", [name for name, call in good_calls().items() if written_by(call)])
def test_what_a_call_writes_has_its_version_raised(device, name):
    function, arguments = good_calls()[name]
    given = moved(arguments, device)
    tensors = {key: value for key, value in given.items() if torch.is_tensor(value)}
    for _ in range(3):  # the last is a repeat
        before = {key: value._version for key, value in tensors.items()}
        function(**given)
        assert {key for key, value in tensors.items() if value._version > before[key]} == written_by(good_calls()[name])


@pytest.mark.parametrize(("name", "shape"), [("seq_lens", [2]), ("query_offsets", [5]), ("page_table", [4, 3])])
def test_a_batch_that_was_resized_is_refused(name, shape):
    batch = pf.Batch(**small_batch())
    remember(pf.indices.page_list, batch, 4)
    getattr(batch, name).resize_(shape)
    for call in (
        lambda: pf.indices.page_list(batch, 4),
        lambda: pf.indices.window_slots(batch, pf.Mask(), 4, tokens=4, width=8),
        lambda: pf.indexer.all_entries(batch, 4, ratio=1, tokens=4, width=8),
    ):
        with pytest.raises(ValueError, match=r"^(query_offsets|page_table) has shape"):
            call()


@pytest.mark.parametrize("name", ["query_offsets", "seq_lens", "page_table", "first_key"])
def test_a_batch_whose_storage_was_freed_is_refused(device, name):
    batch = make_case([(2, 5)], device, first_key=[1]).batch
    getattr(batch, name).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} lies outside its storage"):
        pf.indices.window_slots(batch, pf.Mask(), 16, tokens=2, width=5)
