"""What the DeepSeek builders refuse."""

import pytest
import torch
from support.cases import indices, pending_fault
from support.index_tensors import moved, on_builders

from pagefold.compat import deepseek_v4 as v4
from pagefold.compat import deepseek_v41 as v41

OLD = 99
FLAGS = torch.ones(4, dtype=torch.bool)


def old(*shape):
    return torch.full(shape, OLD, dtype=torch.int32)


def build(window_size=4, max_image_tokens=5, max_num_batched_tokens=16, **arguments):
    result = v4.SparseSWAMetadataBuilder(window_size, 4, 64, max_num_batched_tokens, max_image_tokens).build(
        **arguments
    )
    return result.decode_swa_indices, result.prefill_swa_indices


def window_kernel(**arguments):
    v4._compute_swa_indices_and_lens_kernel[(4,)](**arguments)


def image_kernel(**arguments):
    v4._compute_image_visibility_kernel[(4,)](**arguments)


def combine(out_indices, out_lens, **arguments):
    return v4.combine_topk_swa_indices(**{"out": (out_indices, out_lens)} | arguments)


mixed, topk, entry_slots = (
    v4.build_flashinfer_mixed_sparse_indices,
    v4.compute_global_topk_indices_and_lens,
    v4.get_compressed_slot_mapping,
)


def good_arguments(function):
    """A decode with 7 keys, and a prefill of positions 5 to 7."""
    batch = {"query_start_loc": indices([0, 1, 4]), "seq_lens": indices([7, 8])}
    owners, table, zeros = indices([0, 1, 1, 1]), indices([[3, 8], [6, 1]]), indices([0] * 4)
    picks, layer = indices([[2, 0], [1, 2], [0, 1], [3, 1]]), {"window_size": 4, "compress_ratio": 2, "topk": 2}
    paged = {"block_table": table, "block_size": 4}
    pointers = {f"{name}_ptr": value for name, value in batch.items()} | {"token_to_req_indices_ptr": owners}
    return {
        build: batch | {"block_table": table, "slot_mapping": zeros, "replay_start": indices([0, 0])},
        window_kernel: pointers
        | {"swa_indices_ptr": old(4, 6), "swa_indices_stride": 6, "swa_lens_ptr": old(4), "window_size": 4}
        | {"index_width": 6, "left_visible_ptr": zeros, "right_visible_ptr": zeros, "is_valid_token_ptr": FLAGS}
        | {"block_table_ptr": table, "block_table_stride": 2, "block_size": 4, "replay_start_ptr": indices([0, 0])}
        | {"token_offset": 0, "HAS_IMAGE": True, "TRITON_BLOCK_SIZE": 1024},
        image_kernel: pointers
        | {"left_visible_ptr": old(4), "right_visible_ptr": old(4), "span_indptr_ptr": indices([0, 0, 1])}
        | {"span_starts_ptr": indices([5]), "span_ends_ptr": indices([7]), "max_image_tokens": 4, "token_offset": 0},
        combine: batch
        | layer
        | {"topk_indices": picks, "gather_lens": indices([4, 6]), "M": 10, "N": 4, "max_image_tokens": 1}
        | {"left_visible": zeros, "right_visible": zeros, "out_indices": old(4, 8), "out_lens": old(4)},
        mixed: batch
        | layer
        | {"decode_swa_indices": indices([[15, 32, 33, 34, -1]]), "decode_compressed_indices": picks[:1]}
        | {"decode_compressed_topk_lens": indices([2]), "prefill_topk_indices": picks[1:]}
        | {"token_to_req_indices": owners, "swa_block_table": table, "swa_block_size": 4}
        | {"compressed_block_table": table + 10, "compressed_block_size": 2},
        topk: paged | {"topk_indices": picks, "token_to_req_indices": owners, "is_valid_token": FLAGS},
        entry_slots: batch | paged | {"num_tokens": 4, "slot_mapping": zeros, "compress_ratio": 2, "out": old(4)},
    }[function]


