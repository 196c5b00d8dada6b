"""What both backends do with the pages that vLLM allocates."""

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import MultipleOf

import pagefold as pf
from pagefold._core.validate import FLOAT_DTYPES
from pagefold.engines.vllm._refusals import REMEDY

# vLLM allocates these as uint8.
FP8_BY_NAME = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class PageSupport:
    """The part of a backend's declaration that concerns its cache."""

    supported_dtypes: ClassVar = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_BY_NAME]
    supports_batch_invariance = staticmethod(lambda: True)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # any size would do, but vLLM aligns hybrid models' pages to this, as Hopper likes them

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"kv_cache_dtype={kv_cache_dtype} is neither FP8 nor the model's {dtype}"
        return None

    @classmethod
    def validate_configuration(cls, *arguments: Any, **needs: Any) -> list[str]:
        """vLLM quotes the reasons in its error, which has no remedy of its own."""
        reasons = super().validate_configuration(*arguments, **needs)  # type: ignore[misc]
        return reasons and [*reasons, f"change the setting, or {REMEDY}"]


class CacheView:
    """A layer's `Cache`, kept only while vLLM keeps its tensor, which it frees after measuring its memory."""

    def __init__(self) -> None:
        self.forget()

    def forget(self, *_: object) -> None:
        self._kept: tuple[weakref.ref[Tensor], pf.Cache] | None = None

    def of(self, pages: Tensor) -> pf.Cache | None:
        return self._kept[1] if self._kept and self._kept[0]() is pages else None

    def keep(self, pages: Tensor, cache: pf.Cache) -> pf.Cache:
        self._kept = weakref.ref(pages, self.forget), cache
        return cache
