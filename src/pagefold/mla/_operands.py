"""Operands that are safe to give to torch's operators."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefold._contract.geometry import Pool
from pagefold._torch.overlap import require_separate
from pagefold.mla._layer import Weights

_TILE_DEPTH = 32


def in_whole_tiles(rows: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """For `rows @ matrices`.

    With AMX, oneDNN fills a row's last tile from the next row and multiplies that by 0, which lets NaN through from an
    unused slot or another request (https://github.com/uxlfoundation/oneDNN/issues/5717). Usual widths need no copy.
    """
    missing = -rows.shape[-1] % _TILE_DEPTH
    if missing and rows.is_cpu and rows.itemsize == 2:
        return pad(rows, (0, missing)), pad(matrices, (0, 0, 0, missing))
    return rows, matrices


def check_out(out: Tensor, q: Tensor, pool: Pool, weights: Weights) -> None:
    inputs = {"q": q, "cache": pool.k, "cache.kv_scale": pool.k_scale}
    require_separate("out", out, {**inputs, "weights[0]": weights[0], "weights[1]": weights[1]})


def writing(out: Tensor) -> contextlib.AbstractContextManager[Any]:
    """torch writes an inference tensor only in inference mode. What is allocated there must not reach the caller."""
    return torch.inference_mode() if out.is_inference() else contextlib.nullcontext()
