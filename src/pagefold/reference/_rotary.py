"""Rotary position embedding, as a product of complex numbers."""

import torch
from torch import Tensor

from pagefold._core import validate
from pagefold._core.rotary import Rotary, check_rotary


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """`x [tokens, heads, dim]` in float64, as `pagefold.append` rotates keys and queries before it rounds them."""
    validate.tensor("x", x, validate.FLOAT_DTYPES, ("tokens", "heads", "dim"))
    check_rotary(rotary, "x", x)
    (rows, dim), positions = rotary.cos_sin.shape, rotary.positions.long()
    if ((positions < 0) | (positions >= rows)).any():
        raise ValueError(f"rotary.positions names a row outside the {rows} of cos_sin: name one inside")
    turn = torch.complex(*rotary.cos_sin[positions, None].double().chunk(2, -1))
    real, imaginary = (
        (slice(0, dim, 2), slice(1, dim, 2)) if rotary.interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )
    result = x.double()
    part = result[..., -dim:] if rotary.last else result
    turned = torch.complex(part[..., real], part[..., imaginary]) * turn
    part[..., real], part[..., imaginary] = turned.real, turned.imag
    return result
