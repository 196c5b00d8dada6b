"""A step with expanded requests, and any absorbed ones beside them.

Its kernels' count and shapes follow from the lengths. So to a compiled graph it is one operator, which finds the step
by a key that is an input of the graph.
"""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pagefold import _ops
from pagefold._backends import dispatch
from pagefold._cache import Cache
from pagefold._overlap import require_separate
from pagefold._placement import cut
from pagefold._plan import Plan as KernelPlan
from pagefold.mla import _absorbed
from pagefold.mla._expanded import Expansion
from pagefold.mla._layer import Weights


@dataclass(eq=False, repr=False)
class Mixed:
    tokens: int  # later rows are padding
    expansion: Expansion
    whole: KernelPlan | None  # of all requests, to check the pages of the expanded ones
    absorbed: tuple[KernelPlan, Tensor] | None  # with the rows of q that it takes

    def attend(self, q: Tensor, cache: Cache, weights: Weights, scale: float, out: Tensor, lse: Tensor) -> None:
        if self.whole is not None and dispatch.checks_values(q.device):
            dispatch.check_reads(self.whole._schedule, len(q), cache._pool)
        self.expansion.attend(q, cache, weights, scale, out, lse)
        if self.absorbed is not None:
            plan, rows = self.absorbed
            part = out.new_empty((len(rows), *out.shape[1:]))
            lse[rows] = _absorbed.attend(q[rows], cache, weights, plan, scale, part)
            out[rows] = part
        out[self.tokens :], lse[self.tokens :] = 0, -torch.inf


_steps: weakref.WeakValueDictionary[int, Mixed] = weakref.WeakValueDictionary()


def key_of(step: Mixed) -> Tensor:
    """It keeps the step alive. Its value is random, so that one that was saved names no other process's step."""
    value = int.from_bytes(os.urandom(7))
    key: Any = torch.tensor([value], device="cpu")
    key.step = _steps[value] = step
    return key


def trace(
    key: Tensor | None, q: Tensor, cache: Cache, weights: Weights, scale: float, out: Tensor, lse: Tensor
) -> None:
    torch.ops.pagefold.mla_attend(key, q, *weights, scale, *_ops.cache_arguments(cache), out, (), lse)


@_ops.operator(
    "mla_attend",
    f"Tensor key, Tensor q, Tensor key_up, Tensor value_up, float scale, {_ops.CACHE}, {_ops.RESULTS}",
    torch.Tag.cudagraph_unsafe,
)
def _attend(key: Tensor, q: Tensor, key_up: Tensor, value_up: Tensor, scale: float, *rest: Any) -> None:
    *cache_arguments, out_memory, out_view, lse = rest
    step, pool, out = _steps.get(int(key)), _ops.pool_of(*cache_arguments), cut(out_memory, out_view)
    if step is None:
        raise ValueError("plan has expanded requests, and its original is gone: pass a result of mla.plan, not a copy")
    require_separate("out", out, {"q": q, "cache": pool.k, "weights[0]": key_up, "weights[1]": value_up})
    cache = Cache.latent(pool.k[:, :, 0], pool.v.shape[-1], kv_scale=pool.k_scale)
    step.attend(q, cache, (key_up, value_up), scale, out, lse)
