"""A small, good call of each index builder, the indexer and the compressor, in one form.

A `Call` is a function and its keyword arguments. The function returns what it wrote, and nothing that is unwritten.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from support.cases import indices

import pagefold as pf
from pagefold.compat import deepseek_v4 as v4
from pagefold.compat import deepseek_v41 as v41
from pagefold.compat import sglang

OLD = 99
STALE = -7  # in entries that are not read


class Call(NamedTuple):
    function: Callable
    arguments: dict


def old(*shape):
    return torch.full(shape, OLD, dtype=torch.int32)


def batch(**others):
    """A decode with 7 keys, an empty request, and a prefill of positions 5 to 7. Pages hold 4."""
    table = indices([[3, 2, STALE], [STALE] * 3, [0, 1, STALE]])
    return {"query_offsets": indices([0, 1, 1, 4]), "seq_lens": indices([7, 0, 8]), "page_table": table} | others


def page_list(query_offsets, seq_lens, page_table, indptr, pages, last_page_len, kv_lens, **options):
    out = pf.indices._page_list.PageList(indptr, pages, last_page_len, kv_lens)
    return pf.indices.page_list(pf.Batch(query_offsets, seq_lens, page_table), 4, out=out, **options)


def window_slots(tokens=5, width=3, **tensors):
    return pf.indices.window_slots(pf.Batch(**tensors), pf.Mask(window=2), 4, tokens=tokens, width=width)


def positions(**tensors):
    return (pf.indices.positions(pf.Batch(**tensors), tokens=5),)


def slots(page_size=4, **tensors):
    return (pf.indices.slots(pf.Batch(**tensors), page_size, tokens=5),)


def tree(parents, query_offsets):
    return (pf.indices.tree(parents, query_offsets),)


def flashinfer(table, rows, lens, offsets, starts, out, size=1, mapping=None):
    kernel = sglang.create_flashinfer_kv_indices_triton[(len(rows),)]
    kernel(table, rows, lens, offsets, starts, out, table.stride(0), size, token_mapping=mapping)
    return (out,)


def flashmla(table, rows, lens, starts, out, size):
    sglang.create_flashmla_kv_indices_triton[(3, 1)](
        table, rows, lens, starts, out, table.stride(0), out.stride(0), size
    )
    return (out,)


def build(query_offsets, seq_lens, page_table, slot_mapping, **options):
    builder = v4.SparseSWAMetadataBuilder(4, 4, 64, 16, max_image_tokens=2)
    copy = torch.tensor([0, 1, 1, 4])
    built = builder.build(query_offsets, seq_lens, page_table, slot_mapping, query_start_loc_cpu=copy, **options)
    rows = (built.decode_swa_indices, built.decode_swa_lens, built.prefill_swa_indices, built.prefill_swa_lens)
    return (*rows, built.prefill_gather_lens, built.token_to_req_indices)


def image_kernel(query_offsets, seq_lens, owners, span_offsets, starts, ends, left, right):
    kernel = v4._compute_image_visibility_kernel[(4,)]
    kernel(left, right, span_offsets, starts, ends, query_offsets, seq_lens, owners, 2, 1)
    return left, right


def window_kernel(query_offsets, seq_lens, page_table, owners, valid, replay, left, right, out, lens):
    step = (query_offsets, seq_lens, owners, valid, page_table, page_table.stride(0), 4, replay)
    v4._compute_swa_indices_and_lens_kernel[(5,)](out, out.stride(0), lens, 3, 4, left, right, *step, 0, True)
    return out, lens


def entry_slots(query_offsets, seq_lens, page_table, slot_mapping, out):
    return (v4.get_compressed_slot_mapping(5, slot_mapping, query_offsets, seq_lens, page_table, 2, 2, out),)


def global_topk(picks, owners, page_table, valid):
    return v4.compute_global_topk_indices_and_lens(picks, owners, page_table, 2, valid)


def combine(query_offsets, seq_lens, gathered, left, right, out, lens):
    picks = torch.ones(5, 3, dtype=torch.int32, device=out.device)
    return v4.combine_topk_swa_indices(
        picks, query_offsets, seq_lens, gathered, 3, 3, 4, 10, 4, (out, lens), left, right, 1
    )


def mixed(query_offsets, seq_lens, page_table, entry_table, owners, window, given, counts, picks, version, **options):
    lists, tables = (window, given, counts, picks), (page_table, 4, entry_table, 2)
    return version.build_flashinfer_mixed_sparse_indices(
        *lists, query_offsets, seq_lens, owners, *tables, 3, 2, 2, **options
    )


def _indexer(device, scale, **tensors):
    q = torch.arange(5.0 * 2 * 4, device=device).view(5, 2, 4).cos()
    keys = torch.arange(4.0 * 2 * 4).view(4, 2, 4).sin().to(torch.float8_e4m3fn).to(device)
    return q, q[..., 0], pf.Cache.latent(keys, 4, kv_scale=scale), pf.Batch(**tensors)


def top_k(within, **tensors):
    return pf.indexer.top_k(*_indexer(within.device, **tensors), 4, ratio=2, block_size=2, within=within)[:3]


def scores(width=4, **tensors):
    return (pf.indexer.scores(*_indexer(tensors["seq_lens"].device, **tensors), width=width, ratio=2),)


def all_entries(width=4, **tensors):
    return pf.indexer.all_entries(pf.Batch(**tensors), 2, ratio=2, tokens=5, width=width)[:3]


def compress(entry_table, **tensors):
    state = torch.arange(2.0 * 4 * 4 * 2 * 3, device=entry_table.device).view(2, 4, 4, 2, 3).sin()
    return pf.compress(pf.Cache(*state), pf.Batch(**tensors), entry_table, 2, ratio=2, tokens=5)


def good_calls():
    """By name. Tensors are new each time, and those that are written hold `OLD`."""
    lists = {"indptr": old(5), "pages": old(4), "last_page_len": old(4), "kv_lens": old(4)}
    segments = {"table": indices([[2, 0, 3, 1], [STALE] * 4, [4, 5, 6, 7]]), "rows": indices([2, STALE, 0])}
    segments |= {"lens": indices([3, 0, 2]), "starts": indices([0, STALE, 2])}
    flat = segments | {"offsets": indices([0, 3, 4]), "out": old(7)}
    owners, valid = indices([0, 2, 2, 2, 0]), torch.tensor([True, True, False, True, False])
    sides = {"left": indices([0, 0, 1, 3, STALE]), "right": indices([0, 1, 0, 0, STALE])}
    spans = {"span_offsets": indices([0, 1, 1, 4]), "starts": indices([2, 5, 0, 6]), "ends": indices([6, 7, 4, 6])}
    picks, entry_table = indices([[2, 0], [1, -1], [0, 1], [3, 1], [0, 0]]), batch()["page_table"]
    rows = batch(entry_table=entry_table, owners=owners, given=picks[:1], picks=picks[1:], counts=None)
    local = {"decode_compressed_indices_are_local": True, "decode_is_valid_token": valid[:1]}
    spaced = {"swa_block_span": 6, "compressed_block_span": 3, "replay_start": indices([0, STALE, 4])}
    calls = {
        "page_list": (page_list, batch(**lists, window=3, num_decodes=1)),
        "shared_prefix": (page_list, batch(**lists, shared_prefix=4)),
        "window_slots": (window_slots, batch(spans=indices([[[0, 0]], [[0, 0]], [[5, 7]]]), first_key=owners[:3])),
        "positions": (positions, batch(tree=torch.tensor([1, 0b001, 0b011, 0b101]))),
        "later_level": (positions, batch(tree=torch.tensor([1, 3, 1, 3, 5, 13]), tree_offsets=indices([0, 2, 2, 6]))),
        "slots": (slots, batch()),
        "ragged_slots": (slots, batch(page_size=None)),
        "tree": (tree, {"parents": indices([-2, -1, 0, 0, STALE]), "query_offsets": indices([0, 1, 1, 4])}),
        "flashinfer": (flashinfer, flat),
        "unordered": (flashinfer, flat | {"offsets": indices([3, STALE, 0]), "size": 2}),
        "mapped": (flashinfer, flat | {"mapping": indices(range(8))}),
        "flashmla": (flashmla, segments | {"out": old(3, 2), "size": 2}),
        "build": (
            build,
            batch(slot_mapping=indices([0, 0, -1, 0, -1]), replay_start=indices([0, 0, 4]))
            | {"mm_req_doc_ranges": {2: [(5, 6)]}, "seq_lens_cpu": torch.tensor([7, 0, 9])},
        ),
        "image_kernel": (image_kernel, batch(owners=owners, **spans, left=old(5), right=old(5))),
        "window_kernel": (
            window_kernel,
            batch(owners=owners, valid=valid, replay=indices([0, STALE, 4]), **sides, out=old(5, 4), lens=old(5)),
        ),
        "entry_slots": (entry_slots, batch(slot_mapping=indices([0, 0, 0, 0, -1]), out=old(6))),
        "global_topk": (global_topk, {"picks": picks, "owners": owners, "page_table": entry_table, "valid": valid}),
        "combine": (combine, batch(gathered=indices([3, STALE, 6]), **sides, out=old(5, 8), lens=old(5))),
        "mixed_v4": (
            mixed,
            rows | local | {"window": indices([[15, 8, 9, 10]]), "version": v4, "max_image_tokens": 1}
            | {f"prefill_{name}_visible": side for name, side in sides.items()},
        ),
        "mixed_v41": (mixed, rows | spaced | {"window": indices([[8, 9, 10]]), "counts": indices([2]), "version": v41}),
        "top_k": (top_k, batch(scale=torch.ones(1), within=indices([[1, 0]] * 4 + [[-1, 9]]))),
        "scores": (scores, batch(scale=torch.ones(1))),
        "all_entries": (all_entries, batch()),
        "compress": (compress, batch(entry_table=entry_table, first_key=indices([0, 0, 2]))),
    }  # fmt: skip
    for name in ("positions", "later_level", "ragged_slots", "image_kernel", "combine"):
        del calls[name][1]["page_table"]
    return {
        name: Call(function, {key: value.clone() if torch.is_tensor(value) else value for key, value in given.items()})
        for name, (function, given) in calls.items()
    }
