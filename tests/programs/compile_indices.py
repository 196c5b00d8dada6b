"""Compiles the index kernels for an absent GPU, and prints what each needs as JSON: `compile_indices.py ARCH`."""

import json
import sys

import torch
from programs import compile_triton  # before the kernels are defined, since it turns the interpreter off
from support.deepseek_steps import Request, Step
from support.index_tensors import placer

import pagefold as pf
from pagefold._backends.triton.indices.launcher import Launcher
from pagefold.compat import deepseek_v4, sglang


def compile_instead_of_binding(arch):
    def bind(self, call, site, grid, warps, *constants):
        return lambda: 0 in grid or self.load(self._fields(call), warps, arch >= 90, constants, huge=arch < 90)

    Launcher.bind = bind


def launch_everything(place):
    step = Step([Request(1, 7, [3, 8]), Request(3, 8, [6, 1])], 4, 4)
    offsets, seq_lens, table = place(step.offsets), place([7, 8]), place(step.column("table"))
    owners, valid, picks = place([0, 1, 1, 1]), place([True] * 4, dtype=torch.bool), place([range(512)] * 4)
    pf.indices.page_list(pf.Batch(offsets, seq_lens, table), 4)
    tree = torch.ones(4, dtype=torch.int64)
    pf.indices.window_slots(pf.Batch(offsets, seq_lens, table, tree=tree), pf.Mask(), 4, tokens=4, width=512)
    if offsets.is_contiguous():  # once is all that CI has time for
        pf.indices.positions(pf.Batch(offsets, seq_lens, tree=tree), tokens=4)
        pf.indices.slots(pf.Batch(offsets, seq_lens, table), 4, tokens=4)
        pf.indices.tree(owners, offsets)
    sglang.create_flashinfer_kv_indices_triton[(2,)](
        table, owners, seq_lens, offsets, None, place([0] * 16), table.stride(0), 4, token_mapping=owners
    )
    builder = deepseek_v4.SparseSWAMetadataBuilder(128, 4, 64, 4, max_image_tokens=384)
    builder.build(offsets, seq_lens, table, owners, mm_req_doc_ranges={1: [(5, 6)] * 65})
    deepseek_v4.get_compressed_slot_mapping(4, owners, offsets, seq_lens, table, 4, 2)
    deepseek_v4.compute_global_topk_indices_and_lens(picks, owners, table, 4, valid)
    deepseek_v4.combine_topk_swa_indices(picks, offsets, seq_lens, seq_lens, 128, 4, 512, 20, 10)
    narrow = [tensor.int() for tensor in (picks[:1, :192], picks[:1], picks[1:], offsets, seq_lens, owners, table)]
    deepseek_v4.build_flashinfer_mixed_sparse_indices(
        *narrow[:2], None, *narrow[2:], 4, None, 4, 128, 4, 512, True, valid, 6
    )


if __name__ == "__main__":
    arch = int(sys.argv[1])
    kernels = compile_triton.compile_instead_of_launching(arch)
    compile_instead_of_binding(arch)
    launch_everything(placer("cpu", unusual=arch < 90))
    wide = ["st.global.v4" in kernel.asm["ptx"] for kernel in kernels]
    print(json.dumps([compile_triton.resources(k) | {"wide_stores": w} for k, w in zip(kernels, wide, strict=True)]))
