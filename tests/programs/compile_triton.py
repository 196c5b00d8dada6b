"""Compiles the Triton kernels for a GPU that is not there, and prints what each needs as JSON.

A process of its own, since the other tests define the kernels for the interpreter: `compile_triton.py ARCH MODEL...`
"""

import dataclasses
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # which would only take time

import torch
import triton
from support.cases import make_case
from support.choices import with_bias, with_blocks
from support.codings import vllm_pool
from support.sparse_cases import KEY_DIMS, make_sparse, packed_pages
from triton.backends.compiler import GPUTarget

import pagefold as pf
from pagefold._backends import choice, dispatch
from pagefold._backends.triton import launch, tuning
from pagefold._backends.triton.launch import Kernel

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99, "gfx942": 64}
EXTRAS = {"softcap": 30.0, "alibi_slopes": torch.ones(8), "index_dtype": torch.int64}
MODELS = {
    "llama": {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16},
    "fp8": {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16, "kv_dtype": torch.float8_e4m3fn},
    "gemma": {"heads": (16, 8), "dims": (256, 256), "dtype": torch.bfloat16},
    "extras": {"dims": (72, 40), "page_size": 7, "kv_dtype": torch.float8_e5m2, **EXTRAS},
    "ragged": {"heads": (2, 2), "dims": (192, 128), "page_size": None},
    "widest": {"heads": (128, 1), "dims": (576, 512)},
    "latent": {"heads": (128, 1), "dims": (576, 512), "dtype": torch.bfloat16, "latent": True},
    "512-fp32": {"heads": (2, 1), "dims": (512, 512), "dtype": torch.float32},
    "int8": {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16, "kv_dtype": "int8_per_token"},
    "nvfp4": {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16, "kv_dtype": "nvfp4"},
    "mixed": {"heads": (1, 1), "dims": (16, 24), "page_size": 7, "kv_dtype": ("nvfp4", "fp8_per_token")},
    "widest-fp32": {"heads": (2, 1), "dims": (576, 512), "dtype": torch.float32},
}
# With one token a row is split, and a second kernel combines it.
SPARSE = {
    "sparse-v4": {"kinds": [(None, 128), (None, 512)], "heads": 64, "tokens": 200},
    "sparse-v4-16h": {"kinds": [(None, 128), (None, 512)], "heads": 16, "tokens": 400},
    "sparse-v4-fp8": {"kinds": [("fp8_584", 128), ("fp8_584", 512)], "heads": 64, "tokens": 1},
    "sparse-v4-fp8-16h": {"kinds": [("fp8_584", 128), ("fp8_584", 512)], "heads": 16, "tokens": 1},
    "sparse-v41": {"kinds": [("fp8_528", 128), ("nvfp4_288", 512)], "heads": 64, "tokens": 1},
    "sparse-v32": {"kinds": [(None, 128)], "heads": 128, "dims": (576, 512), "tokens": 100},
    "sparse-v32-fp8": {"kinds": [("fp8_656", 128)], "heads": 128, "tokens": 1},
    "sparse-fp32": {"kinds": [(None, 128), ("fp8_656", 128)], "dtype": torch.float32, "tokens": 1},
    "sparse-grouped": {"kinds": [(None, 9), (torch.float8_e4m3fn, 9)], "kv_heads": 2, "dims": (72, 40)},
    "sparse-quantised": {"kinds": [("int8_per_token", 9), ("nvfp4", 9)], "kv_heads": 2, "dims": (128, 128)},
}
VLLM = {f"vllm-{format}": format for format in ("int8_per_token", "fp8_per_token", "nvfp4")}
PACKED = {f"packed-{format}": format for format in KEY_DIMS}


def compile_instead_of_launching(arch, prefix=""):
    """Makes the back end plan for `arch`. Returns the list to which each launch adds its compiled kernel.

    Kernels whose names lack the `prefix` are left out.
    """
    is_amd = isinstance(arch, str)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("hip", arch, 64) if is_amd else GPUTarget("cuda", arch, 32),
        )
    )
    tuning.gpu_of = lambda device: tuning.Gpu(0 if is_amd else arch, 100, SHARED_KIB[arch] * 1024)
    choice._choose = lambda *_: ("triton", {})
    dispatch.checks_values = lambda *_: False
    compiled, launch.cuda_device = [], lambda: 0  # which no tensor here is on

    def load(self, samples, options):
        if self.jitted.__name__.startswith(prefix):
            compiled.append(self.compile(samples, options))

    Kernel.load = load
    Kernel.variant = lambda self, _, options: lambda grid, arguments: self.load(self.samples(arguments), options)
    return compiled


def main_loop(lines, jump, product, fewest):
    """The last loop that has `fewest` products and holds no other such. Lines are `(label, instruction)`."""
    places = {label: place for place, (label, _) in enumerate(lines)}
    jumps = [(places[found[1]], place) for place, (_, text) in enumerate(lines) if (found := re.search(jump, text))]
    done = [0, *itertools.accumulate(bool(re.search(product, text)) for _, text in lines)]
    loops = [(first, last) for first, last in jumps if done[last] - done[first] >= fewest]
    inner = [loop for loop in loops if not any(loop[0] <= other[0] and other[1] < loop[1] for other in loops)]
    return [text for _, text in lines[slice(*inner[-1])]] if inner else []


