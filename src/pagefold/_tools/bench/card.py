"""`pagefold bench --card` and `--as`: the run by which a GPU's owner checks it, and standing in for an older GPU."""

import itertools
import os
import re
from pathlib import Path

import torch

from pagefold._contract import settings

# Each kind of kernel once, in 8 GB.
ROWS = (
    *("decode-64x4k", "decode-1x32k", "decode-8x1k", "decode-skewed", "decode-speculative", "decode-shared-prefix"),
    *("decode-fp8", "decode-int8-per-token", "decode-nvfp4", "decode-dim512", "decode-alibi"),
    *("prefill-8k", "prefill-ragged", "prefill-window", "prefill-images", "prefill-dim96", "prefill-fp8", "mixed"),
    *("mla-decode-16h", "mla-decode-128h", "mla-prefill", "sparse-prefill", "sparse-decode-fp8-v32"),
)
PEERS = ("vllm-fa2", "vllm-triton", "sdpa")  # those that run on any card, and that nvcc need not compile
OLDER_GPUS = {f"sm_{arch}": arch for arch in settings.IMITABLE}


def dtype_for(device: torch.device) -> torch.dtype:
    """What models are served in there."""
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def result_path(gpu_name: str) -> Path:
    """In the current folder, under a name that no file has."""
    stem = "-".join(["pagefold", *re.findall("[a-z0-9]+", gpu_name.lower())])
    names = itertools.chain([f"{stem}.json"], (f"{stem}-{number}.json" for number in itertools.count(2)))
    return next(Path(name) for name in names if not os.path.lexists(name))


def imitate(name: str, device: torch.device) -> None:
    """For the rest of the process, which must not yet have run a Triton kernel of ours."""
    from pagefold._backends.triton import tuning  # slow to import, and absent beside a CPU's torch

    try:
        tuning.imitation(tuning.gpu_of(device), OLDER_GPUS[name])
    except ValueError as error:
        raise ValueError(f"--as {name}: {error}") from None
    os.environ["PAGEFOLD_BACKEND"], settings.imitated_arch = "triton", OLDER_GPUS[name]
    tuning.gpu_of.cache_clear()
