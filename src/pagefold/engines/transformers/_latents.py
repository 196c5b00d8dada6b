"""MLA layers, whose latents are attended to without expanding them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pagefold.engines.transformers._lazy import Lazy, made

Weights = tuple[Tensor, Tensor]


class Latents:
    """What a layer's `expand_kv` was given."""

    def __init__(self, expand: Callable[..., tuple[Tensor, Tensor]], latents: Any, rotated: Any) -> None:
        self.expand, self.latents, self.rotated = expand, latents, rotated
        self.expanded: tuple[Tensor, Tensor] | None = None


class Expanded(Lazy):
    """The keys or the values that `expand_kv` returns."""

    def __init__(self, of: Latents, number: int, heads: int, dim: int) -> None:
        self.of, self.number, (rows, _, columns, _) = of, number, of.latents.shape
        self.shape, self.dtype, self.device = (
            torch.Size([rows, heads, columns, dim]),
            of.latents.dtype,
            of.latents.device,
        )

    def _make(self) -> Tensor:
        if self.of.expanded is None:
            self.of.expanded = self.of.expand(made(self.of.latents), made(self.of.rotated))
        return self.of.expanded[self.number]

    def tensor(self) -> Tensor:
        return self._make()


def keep_latents(module: Any, latents: Any, rotated: Any) -> tuple[Expanded, Expanded]:
    """Stands for an MLA layer's `expand_kv`."""
    of = Latents(lambda *both: type(module).expand_kv(module, *both), latents, rotated)
    key_dim, heads = module.qk_nope_head_dim + rotated.shape[3], module.num_heads
    return Expanded(of, 0, heads, key_dim), Expanded(of, 1, heads, module.v_head_dim)


def latents_of(key: Any, value: Any) -> Latents | None:
    """None unless these are just as `expand_kv` returned them."""
    paired = isinstance(key, Expanded) and isinstance(value, Expanded) and key.of is value.of
    return key.of if paired and (key.number, value.number) == (0, 1) and key.of.expanded is None else None


def up_projections(module: Any, dtype: torch.dtype, device: torch.device) -> Weights | None:
    """An MLA layer's, as `mla.attention` takes them. None if they have a bias, which it cannot add."""
    linear, rank = module.kv_b_proj, module.kv_lora_rank
    hooked = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
    if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and linear.bias is None and not hooked:
        weight = linear.weight
    else:  # quantised, adapted or offloaded: its matrix is what it makes of the identity, less what it makes of zero
        if torch.compiler.is_compiling():
            return None
        images = linear(torch.eye(rank + 1, rank, dtype=dtype, device=device))
        if images[-1].any():
            return None
        weight = images[:-1].T
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    key_up, value_up = weight.to(dtype).unflatten(0, (-1, sum(widths))).split(widths, 1)
    return key_up, value_up


def absorbed(q: Tensor, weights: Weights, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """`q` is `[..., heads, dim]`. `attend` gets it in the latents' space, and answers in that."""
    plain = weights[0].shape[1]
    q = torch.cat([torch.einsum("...hd,hdr->...hr", q[..., :plain], weights[0]), q[..., plain:]], -1)
    return torch.einsum("...hr,hdr->...hd", attend(q), weights[1])
