"""Triton's index kernels report just what the CPU's refuse, and a later call raises it."""

import random
import re

import pytest
import torch
from support.cases import Guarded, indices, pending_fault
from support.index_calls import OLD, good_calls
from support.index_tensors import on_builders

import pagefold as pf
from pagefold._backends import dispatch

NAMES = [*good_calls()]
WILD = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 1000, 2**29, 2**30, 2**30 + 1, 2**31 - 1]
WILDER = [-(2**63), -(2**32), 2**31, 2**32, 2**32 + 1, 2**63 - 1]

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in")  # the interpreter's


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value) and not name.endswith("_cpu")}


def on_device(arguments, device):
    return arguments | {name: value.to(device, copy=True) for name, value in tensors_of(arguments).items()}


def spoiled(name, rng):
    """The arguments of a good call with a few values changed, which may or may not leave it good."""
    arguments = good_calls()[name].arguments
    inputs = [key for key, value in tensors_of(arguments).items() if not (value == OLD).all()]
    if not name.startswith("mixed") and rng.random() < 0.3:
        arguments |= {key: arguments[key].long() for key in inputs if arguments[key].dtype == torch.int32}
    for key in rng.choices(inputs, k=rng.choice([1, 1, 2])):
        values = arguments[key].view(-1)
        place = rng.randrange(len(values))
        if values.is_floating_point():
            values[place] = rng.choice([0, -1, 2, torch.inf, torch.nan])
        else:
            near = [int(values[place]) + step for step in (-1, 1) if abs(int(values[place])) < 1000]
            values[place] = rng.choice(WILD + near * 4 + WILDER * (values.dtype == torch.int64))
    return arguments


def on_the_cpu(function, arguments, monkeypatch):
    """Its results, or why it refuses."""
    with monkeypatch.context() as patch:
        patch.setenv("PAGEFOLD_BACKEND", "cpu")
        patch.setattr("pagefold._backends.dispatch.checks_values", lambda device: True)
        try:
            return function(**on_device(arguments, "cpu")), None
        except ValueError as error:
            return None, str(error)


def assert_agrees_with_the_cpu(function, arguments, device, monkeypatch):
    """Returns whether the arguments are bad."""
    expected, refusal = on_the_cpu(function, arguments, monkeypatch)
    given = on_device(arguments, device)
    guards = {name: Guarded(value) for name, value in tensors_of(given).items() if value.dtype != torch.bool}
    results = function(**given | {name: guard.view for name, guard in guards.items()})
    fault, shown = pending_fault(), {name: value.tolist() for name, value in tensors_of(arguments).items()}
    assert (fault is None) == (refusal is None), f"{fault}; {refusal}; {shown}"
    for guard in guards.values():
        guard.assert_intact()
    if refusal is None:
        torch.testing.assert_close([result.cpu() for result in results], [*expected], msg=lambda m: f"{m} {shown}")
    return refusal is not None


