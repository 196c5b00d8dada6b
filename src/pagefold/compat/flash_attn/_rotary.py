"""Rotary position embedding, as `flash_attn_with_kvcache` applies it to queries and new keys."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pagefold._core import validate
from pagefold._core.validate import FLOAT_DTYPES
from pagefold.compat.flash_attn._limits import Limits


@dataclass(frozen=True)
class Rotary:
    cos: Tensor  # [positions, pairs]: the first 2 * pairs elements of a head turn
    sin: Tensor
    interleaved: bool  # a pair is neighbours; else elements `pairs` apart
    starts: Tensor  # [requests]: the position of each one's first new token
    starts_name: str
    limits: Limits

    def __post_init__(self) -> None:
        for name, value in (("rotary_cos", self.cos), ("rotary_sin", self.sin)):
            validate.tensor(name, value, FLOAT_DTYPES, ("positions", "rotary_dim / 2"))
            validate.on_device(name, value, self.starts.device, "q")
            validate.no_gradient(**{name: value})
        validate.shape("rotary_sin", self.sin, self.cos.shape, "to match rotary_cos")
        validate.flag("rotary_interleaved", self.interleaved)

    def turned(self, rows: Tensor, offsets: Tensor, advancing: bool) -> Tensor:
        """A copy of `rows [tokens, heads, dim]`. Unless `advancing`, all of a request's tokens stand at its start."""
        (positions, pairs), dim = self.cos.shape, rows.shape[2]
        if not positions or 2 * pairs > dim:
            raise ValueError(
                f"rotary_cos has shape {[positions, pairs]}: pass at least one row, and at most {dim // 2} columns "
                f"for heads of {dim}"
            )
        if not len(self.starts):
            return rows
        counts = offsets.diff()
        room = positions - (counts if advancing else counts.clamp(max=1))
        self.limits.require(self.starts_name, self.starts, room, "the room that its tokens leave in rotary_cos")
        token = torch.arange(len(rows), dtype=offsets.dtype, device=rows.device)
        request = torch.searchsorted(offsets[1:-1].contiguous(), token, right=True)
        position = self.starts[request] + (token - offsets[request] if advancing else 0)
        position = position.clamp(0, positions - 1)  # of padding rows, and of requests that a GPU has yet to refuse
        cos, sin = (each[position, None].float() for each in (self.cos, self.sin))

        first, second = (
            (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
            if self.interleaved
            else (slice(pairs), slice(pairs, 2 * pairs))
        )
        x, y, result = rows[..., first], rows[..., second], rows.clone()
        result[..., first], result[..., second] = x * cos - y * sin, x * sin + y * cos
        return result
