"""4k new tokens after a long cached prefix: what slicing costs, and whether memory depends on the prefix."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import pagefold as pf
from pagefold._tools.bench.check import TOLERANCE
from pagefold._tools.bench.contest import Contest, Suite
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.workload import Work

_NEW, _PREFIXES = 4096, (12 * 1024, 120 * 1024)
_DIM, _RANK, _ROPE, _PAGE_SIZE = 128, 512, 64, 64


class Sliced(NamedTuple):
    """`sliced_attention` at its defaults."""

    name: str
    new: int
    cached: int
    heads: int
    kv_heads: int

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        draw = _normal(dtype, device)
        q = draw(self.new, self.heads, _DIM)
        k, v = draw(2, self.cached + self.new, self.kv_heads, _DIM)

        def exact(token: int) -> Tensor:
            keys, values = (side[: self.cached + token + 1].transpose(0, 1).float() for side in (k, v))
            scores = q[token].unflatten(0, (self.kv_heads, -1)).float() @ keys.mT * _DIM**-0.5
            return (scores.softmax(-1) @ values).flatten(0, 1)

        run = functools.partial(pf.sliced_attention, q, k, v)
        work = Work(2 * (q.nbytes + k.nbytes), 4 * _DIM * self.heads * _pairs(self.new, self.cached))
        return Contest(work, Call(lambda _: run(slicing=pf.Slicing())), _error(exact, self.new), TOLERANCE[dtype], run)


class Mla(NamedTuple):
    """A layer of DeepSeek-V3's widths through `pagefold.mla`, its up-projections included."""

    name: str
    new: int
    cached: int
    heads: int

    def contest(self, dtype: torch.dtype, device: torch.device) -> Contest:
        draw, keys, scale = _normal(dtype, device), self.cached + self.new, (_DIM + _ROPE) ** -0.5
        q, pool = draw(self.new, self.heads, _DIM + _ROPE), draw(-(-keys // _PAGE_SIZE), _PAGE_SIZE, _RANK + _ROPE)
        weights = key_up, value_up = (draw(self.heads, 2 * _DIM, _RANK) * _RANK**-0.5).split(_DIM, 1)
        table = draw(len(pool)).argsort()
        cache = pf.Cache.latent(pool, _RANK)
        batch = pf.Batch(table.new_tensor([0, self.new]), table.new_tensor([keys]), table[None])
        plan = pf.mla.plan(q, cache, weights, batch)

        def exact(token: int) -> Tensor:
            latents, query = pool[table].flatten(0, 1)[: self.cached + token + 1].float(), q[token, :, None].float()
            absorbed = torch.cat([query[..., :_DIM] @ key_up.float(), query[..., _DIM:]], -1)
            return ((absorbed @ latents.T * scale).softmax(-1) @ latents[:, :_RANK] @ value_up.float().mT)[:, 0]

        products = (2 * _DIM + _ROPE) * _pairs(self.new, self.cached) + 2 * _DIM * _RANK * keys
        ours = Call(lambda _: pf.mla.attention(q, cache, weights, plan, scale=scale))
        work = Work(pool.nbytes + q.nbytes + q[..., :_DIM].nbytes, 2 * self.heads * products)
        return Contest(work, ours, _error(exact, self.new), TOLERANCE[dtype], None)


def _normal(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=dtype, device=device)


def _pairs(new: int, cached: int) -> int:
    return new * cached + new * (new + 1) // 2


def _error(exact: Callable[[int], Tensor], new: int) -> Callable[[Tensor], float]:
    """The worst relative error of any head of the first, the middle and the last token."""
    tokens = [0, new // 2, new - 1]
    expected = torch.stack([exact(token) for token in tokens])

    def error(out: Tensor) -> float:
        worst = ((out[tokens] - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        return float(worst) if out.isfinite().all() else math.inf

    return error


def _rows(device: torch.device) -> list[Sliced | Mla]:
    """Time is proportional to heads, so a CPU gets few."""
    heads, kv_heads, mla_heads = (32, 8, 128) if device.type == "cuda" else (2, 1, 2)
    return [
        *(Sliced(f"sliced-{cached // 1024}k", _NEW, cached, heads, kv_heads) for cached in _PREFIXES),
        *(Mla(f"mla-{cached // 1024}k", _NEW, cached, mla_heads) for cached in _PREFIXES),
    ]


def _declines(path: str, row: Sliced | Mla, dtype: torch.dtype) -> str | None:
    return None if isinstance(row, Sliced) else "the row is no call of sliced_attention"


def _peer(name: str, device_type: str, distribution: str, **options: object) -> Peer:
    def prepare(path: str, run: Callable[..., Tensor]) -> Call:
        return Call(lambda _: run(**options))

    return Peer(name, device_type, None, distribution, (distribution,), (name,), _declines, prepare)


SUITE = Suite(
    _rows,
    [
        peer
        for device_type in ("cpu", "cuda")
        for peer in (
            _peer("unsliced", device_type, "pagefold", slicing=pf.Slicing(threshold=0)),
            _peer("sliced-sdpa", device_type, "torch", slicing=pf.Slicing(), kernel=pf.tile_kernels.sdpa),
        )
    ],
    [torch.bfloat16, torch.float16, torch.float32],
)