@on_builders("unchecked")
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_reports_if_and_only_if_the_cpu_refuses(unchecked, monkeypatch, request, name):
    function, good = good_calls()[name]
    assert not assert_agrees_with_the_cpu(function, good, unchecked.device, monkeypatch)
    cases, seed = request.config.getoption("--fuzz-cases"), request.config.getoption("--fuzz-seed")
    rng = random.Random(f"{name}{seed}")
    for case in range(cases // (100 if unchecked.interpreted else 3)):
        monkeypatch.setattr("pagefold._backends.triton.indices.images.FEW_SPANS", case % 2 * 64)
        assert_agrees_with_the_cpu(function, spoiled(name, rng), unchecked.device, monkeypatch)


# A call, the argument and the element to change, its new value, and how the message begins.
BAD_VALUES = [
    ("page_list", "query_offsets", 2, 0, "query_offsets is bad at request 1"),
    ("page_list", "seq_lens", 2, 13, "seq_lens[2] is negative, or more than page_table's columns hold"),
    ("page_list", "page_table", (2, 1), -1, "page_table[2] holds a page that is negative"),
    ("shared_prefix", "seq_lens", 0, 4, "shared_prefix passes the first query of request 0"),
    ("window_slots", "page_table", (0, 1), 2**29, "page_table[0] is too short for the request's length, or holds"),
    ("window_slots", "spans", (2, 0, 0), 3, "width is less than the keys that token"),
    ("positions", "tree", 2, 0b001, "tree is bad for request 2"),
    ("slots", "page_table", (2, 1), -1, "page_table[2] is too short for the request's length, or holds"),
    ("tree", "parents", 1, 2, "parents is bad for request 2"),
    ("flashinfer", "rows", 2, 3, "req_pool_indices_ptr[2] is no row of req_to_token_ptr"),
    ("flashinfer", "lens", 2, 3, "page_kernel_lens_ptr[2] runs past the end of a row"),
    ("flashinfer", "offsets", 2, 6, "kv_indices_ptr has no room for segment 2"),
    ("unordered", "offsets", 2, 2, "kv_indptr is negative or makes segments overlap"),
    ("unordered", "table", (2, 0), 2**30, "req_to_token_ptr gives segment 0 a slot"),
    ("mapped", "table", (0, 3), 8, "token_mapping lacks a slot of segment 2"),
    ("flashmla", "starts", 2, 1, "kv_start_idx[2] is outside a row of req_to_token_ptr, or inside a page"),
    ("build", "seq_lens_cpu", 2, 7, "seq_lens_cpu[2] is below seq_lens[2]"),
    ("build", "query_offsets", 1, 0, "query_start_loc_cpu[1] differs from query_start_loc[1]"),
    ("build", "replay_start", 2, 6, "replay_start[2] is missing, negative or past the cached keys"),
    ("image_kernel", "ends", 2, 5, "span_starts_ptr gives request 2 a span"),
    ("window_kernel", "owners", 1, 0, "token_to_req_indices_ptr[1] is not the token's request"),
    ("window_kernel", "valid", 4, True, "is_valid_token_ptr[4] marks a token as real"),
    ("window_kernel", "right", 3, 1, "right_visible_ptr[3] is negative or reaches past"),
    ("entry_slots", "page_table", (2, 1), 2**30, "out is int32 but the slot of token"),
    ("global_topk", "picks", (3, 0), 6, "topk_indices[3] names an entry that block_table gives no page"),
    ("combine", "gathered", 2, 7, "gather_lens[2] is negative, or more than M - N"),
    ("mixed_v41", "counts", 0, 3, "decode_compressed_topk_lens[0] is negative, or more than the columns"),
    ("top_k", "within", (4, 0), -2, "within[4] holds a number below -1"),
    ("top_k", "scale", 0, 0.0, "kv_scale[0] is not finite and positive"),
    ("all_entries", "seq_lens", 2, -1, "seq_lens[2] is out of range"),
    ("compress", "entry_table", (2, 1), -1, "entry_table[2] is too short for the request's length, or holds a page"),
]


@on_builders("unchecked")
def test_a_fault_names_its_argument(unchecked):
    for name, argument, element, value, message in BAD_VALUES:
        function, arguments = good_calls()[name]
        arguments[argument][element] = value
        function(**on_device(arguments, unchecked.device))
        assert re.match(re.escape(message), pending_fault() or ""), (name, argument)


def leave_a_fault(device):
    function, arguments = good_calls()["flashinfer"]
    function(**on_device(arguments | {"rows": indices([2, 0, 3])}, device))
    if device == "cuda":
        torch.cuda.synchronize()


@on_builders("unchecked")
def test_every_call_raises_a_pending_fault_before_it_writes(unchecked):
    for name, (function, arguments) in good_calls().items():
        given = on_device(arguments, unchecked.device)
        leave_a_fault(unchecked.device)
        with pytest.raises(ValueError, match=r"^req_pool_indices_ptr\[2\]"):
            function(**given)
        assert all(torch.equal(value.cpu(), arguments[key]) for key, value in tensors_of(given).items()), name


@on_builders("unchecked")
def test_a_repeated_call_reports_and_raises(unchecked, monkeypatch):
    monkeypatch.setattr(dispatch, "variable_of_repeats", lambda _: b"PAGEFOLD_TEST_REPEATS")  # as on a GPU
    monkeypatch.setenv("PAGEFOLD_TEST_REPEATS", "1")
    function, arguments = good_calls()["global_topk"]
    given = on_device(arguments, unchecked.device)
    function(**given), function(**given)
    monkeypatch.delattr(dispatch, "run_builders")
    given["owners"][0] = -1
    function(**given)
    given["owners"][0] = 0
    assert given["owners"][0].item() == 0  # which waits for the kernel
    with pytest.raises(ValueError, match=r"^token_to_req_indices\[0\]"):
        function(**given)
    assert function(**given)[1].tolist() == [2, 1, 0, 2, 0] and not pending_fault()


@on_builders("unchecked")
@pytest.mark.parametrize(
    ("name", "argument", "element", "value"),
    [
        ("scores", "page_table", (0, 0), 4),
        ("scores", "seq_lens", 0, -3),
        ("scores", "seq_lens", 0, 10),
        ("compress", "page_table", (0, 1), 4),
        ("compress", "entry_table", (0, 1), -1),
        ("compress", "first_key", 0, -1),
    ],
)
def test_a_bad_request_gets_nan_and_the_others_their_results(unchecked, name, argument, element, value):
    function, arguments = good_calls()[name]
    arguments["seq_lens"][0] = 8  # which completes an entry
    expected = function(**on_device(arguments, unchecked.device))[0]
    arguments[argument][element] = value
    result = function(**on_device(arguments, unchecked.device))[0]
    assert pending_fault() and result[0].isnan().all() and torch.equal(result[1:], expected[1:])


@on_builders("unchecked")
def test_window_slots_reports_a_step_without_rows_and_a_ragged_one_past_int32(unchecked, monkeypatch):
    def ragged(offsets, lens, tokens):
        return pf.indices.window_slots(pf.Batch(offsets, lens), pf.Mask(window=1), None, tokens=tokens, width=1)

    for last, tokens, bad in ((2**30 - 1, 1, False), (2**30, 1, True), (1, 0, True)):
        arguments = {"offsets": indices([0, 0, 1]), "lens": indices([2**30, last]), "tokens": tokens}
        assert assert_agrees_with_the_cpu(ragged, arguments, unchecked.device, monkeypatch) == bad


@on_builders("unchecked")
def test_a_bad_segment_writes_nothing(unchecked):
    function, arguments = good_calls()["flashinfer"]
    (out,) = function(**on_device(arguments | {"lens": indices([5, 0, 2])}, unchecked.device))
    assert pending_fault() and out.tolist() == [OLD] * 4 + [3, 1, OLD]


@on_builders("unchecked")
@pytest.mark.parametrize("sorts", [False, True])
def test_overlaps_are_found_in_any_order_of_segments(unchecked, monkeypatch, sorts):
    monkeypatch.setattr("pagefold._backends.triton.indices.slices.MOST_PAIRED", 0 if sorts else 1024)
    (function, arguments), rng = good_calls()["flashinfer"], random.Random(0)
    count, verdicts = 5 if unchecked.interpreted else 300, set()
    for turn in range(4 if unchecked.interpreted else 40):
        offsets, lens, cut = [*range(0, 2 * count, 2)], rng.choices([0, 2, 2], k=count), rng.randrange(count)
        offsets = offsets[cut:] + offsets[:cut] if turn % 4 < 2 else rng.sample(offsets, count)
        offsets[rng.randrange(count)] = rng.randrange(2 * count - 1) if turn % 2 else 2 * count
        arguments |= {"rows": indices([0] * count), "lens": indices(lens), "offsets": indices(offsets), "starts": None}
        arguments["out"] = indices([OLD] * (2 * count + 2))
        verdicts.add(assert_agrees_with_the_cpu(function, arguments, unchecked.device, monkeypatch))
    assert verdicts == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [case for case in BAD_VALUES if case[0] not in ("build", "top_k", "compress")], ids=str
)
def test_a_replayed_graph_reports(case):
    name, argument, element, value, message = case
    function, arguments = good_calls()[name]
    given = on_device(arguments, "cuda")
    function(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function(**given)
    graph.replay()
    assert not pending_fault()
    given[argument][element] = value
    graph.replay()
    assert pending_fault().startswith(message)
