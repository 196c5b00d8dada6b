"""vLLM's MLA prefill backend contract: ragged attention over keys and values that vLLM has expanded."""

from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

import pagefold as pf
from pagefold._backends import dispatch
from pagefold._contract.limits import MAX_KEY_DIM, MAX_VALUE_DIM
from pagefold._core import validate


class _Standalone:
    """Stands for vLLM's base class where vLLM is not installed, with what a caller of the two `run` methods needs."""

    def __init__(
        self,
        num_heads: int,
        scale: float,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        vllm_config: Any,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        vars(self).update(self._arguments)

    def clone(self) -> Any:
        return type(self)(**self._arguments)

    def supports_quant_output(self, quant_key: Any) -> bool:
        return False


try:
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend as _Base
except ModuleNotFoundError as error:
    if error.name != "vllm":
        raise
    _Base = _Standalone


class MLAPrefillBackend(_Base):
    """Give its path to vLLM's `register_mla_prefill_backend`. The names of all arguments are vLLM's.

    `q` is `[queries, heads, dim]`, `k` is `[keys, heads, dim]` and `v` is `[keys, heads, v_dim]`, with any strides.
    An LSE is float32 `[heads, queries]`, a natural log. A request without keys gives 0 and -inf.
    """

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    _prefill_metadata: Any = None
    _plans: dict[Hashable, pf.Plan]  # for all layers of a step

    @staticmethod
    def get_name() -> str:
        return "PAGEFOLD"

    @classmethod
    def supports_mla_dimensions(cls, mla_dimensions: Any) -> bool:
        key_dim = mla_dimensions.qk_nope_head_dim + mla_dimensions.qk_rope_head_dim
        return key_dim <= MAX_KEY_DIM and mla_dimensions.v_head_dim <= MAX_VALUE_DIM

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        self._prefill_metadata, self._plans = prefill_metadata, {}

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Causal attention among each request's new tokens."""
        if output_scale is not None:
            raise ValueError("output_scale is given but supports_quant_output is false: quantise the result afterwards")
        if self._prefill_metadata is None:
            raise ValueError("there is no prefill_metadata: call prepare_metadata at each step")
        cache, offsets = _cache_of(k, v), self._prefill_metadata.query_start_loc
        plan = self._step_plan(q, cache, offsets, offsets, causal=True)
        return self._attend(q, cache, plan, out, bool(return_softmax_lse))

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Unmasked attention to a chunk of cached keys."""
        cache, context = _cache_of(k, v), getattr(self._prefill_metadata, "chunked_context", None)
        # On a GPU a plan holds scratch memory, and a long context has many chunks.
        keep = k.is_cpu and context is not None and any(chunk is each for each in context.chunks)
        plan = (self._step_plan if keep else _plan)(q, cache, chunk.query_start_loc, chunk.cu_seq_lens, causal=False)
        return self._attend(q, cache, plan, out, True)

    def _step_plan(
        self, q: Tensor, cache: pf.Cache, query_offsets: Tensor, key_offsets: Tensor, *, causal: bool
    ) -> pf.Plan:
        validate.tensor("q", q, validate.FLOAT_DTYPES)
        offsets = WeakIdRef(query_offsets), WeakIdRef(key_offsets)
        key = offsets, causal, q.shape, q.dtype, cache.k.shape[1:], cache.v.shape[1:]
        if key not in self._plans:
            self._plans[key] = _plan(q, cache, query_offsets, key_offsets, causal=causal)
        return self._plans[key]

    def _attend(self, q: Tensor, cache: pf.Cache, plan: pf.Plan, out: Tensor | None, return_lse: bool) -> Any:
        if not return_lse:
            return pf.attention(q, cache, plan, scale=self.scale, out=out)
        out, lse = pf.attention(q, cache, plan, scale=self.scale, out=out, return_lse=True)
        return out, lse.T.contiguous()


def _cache_of(k: Tensor, v: Tensor) -> pf.Cache:
    for name, side in (("k", k), ("v", v)):
        validate.tensor(name, side, validate.FLOAT_DTYPES, ("keys", "heads", "dim"))
    return pf.Cache(validate.with_unit_stride(k), validate.with_unit_stride(v))


def _plan(q: Tensor, cache: pf.Cache, query_offsets: Tensor, key_offsets: Tensor, *, causal: bool) -> pf.Plan:
    if dispatch.checks_values(key_offsets.device) and key_offsets[:1].any():
        raise ValueError(f"the keys' offsets are {key_offsets}: start them at 0")
    return pf.plan(q, cache, pf.Batch(query_offsets, key_offsets.diff()), pf.Mask(causal))