BAD_VALUES = [
    (build, {"mm_req_doc_ranges": {1: [(4, 6)]}}, r"mm_req_doc_ranges gives request 1 the span \[4, 6\]"),
    (build, {"mm_req_doc_ranges": {1: [(6, 8)]}}, r"mm_req_doc_ranges gives request 1 the span \[6, 8\]"),
    (build, {"replay_start": indices([0, 6])}, r"replay_start\[1\] is 6 but the request has 5 cached keys"),
    (build, {"replay_start": indices([-1, 0])}, r"replay_start\[0\] is -1"),
    (
        build,
        {"query_start_loc_cpu": indices([0, 2, 4])},
        r"query_start_loc_cpu\[1\] is 2 but query_start_loc\[1\] is 1",
    ),
    (build, {"seq_lens_cpu": indices([9, 7])}, r"seq_lens_cpu\[1\] is 7 but seq_lens\[1\] is 8"),
    (build, {"seq_lens": indices([7, -8])}, r"seq_lens\[1\] is -8"),
    (build, {"seq_lens": indices([7, 9])}, r"block_table has shape \[2, 2\] but entry \[1, 2\]"),
    (build, {"block_table": indices([[3, 8], [-1, 1]])}, r"block_table\[1, 0\] is -1"),
    (build, {"block_table": indices([[3, 2**29], [6, 1]])}, r"block_table\[0, 1\] is 536870912"),
    (build, {"slot_mapping": indices([0] * 5)}, r"is_valid_token\[4\] marks a token as real"),
    (
        build,
        {"query_start_loc": indices([0, 0, 8]), "slot_mapping": indices([0] * 8), "mm_req_doc_ranges": {1: [(0, 7)]}}
        | {"window_size": 2},
        "prefill_swa_indices has room for 7 keys of a window but token 2 sees 8",
    ),
    (window_kernel, {"index_width": 3}, "swa_indices_ptr has room for 3 keys"),
    (window_kernel, {"right_visible_ptr": indices([0, 0, 2, 0])}, r"right_visible_ptr\[2\] is 2"),
    (window_kernel, {"left_visible_ptr": indices([0, 0, 0, -1])}, r"left_visible_ptr\[3\] is -1"),
    (window_kernel, {"token_to_req_indices_ptr": indices([0, 1, 1, 2])}, r"token_to_req_indices_ptr\[3\] is 2"),
    (window_kernel, {"token_to_req_indices_ptr": indices([0, 1, 0, 1])}, r"token_to_req_indices_ptr\[2\] is 0"),
    (window_kernel, {"replay_start_ptr": indices([0])}, "replay_start_ptr has 1 entries"),
    (image_kernel, {"span_indptr_ptr": indices([0, 0, 2])}, "span_starts_ptr has 1 entries"),
    (image_kernel, {"span_indptr_ptr": indices([1, 1, 0])}, r"span_indptr_ptr\[2\] is 0"),
    (image_kernel, {"span_ends_ptr": indices([8])}, r"span_starts_ptr gives request 1 the span \[5, 8\]"),
    (combine, {"query_start_loc": indices([0, 3, 2])}, r"query_start_loc\[2\] is 2, after 3"),
    (combine, {"query_start_loc": indices([1, 2, 6])}, "query_start_loc holds 5 tokens but the call has 4"),
    (combine, {"gather_lens": indices([4, 7])}, r"gather_lens\[1\] is 7 but M - N is 6"),
    (combine, {"left_visible": indices([0, 0, 0, 5])}, r"out\[0\] has room for 5 keys of a window but token 3 sees 6"),
    (combine, {"topk": 3}, "topk_indices has 2 columns but token 0 takes 3"),
    (mixed, {"prefill_topk_indices": indices([[0, 4]] * 3)}, r"prefill_topk_indices\[0, 1\] is 4"),
    (mixed, {"compressed_block_table": indices([[0, 1], [2, -3]])}, r"compressed_block_table\[1, 1\] is -3"),
    (mixed, {"decode_compressed_topk_lens": indices([3])}, r"decode_compressed_topk_lens\[0\] is 3"),
    (mixed, {"swa_block_span": 2**28}, r"decode_swa_indices\[0, 1\] is 32"),
    (mixed, {"query_start_loc": indices([0, 2, 4]), "token_to_req_indices": indices([0, 0, 1, 1])}, "decode_swa_ind"),
    (topk, {"token_to_req_indices": indices([0, 1, 1, 2])}, r"topk_indices\[3, 0\] is 3 but block_table holds 0"),
    (topk, {"token_to_req_indices": indices([0, -1, 1, 1])}, r"token_to_req_indices\[1\] is -1"),
    (topk, {"topk_indices": torch.tensor([[2**32, 0]] * 4)}, r"topk_indices\[0, 0\] is 4294967296"),
    (entry_slots, {"query_start_loc": indices([1, 1, 4])}, r"query_start_loc\[0\] is 1"),
    (entry_slots, {"num_tokens": 3}, "query_start_loc holds 4 tokens but the call has 3"),
    (entry_slots, {"block_table": indices([[3], [-2]])}, r"block_table\[1, 0\] is -2"),
    (entry_slots, {"block_table": indices([[3], [2**30]])}, "out is int32 but block_table gives slot 4294967298"),
]
BAD_ARGUMENTS = [
    (build, {"window_size": 0}, "window_size=0"),
    (build, {"max_num_batched_tokens": 3}, "slot_mapping has 4 tokens: make a builder"),
    (build, {"slot_mapping": indices([0] * 3)}, "slot_mapping has 3 tokens but query_start_loc ends at 4"),
    (build, {"query_start_loc": indices([0, 4])}, "query_start_loc has shape"),
    (build, {"query_start_loc": indices([0, 4, 3])}, "query_start_loc is tensor"),
    (build, {"block_table": indices([[3, 8]])}, "block_table has shape"),
    (build, {"seq_lens": torch.tensor([7.0, 8.0])}, "seq_lens has dtype"),
    (build, {"seq_lens": [7, 8]}, "seq_lens is a list"),
    (build, {"block_table": indices([[3, 8], [6, 1]]).to_sparse()}, "block_table is torch.sparse_coo"),
    (build, {"seq_lens_cpu": indices([7])}, "seq_lens_cpu has shape"),
    (build, {"seq_lens_cpu": indices([7, 8], "meta")}, "seq_lens_cpu is on meta"),
    (build, {"causal": None}, "causal=None"),
    (build, {"causal": False, "window_size": 64}, "causal=False.*num_speculative_tokens=0"),
    (build, {"mm_req_doc_ranges": [[(5, 6)]]}, "mm_req_doc_ranges is a list"),
    (build, {"mm_req_doc_ranges": {2: [(5, 6)]}}, "mm_req_doc_ranges's request=2"),
    (build, {"mm_req_doc_ranges": {1: (5, 6)}}, r"mm_req_doc_ranges\[1\] holds 5"),
    (build, {"mm_req_doc_ranges": {1: [(6, 5)]}}, r"mm_req_doc_ranges\[1\]'s end=5"),
    (window_kernel, {"index_width": 7}, "index_width=7"),
    (window_kernel, {"swa_indices_ptr": old(3, 6)}, "swa_indices_ptr has shape"),
    (window_kernel, {"swa_indices_ptr": old(4, 2, 3)}, "swa_indices_ptr has shape"),
    (window_kernel, {"swa_indices_ptr": old(4, 6).long()}, "swa_indices_ptr has dtype"),
    (window_kernel, {"swa_indices_ptr": old(6, 4).T, "swa_indices_stride": 1}, "swa_indices_ptr has strides"),
    (window_kernel, {"swa_indices_stride": 5}, "swa_indices_stride=5"),
    (window_kernel, {"token_offset": 1}, "token_to_req_indices_ptr has shape"),
    (image_kernel, dict.fromkeys(["left_visible_ptr", "right_visible_ptr"], old(4)), "right_visible_ptr is written"),
    (combine, {"right_visible": None}, "right_visible is None"),
    (combine, {"out_indices": old(4, 6)}, "out has shapes"),
    (combine, {"out_lens": old(3)}, r"out\[1\] has shape"),
    (combine, {"out": old(4, 8)}, "out is a Tensor"),
    (combine, {"M": 2**30}, "M=1073741824"),
    (combine, {"N": 11}, "N=11"),
    (mixed, {"window_size": 6}, "decode_swa_indices has 5 columns"),
    (mixed, {"seq_lens": torch.tensor([7, 8])}, "seq_lens has dtype"),
    (mixed, {"seq_lens": indices([8])}, r"seq_lens has shape \[1\]: pass at least 2"),
    (mixed, {"decode_compressed_indices": old(2, 2)}, "decode_compressed_indices has 2 rows"),
    (mixed, {"decode_compressed_indices_are_local": True}, "decode_is_valid_token is None"),
    (
        mixed,
        {"decode_compressed_indices_are_local": True, "decode_is_valid_token": old(1)},
        "decode_is_valid_token has",
    ),
    (mixed, {"swa_block_span": 3}, "swa_block_span=3"),
    (mixed, {"num_rows": 3}, "num_rows=3"),
    (topk, {"is_valid_token": FLAGS[:3]}, "is_valid_token has shape"),
    (topk, {"block_table": old(2, 2).to("meta")}, "block_table is on meta but topk_indices is on cpu"),
    (entry_slots, {"out": old(3)}, "out has shape"),
    (entry_slots, {"compress_ratio": 0}, "compress_ratio=0"),
    (entry_slots, {"dcp_world_size": 2}, "cp_interleave=1"),
]


