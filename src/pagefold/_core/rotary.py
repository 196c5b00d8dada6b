"""Rotary position embedding, which `append` applies."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from pagefold._core import validate
from pagefold._core.validate import FLOAT_DTYPES, INDEX_DTYPES


@dataclass(frozen=True, eq=False, repr=False)
class Rotary:
    """Turns each pair `(x, y)` of a head's first `rotary_dim` elements into `(x cos - y sin, y cos + x sin)`.

    The tensors are borrowed, and read at each call.

    Args:
        cos_sin: `[max_position, rotary_dim]`: each pair's cosine, and then each pair's sine, in 32 or 16 bits.
        positions: `[tokens]`: each token's row of `cos_sin`.
        interleaved: A pair is two neighbours, as in GPT-J. Otherwise they lie `rotary_dim / 2` apart, as in Llama.
        last: A head's last `rotary_dim` elements turn instead, as in MLA.
    """

    cos_sin: Tensor
    positions: Tensor
    _: KW_ONLY
    interleaved: bool = False
    last: bool = False

    def __post_init__(self) -> None:
        _check_own("", self)
        validate.flag("interleaved", self.interleaved)
        validate.flag("last", self.last)

    def __repr__(self) -> str:
        shapes = f"cos_sin={list(self.cos_sin.shape)}, positions={list(self.positions.shape)}"
        return f"Rotary({shapes}, interleaved={self.interleaved}, last={self.last})"


def _check_own(prefix: str, rotary: Rotary) -> None:
    name, cos_sin = f"{prefix}cos_sin", rotary.cos_sin
    validate.tensor(name, cos_sin, FLOAT_DTYPES, ("max_position", "rotary_dim"))
    if not cos_sin.numel() or cos_sin.shape[1] % 2:
        raise ValueError(
            f"{name} has shape {list(cos_sin.shape)}: pass [max_position, rotary_dim], not empty, with each row's "
            "cosines and then as many sines"
        )
    validate.unit_stride(name, cos_sin)
    validate.tensor(f"{prefix}positions", rotary.positions, INDEX_DTYPES, ("tokens",))
    validate.on_device(f"{prefix}positions", rotary.positions, cos_sin.device, name)


def check_rotary(rotary: Rotary, name: str, rows: Tensor) -> None:
    """For checked `rows [tokens, heads, dim]` of that name."""
    validate.instance("rotary", rotary, Rotary)
    _check_own("rotary.", rotary)
    cos_sin, (tokens, _, dim) = rotary.cos_sin, rows.shape
    if cos_sin.shape[1] > dim:
        raise ValueError(
            f"rotary.cos_sin has shape {list(cos_sin.shape)} but {name} has heads of {dim}: pass at most {dim} "
            "columns, with one cosine and one sine for each pair"
        )
    validate.shape("rotary.positions", rotary.positions, (tokens,), f"one for each row of {name}")
    validate.on_device("rotary.cos_sin", cos_sin, rows.device, name)
    validate.no_gradient(**{"rotary.cos_sin": cos_sin})