def amd_resources(kernel):
    code = kernel.asm["amdgcn"]
    loop = main_loop(re.findall(r"^(\.LBB\w+)?(.*)", code, re.MULTILINE), r"s_c?branch\w* (\.LBB\w+)", "v_mfma", 4)
    return {
        "stack": int(re.search(r"\.private_segment_fixed_size: (\d+)", code)[1]),
        "tensor_cores": "v_mfma" in code,
        "loop": len(loop),
        "loop_spills": sum("scratch_" in line for line in loop),
    }


def nvidia_resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        command = [tool, "-res-usage", *["-sass"] * kernel.name.startswith("attend"), cubin.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": tool.parent}).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump).groups()
    has_mma = "mma" in kernel.asm["ptx"]
    lines = re.findall(r"/\*0*([0-9a-f]+)\*/ +(.*);", dump)
    loop = main_loop(lines, r"BRA.* 0x([0-9a-f]+)", *((r"MMA\b", 4) if has_mma else ("FFMA", 256)))
    return {
        "registers": int(registers),
        "stack": int(stack),
        "tensor_cores": has_mma,
        "byte_loads": bool(re.search(r"ld\.global\S*\.[bus]8\s", kernel.asm["ptx"])),
        "async_copies": bool(re.search(r"cp\.async\.cg", kernel.asm["ptx"])),
        "whole_lines": ".L2::128B" in kernel.asm["ptx"],
        "loop": len(loop),
        "loop_spills": sum(bool(re.search(r"\b(LDL|STL)\b", line)) for line in loop),
    }


def resources(kernel):
    """`loop` counts the main loop's instructions, and `loop_spills` those of them that move spilled registers."""
    own = amd_resources(kernel) if "amdgcn" in kernel.asm else nvidia_resources(kernel)
    return {"name": kernel.name, "shared": kernel.metadata.shared} | own


def launch_packed(format):
    """`append`, `attention`, and `sparse_attention` with a plan."""
    cache = pf.Cache.packed(packed_pages(format, 2, 64), format)
    q, zero = torch.zeros(1, 64, KEY_DIMS[format], dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    pf.append(cache, q[:, :1], None, zero)
    plan = pf.plan(q, cache, pf.Batch(torch.tensor([0, 1]), zero, zero[:, None]))
    pf.attention(q, cache, plan, scale=1.0)
    pf.sparse_attention(q, (cache, plan), scale=1.0)


def launch_vllm(format):
    """A decode, `append` and `read`, in vLLM's layout."""
    pool, cut = vllm_pool(format, 3, 16, 8, 128)
    case = dataclasses.replace(make_case([(1, 5)], **MODELS["llama"]), cache=cut(pool))
    case.run()
    pf.append(case.cache, case.q[:, :8], case.q[:, 8:16], case.batch.seq_lens)
    pf.read(case.cache, case.batch.seq_lens)


def launch_writes():
    """`append` with both kinds of rotary, and `copy_slots` over the same caches."""
    dense, packed = (
        pf.Cache.zeros((2, 16, 8, 128), torch.bfloat16),
        pf.Cache.packed(packed_pages("fp8_132", 2, 16), "fp8_132"),
    )
    q, k, v = torch.zeros(2, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], 1)
    slots = torch.arange(2)
    pf.append(dense, k, v, slots, rotary=pf.Rotary(torch.zeros(2, 128), slots), q=q)
    pf.append(packed, k[:, :1], None, slots, rotary=pf.Rotary(torch.zeros(2, 64), slots, interleaved=True, last=True))
    pf.copy_slots([dense, packed], slots, slots)


def launch_choices(model):
    """A decode with blocks and a bias, and its `key_mass`."""
    case = with_bias(with_blocks(make_case([(1, 5)], **MODELS[model]), 64, 2), "distance", 3)
    _, lse = case.run(plan := case.plan())
    pf.key_mass(case.q, case.cache, plan, lse, width=5, **case.options)


def launch_everything(model):
    extras = {"spans": [[(0, 0)]] * 2, "first_key": [0, 0], "tree": [1] * 41}
    extras |= {"causal": [True, False], "sink_tokens": [0, 1]}
    case = make_case([(1, 5), (40, 40)], **MODELS[model], **(extras if model == "extras" else {}))
    out, lse = case.run()
    pf.merge([out, out, out], [lse, lse, lse])
    new = [case.q.new_zeros(1, case.cache.k.shape[-2], width) for width in case.cache._pool.widths()]
    pf.append(case.cache, new[0], None if MODELS[model].get("latent") else new[1], torch.zeros(1, dtype=torch.int64))


if __name__ == "__main__":
    kernels, report = compile_instead_of_launching(int(sys.argv[1])), {}
    for name in sys.argv[2:]:
        if name in SPARSE:
            make_sparse(**SPARSE[name], page_size=64).run()
        elif name.startswith("invariant-"):
            case = make_case([(1, 5)], **MODELS[name.removeprefix("invariant-")])
            case.run(case.plan(invariant=True))
        elif name.startswith("choices-"):
            launch_choices(name.removeprefix("choices-"))
        elif name == "writes":
            launch_writes()
        elif name in VLLM:
            launch_vllm(VLLM[name])
        elif name in PACKED:
            launch_packed(PACKED[name])
        else:
            launch_everything(name)
        report[name] = [resources(kernel) for kernel in kernels]
        kernels.clear()
    print(json.dumps(report))
