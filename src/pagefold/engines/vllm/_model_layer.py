"""The dense backend inside attention layers that a model has written itself, and which choose or weigh their keys.

Such a layer keeps its projections, norms and RoPE, and the fused kernel with which those end in the cache.
"""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config

import pagefold as pf
from pagefold.engines._tensors import leading
from pagefold.engines.vllm._dense import PagefoldImpl, PagefoldMetadata
from pagefold.engines.vllm._kinds import Kind
from pagefold.engines.vllm._refusals import refuse_settings


class ModelLayerImpl(PagefoldImpl):
    """It reads only a layer's name, its pages and its FP8 scales. `refused` is as for `refuse_settings`."""

    supports_dcp = can_return_lse_for_decode = False
    fp8_names: tuple[str, ...] = ("fp8", "fp8_e4m3")  # that the model's kernel writes as pagefold reads them

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        window: int | None = None,
        *,
        refused: dict[str, object] | None = None,
    ) -> None:
        config = get_current_vllm_config()
        self._dtype = config.model_config.dtype
        readable = "auto", str(self._dtype).removeprefix("torch."), *self.fp8_names
        cause = f"kv_cache_dtype={kv_cache_dtype} (pass one of {', '.join(readable)})"
        refuse_settings(config, {cause: kv_cache_dtype not in readable, **(refused or {})})
        super().__init__(num_heads, head_size, scale, num_kv_heads, None, window, kv_cache_dtype)

    def kind(self, layer: Any) -> Kind:
        heads, dims = (self.num_heads, self.num_kv_heads), (self.head_size, self.head_size)
        return Kind(*heads, dims, self._dtype, self.format or self._dtype, window=self.window)

    def attend(self, layer: Any, query: Tensor, step: PagefoldMetadata, output: Tensor, **choices: Any) -> Tensor:
        """`choices` are `blocks` or `bias`. Returns the step's rows of `output`, by head."""
        q, out = (
            leading(rows.view(-1, self.num_heads, self.head_size), step.num_actual_tokens) for rows in (query, output)
        )
        cache, plan = self._cache(layer, layer.kv_cache), step.plan_of(layer)
        return pf.attention(q, cache, plan, scale=self.scale, out=out, **choices)  # type: ignore[arg-type]