def outputs_of(function):
    return [name for name, value in good_arguments(function).items() if torch.is_tensor(value) and (value == OLD).all()]


def assert_refused(function, change, message, device="cpu"):
    arguments = good_arguments(function) | change
    arguments = arguments if device == "cpu" else moved(arguments, device)
    arguments |= {name: value for name, value in change.items() if name.endswith("_cpu")}
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        function(**arguments)
    assert all((arguments[name] == OLD).all() for name in outputs_of(function))


@pytest.mark.parametrize(("function", "change", "message"), BAD_ARGUMENTS)
def test_bad_arguments_write_nothing(function, change, message):
    assert_refused(function, change, message)


@on_builders("backend")
def test_bad_values_write_nothing(backend, monkeypatch):
    monkeypatch.setenv("PAGEFOLD_CHECK", "1")
    for case in BAD_VALUES:
        assert_refused(*case, backend.device)


def test_the_first_bad_row_is_named_whichever_thread_meets_it():
    picks, owners = torch.zeros(2000, 64, dtype=torch.int32), torch.zeros(2000, dtype=torch.int32)
    picks[[900, 1999], 5] = 4
    with pytest.raises(ValueError, match=r"^topk_indices\[900, 5\] is 4"):
        topk(picks, owners, indices([[1]]), 4, owners == 0)


def test_a_chunk_plan_needs_a_ratio_to_divide_by():
    metadata = v41.SparseSWAMetadataBuilder(4, 4, 64, 16).build(**good_arguments(build))
    with pytest.raises(ValueError, match=r"^compress_ratio=0"):
        metadata.get_prefill_chunk_plan(0, 4, has_compressed=True)


@on_builders("unchecked")
def test_unchecked_bad_values_are_reported(unchecked):
    for function, change, message in BAD_VALUES:
        copies = {name: value for name, value in change.items() if name.endswith("_cpu")}
        function(**moved(good_arguments(function) | change, unchecked.device) | copies)
        assert pending_fault(), message
