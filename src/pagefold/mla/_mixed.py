"""A step with expanded requests, and any absorbed ones beside them.

Its kernels' count and shapes follow from the lengths. So to a compiled graph it is one operator, which finds the step
by a key that is an input of the graph.
"""

import os
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefold._contract.geometry import Pool
from pagefold._contract.marks import Written
from pagefold._core.cache import Cache
from pagefold._core.plan import Plan as KernelPlan
from pagefold._torch import operator
from pagefold.mla import _absorbed
from pagefold.mla._expanded import Expansion
from pagefold.mla._guard import Guard
from pagefold.mla._layer import Weights
from pagefold.mla._operands import check_out, writing


@dataclass(eq=False, repr=False)
class Mixed:
    tokens: int  # later rows are padding
    expansion: Expansion
    guard: Guard
    absorbed: tuple[KernelPlan, Tensor] | None  # with the rows of q that it takes

    def __post_init__(self) -> None:
        self.guard.keep([*self.expansion.tensors(), *(self.absorbed[1:] if self.absorbed else ())])

    def attend(self, q: Tensor, cache: Cache, weights: Weights, scale: float, out: Tensor, lse: Tensor) -> None:
        self.guard.enter(q, cache._pool)
        with writing(out):
            self.expansion.attend(q, cache, weights, scale, out, lse)
            if self.absorbed is not None:
                plan, rows = self.absorbed
                part = out.new_empty((len(rows), *out.shape[1:]))
                lse[rows] = _absorbed.attend(q[rows], cache, weights, plan, scale, part)
                out[rows] = part
            out[self.tokens :], lse[self.tokens :] = 0, -torch.inf
        self.guard.leave(cache._pool, out, lse)


_steps: weakref.WeakValueDictionary[int, Mixed] = weakref.WeakValueDictionary()


def key_of(step: Mixed) -> Tensor:
    """It keeps the step alive. Its value is random, so that one that was saved names no other process's step."""
    value = int.from_bytes(os.urandom(7))
    key: Any = torch.tensor([value], device="cpu")
    key.step = _steps[value] = step
    return key


class MixedCall(NamedTuple):
    key: Tensor
    q: Tensor
    pool: Pool
    weights: Weights
    scale: float
    out: Written[Tensor]
    lse: Written[Tensor]


def _run(call: MixedCall) -> None:
    key, q, pool, weights, scale, out, lse = call
    if (step := _steps.get(int(key))) is None:
        raise ValueError("plan has expanded requests, and is not this process's: pass a result of mla.plan")
    check_out(out, q, pool, weights)
    step.attend(q, Cache.latent(pool.k[:, :, 0], pool.v.shape[-1], kv_scale=pool.k_scale), weights, scale, out, lse)


trace = operator.define("mla_attend", _run, torch.Tag.cudagraph_unsafe)
