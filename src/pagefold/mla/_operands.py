"""Operands that are safe to give to torch's matrix products."""

from torch import Tensor
from torch.nn.functional import pad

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
