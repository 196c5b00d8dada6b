"""Compiles the hot attention kernels for several GPUs that are not there, and prints what each needs as JSON.

`compile_targets.py TARGET:VARIANT,... ...`. Each target gets a fork, so that torch is imported once.
"""

import json
import multiprocessing
import os
import sys

os.environ.pop("TRITON_INTERPRET", None)

import torch
from support.cases import make_case
from support.radix import with_room_to_share
from support.sparse_cases import make_sparse

LLAMA = {"heads": (32, 8), "dims": (128, 128)}
LATENT = {"dims": (576, 512), "latent": True, "page_size": 64}
DENSE = {
    "decode": (1, LLAMA),
    "prefill": (40, LLAMA),
    "decode-fp8": (1, LLAMA | {"kv_dtype": torch.float8_e4m3fn}),
    "decode-int8": (1, LLAMA | {"kv_dtype": "int8_per_token"}),
    "decode-nvfp4": (1, LLAMA | {"kv_dtype": "nvfp4"}),
    "prefill-fp8": (40, LLAMA | {"kv_dtype": torch.float8_e4m3fn}),
    "prefill-192": (40, {"heads": (32, 4), "dims": (192, 192)}),
    "prefill-256": (40, {"heads": (16, 8), "dims": (256, 256)}),
    "mla-16": (1, LATENT | {"heads": (16, 1)}),
    "mla-128": (1, LATENT | {"heads": (128, 1)}),
}
SPARSE = {"sparse": None, "sparse-fp8": "fp8_584"}


def compile_for(target, variants):
    if target.startswith("gfx"):
        torch.version.hip = "any"  # before the kernels are defined
    from programs import compile_triton as harness

    kernels = harness.compile_instead_of_launching(target if target.startswith("gfx") else int(target[3:]), "attend")
    dtype = torch.float16 if target == "sm_75" else torch.bfloat16
    for variant in variants:
        if variant in SPARSE:
            make_sparse([(SPARSE[variant], 512)], heads=64, tokens=200, page_size=64, dtype=dtype).run()
        else:
            new, model = DENSE[variant]
            requests = [(new, 40)] * (2 if new == 1 else 1)
            with_room_to_share(make_case(requests, dtype=dtype, **model)).run()  # a decode as engines get it
    return dict(zip(variants, map(harness.resources, kernels), strict=True))


if __name__ == "__main__":
    wanted = {target: names.split(",") for target, names in (each.split(":") for each in sys.argv[1:])}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps({target: pool.apply(compile_for, (target, names)) for target, names in wanted.items()}))
