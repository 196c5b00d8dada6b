"""vLLM's MLA prefill backend contract: ragged attention over keys and values that vLLM has expanded."""

from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._backends import dispatch
from pagefold._contract.limits import MAX_KEY_DIM, MAX_VALUE_DIM
from pagefold._core import validate
from pagefold._core.attention import Repeat
from pagefold._torch.tracing import traced

_CAUSAL, _UNMASKED = pf.Mask(), pf.Mask(causal=False)


class _Requests(NamedTuple):
    query_offsets: Tensor
    key_offsets: Tensor
    mask: pf.Mask

    def plan(self, q: Tensor, cache: pf.Cache) -> pf.Plan:
        if dispatch.checks_values(self.key_offsets.device) and self.key_offsets[:1].any():
            raise ValueError(f"the keys' offsets are {self.key_offsets}: start them at 0")
        return pf.plan(q, cache, pf.Batch(self.query_offsets, self.key_offsets.diff()), self.mask)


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
    An LSE is float32 `[heads, queries]`, a natural log, in a transposed view. A request without keys gives 0 and -inf.
    """

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    _prefill_metadata: Any = None
    _repeats: dict[Hashable, tuple[Repeat, _Requests]]  # for a step's later layers, by the ids of the tensors held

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
        self._prefill_metadata, self._repeats = prefill_metadata, {}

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
        offsets = self._prefill_metadata.query_start_loc
        return self._attend(q, k, v, out, _Requests(offsets, offsets, _CAUSAL), bool(return_softmax_lse))

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Unmasked attention to a chunk of cached keys."""
        chunks = getattr(getattr(self._prefill_metadata, "chunked_context", None), "chunks", [])
        # On a GPU a plan is large, and a long context has many chunks.
        keep = any(chunk is each for each in (chunks[:1] if getattr(k, "is_cuda", False) else chunks))
        return self._attend(q, k, v, out, _Requests(chunk.query_start_loc, chunk.cu_seq_lens, _UNMASKED), True, keep)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, out: Any, requests: _Requests, return_lse: bool, keep: bool = True
    ) -> Any:
        key = id(requests.query_offsets), id(requests.key_offsets), requests.mask.causal, return_lse
        if keep and (known := self._repeats.get(key)) and known[0].takes(q, k, v, out):
            result = known[0](q, k, v, out)
        else:
            cache = _cache_of(k, v)
            plan = requests.plan(q, cache)
            result = pf.attention(q, cache, plan, scale=self.scale, out=out, return_lse=return_lse)  # type: ignore[call-overload]
            if keep and not traced(q, k, v, q if out is None else out):
                self._repeats[key] = Repeat(q, cache, plan, self.scale, out, return_lse), requests
        return (result[0], result[1].T) if return_lse else result


def _cache_of(k: Tensor, v: Tensor) -> pf.Cache:
    for name, side in (("k", k), ("v", v)):
        validate.tensor(name, side, validate.FLOAT_DTYPES, ("keys", "heads", "dim"))
    return pf.Cache(validate.with_unit_stride(k), validate.with_unit_stride(v))
