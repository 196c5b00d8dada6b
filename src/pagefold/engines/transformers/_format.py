"""`enable`'s `cache_format`: what it asks of a model, and of the keys and values that the model makes."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from pagefold._contract.formats import Coding
from pagefold._core.sides import codings_of

ATTRIBUTE = "_pagefold_cache_format"  # of the decoder. On its config, `save_pretrained` would write it


class Format(NamedTuple):
    given: Any  # as `Cache.zeros` takes it
    k: Coding
    v: Coding

    @classmethod
    def of(cls, given: Any) -> "Format":
        k, v = codings_of(given, "cache_format")
        sides = tuple(each.name if each.token_scales else each.dtype for each in (k, v))
        return cls(sides[0] if k == v else sides, k, v)  # spelled one way, so that equal formats compare equal

    def check_widths(self, key_dim: int, value_dim: int) -> None:
        for coding, dim in (self.k, key_dim), (self.v, value_dim):
            if coding.scale_group and dim % coding.scale_group:
                raise ValueError(
                    f"cache_format={self!r}, but {coding} takes heads of a multiple of {coding.scale_group} elements "
                    f"and the model's have {dim}: pass 'int8_per_token' or 'fp8_per_token'"
                )

    def cast(self, states: Tensor) -> Tensor:
        """Queries and new tokens have the dtype of a side that is not quantised."""
        plain = self.v if self.k.is_quantised else self.k
        return states if plain.is_quantised else states.to(plain.dtype)

    def peaks(self, k: Tensor, v: Tensor) -> list[tuple[str, float, Tensor]]:
        """For each side with a head's scale, which stays 1: the largest magnitude that it holds, and that it got."""
        return [
            (name, torch.finfo(coding.token_scales or coding.dtype).max * (coding.largest or 1), new.abs().amax())
            for name, coding, new in (("keys", self.k, k), ("values", self.v, v))
            if coding.has_head_scale and len(new)
        ]

    def check_peaks(self, peaks: list[tuple[str, float, Tensor]]) -> None:
        """Once a step, since it waits for the device."""
        sizes = torch.stack([size.to(peaks[0][2].device) for _, _, size in peaks]).tolist() if peaks else []
        for (name, limit, _), size in zip(peaks, sizes, strict=True):
            if size > limit:
                raise ValueError(
                    f"cache_format={self!r} would clip the model's {name} from {size:.0f} to {limit:.0f}: "
                    "pass 'int8_per_token' or 'fp8_per_token', whose scales follow each token"
                )

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"cache_format={self!r} needs pages, but {reason}: call enable(model) without a cache_format")

    def __repr__(self) -> str:
        return repr(self.given)


def format_of(decoder: Any) -> Format | None:
    return getattr(decoder, ATTRIBUTE, None)


def refuse_batching(decoder: Any) -> None:
    if format := format_of(decoder):
        raise ValueError(
            f"cache_format={format!r}, but generate_batch reads pages that transformers allocates in the model's "
            "dtype: use generate, or call enable(model) without a cache_format"
        )
