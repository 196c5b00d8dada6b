"""One tile of a sliced request: what a kernel for it takes, and pagefold's own kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from pagefold._core import validate
from pagefold._core.attention import attention
from pagefold._core.batch import Batch
from pagefold._core.cache import Cache
from pagefold._core.mask import Mask
from pagefold._core.parts import Part
from pagefold._core.plan import Plan, plan
from pagefold._core.validate import FLOAT_DTYPES

Kernel = Callable[[Tensor, Tensor, Tensor, bool, float], Part]


def check_tile(q: Tensor, k: Tensor, v: Tensor) -> None:
    validate.tensor("q", q, FLOAT_DTYPES, ("queries", "heads", "dim"))
    validate.tensor("k", k, (q.dtype,), ("keys", "kv_heads", "dim"))
    validate.tensor("v", v, (q.dtype,), ("keys", "kv_heads", "v_dim"))
    validate.shape("k", k, (*k.shape[:2], q.shape[2]), "with the head size of q")
    validate.shape("v", v, (*k.shape[:2], v.shape[2]), "with the keys and heads of k")
    for name, value in (("q", q), ("k", k), ("v", v)):
        if 0 in value.shape[1:]:
            raise ValueError(f"{name} has shape {list(value.shape)}: pass no empty axis but the first")
        validate.on_device(name, value, q.device, "q")
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"q has {q.shape[1]} heads: pass a multiple of the {k.shape[1]} heads of k")
    validate.no_gradient(q=q, k=k, v=v)


class NativeKernel:
    """For the tiles of one request. Tiles of one shape share a plan."""

    def __init__(self) -> None:
        self._plans: dict[tuple[int, int, bool], Plan] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Part:
        cache = Cache(validate.with_unit_stride(k), validate.with_unit_stride(v))
        queries, keys, _ = shape = len(q), len(k), causal
        if shape not in self._plans:
            # Made on the device, since a copy from the host would wait for it.
            batch = Batch(torch.arange(2, device=q.device) * queries, torch.full((1,), keys, device=q.device))
            self._plans[shape] = plan(q, cache, batch, Mask(causal), max_query_len=queries, max_seq_len=keys)
        return attention(q, cache, self._plans[shape], scale=scale, return_lse=True)
