"""The bookkeeping of drafts. Where SGLang also has a Triton kernel for it, that runs in Triton's interpreter."""

import ctypes

import torch


def build_tree_kernel_efficient_cpu(*arguments):
    from sglang.kernels.ops.speculative.spec_tree import sgl_build_tree_kernel_triton

    sgl_build_tree_kernel_triton(*arguments)


def verify_tree_greedy_cpu(**arguments):
    from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton

    verify_tree_greedy_triton(**{name.replace("retrive", "retrieve"): value for name, value in arguments.items()})


def reconstruct_indices_from_tree_mask(*arguments):
    from sglang.kernels.ops.speculative.reconstruct_tree import reconstruct_indices_from_tree_mask_triton

    reconstruct_indices_from_tree_mask_triton(*arguments)


def assign_extend_cache_locs_cpu(rows, slots, starts, ends, out, _width):
    taken = torch.cat([slots[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
    out[: len(taken)] = taken


def assign_req_to_token_pool_cpu(rows, slots, starts, ends, given, _width):
    counts = (ends - starts).tolist()
    for row, start, own in zip(rows, starts, given[: sum(counts)].split(counts), strict=True):
        slots[row, start : start + len(own)] = own


def assign_draft_cache_locs_contiguous_cpu(rows, slots, lens, out, width, branches, levels):
    assign_extend_cache_locs_cpu(rows, slots, lens, lens + branches * levels, out, width)


def fill_bonus_tokens_cpu(tokens, lens, out, stride):
    out.copy_(tokens.view(-1, stride).gather(1, lens[:, None].long() - 1)[:, 0])


def fill_accept_out_cache_loc_cpu(accepted, slots, out):
    taken = slots[accepted[accepted >= 0].long()]
    out[: len(taken)] = taken


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        rows = [ctypes.string_at(address + source * size, size) for source in sources.tolist()]
        for target, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + target * size, row, size)
