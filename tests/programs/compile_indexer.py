"""Compiles the indexer's and the compressor's kernels for an absent GPU: `compile_indexer.py ARCH CASE...`."""

import json
import sys

import torch
from programs import compile_triton  # before the kernels are defined, since it turns the interpreter off
from programs.compile_indices import compile_instead_of_binding
from support.cases import indices

import pagefold as pf

E4M3 = torch.float8_e4m3fn
BATCH = pf.Batch(indices([0, 4]), indices([4096]), indices([[0] * 64]))


def top_k(cache, dtype=torch.bfloat16, heads=64, k=512, **options):
    pf.indexer.top_k(torch.zeros(4, heads, 128).to(dtype), torch.zeros(4, heads), cache, BATCH, k, **options)


def top_blocks(cache, tokens, heads, dtype=torch.bfloat16, **options):
    batch = pf.Batch(indices([0, tokens]), BATCH.seq_lens, BATCH.page_table)
    q = torch.zeros(tokens, heads, cache.k.shape[3]).to(dtype)
    pf.indexer.top_blocks(q, cache, batch, 16, last_blocks=1, **options)


def plain(dtype, dim=128):
    return pf.Cache.latent(torch.zeros(2, 64, dim, dtype=dtype), dim)


def packed(format, width):
    return pf.Cache.packed(torch.zeros(2, 64, width, dtype=torch.uint8), format)


def compress(ratio, heads):
    state = pf.Cache(*torch.zeros(2, 2, 64, heads, 512))
    pf.compress(state, BATCH, BATCH.page_table, 64, ratio=ratio, tokens=4, bias=torch.zeros(ratio, heads * 512))


CASES = {
    "bf16": lambda: top_k(plain(torch.bfloat16)),
    "fp32": lambda: top_k(plain(torch.float32), torch.float32, heads=128),
    "fp8": lambda: top_k(packed("fp8_132", 132), E4M3, k=2048),
    "fp8-products": lambda: top_k(packed("fp8_132", 132), E4M3, k=2048, fp8_arithmetic=True),
    "mxfp4": lambda: top_k(packed("mxfp4_68", 68), heads=32),
    "blocks": lambda: top_k(plain(torch.bfloat16), block_size=8, keep_blocks=64),
    "within": lambda: top_k(plain(torch.bfloat16), heads=32, block_size=8, within=indices([[0] * 128] * 4)),
    "max-decode": lambda: top_blocks(plain(torch.bfloat16), 1, 4, score="max", block_size=128, groups=4),
    "max-prefill": lambda: top_blocks(plain(torch.bfloat16), 99, 4, score="max", block_size=128, groups=4),
    "relu-groups": lambda: top_blocks(plain(E4M3, 256), 99, 16, E4M3, score="relu", block_size=8, groups=4),
    "bounds": lambda: top_blocks(pf.Cache.zeros((2, 64, 2, 128), torch.bfloat16), 99, 8, score="bounds", block_size=4),
    "all": lambda: pf.indexer.all_entries(BATCH, 2, ratio=128, tokens=4, width=128),
    "overlap": lambda: compress(4, 2),
    "heavy": lambda: compress(128, 1),
}

if __name__ == "__main__":
    arch, report = int(sys.argv[1]), {}
    kernels = compile_triton.compile_instead_of_launching(arch)
    compile_instead_of_binding(arch)
    for name in sys.argv[2:]:
        CASES[name]()
        report[name] = {kernel.name: compile_triton.resources(kernel) for kernel in kernels}
        kernels.clear()
    print(json.dumps(report))
