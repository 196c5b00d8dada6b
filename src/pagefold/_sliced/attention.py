"""A long request as tiles for a kernel with a size limit."""

from collections.abc import Callable
from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from pagefold import tile_kernels
from pagefold._core import validate
from pagefold._core.parts import Part, RunningMerge, has_backend, merge_into
from pagefold._core.validate import FLOAT_DTYPES
from pagefold._sliced.slicing import Slicing
from pagefold._sliced.tile import Kernel, NativeKernel, check_tile
from pagefold._torch import tracing

# On a GPU, a pass over the float32 running result after every tile would cost an eighth of the tile's own time.
_GPU_PARTS_PER_MERGE = 4


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


@overload
def sliced_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = ...,
    slicing: Slicing | None = ...,
    kernel: Kernel | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def sliced_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = ...,
    slicing: Slicing | None = ...,
    kernel: Kernel | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@tracing.outside_graphs
def sliced_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    slicing: Slicing | None = None,
    kernel: Kernel | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention for one request with a cached prefix, on any device, in memory that the prefix does not set.

    Args:
        q: `[new, heads, dim]`.
        k: `[cached + new, kv_heads, dim]`.
        v: `[cached + new, kv_heads, v_dim]`.
        scale: The default is `dim ** -0.5`.
        slicing: The default is `Slicing.from_env()`. A request that it does not slice is one call of `kernel`.
        kernel: `kernel(q, k, v, causal, scale) -> (out, lse)`, as `pagefold.tile_kernels` describes. The default is
            `native` where pagefold has a back end, and `sdpa` elsewhere.
        return_lse: Return `(out, lse)`. The LSE is float32 `[new, heads]`, a natural log.

    Returns:
        `[new, heads, v_dim]` in the dtype of `q`.
    """
    check_tile(q, k, v)
    if len(k) < len(q):
        raise ValueError(f"k has {len(k)} rows but q has {len(q)}: pass the cached keys and then the new tokens' own")
    scale = q.shape[2] ** -0.5 if scale is None else validate.real("scale", scale)
    slicing = Slicing.from_env() if slicing is None else slicing
    validate.instance("slicing", slicing, Slicing)
    validate.flag("return_lse", return_lse)
    if kernel is None:
        kernel = tile_kernels.native if has_backend(q.device) else tile_kernels.sdpa
    elif not callable(kernel):
        raise TypeError(f"kernel={kernel!r}: pass a function (q, k, v, causal, scale) -> (out, lse), or None")
    own = kernel is tile_kernels.native
    call = NativeKernel() if own else _checked(kernel)

    def run(tile: _Tile) -> Part:
        return call(q[tile.queries], k[tile.keys], v[tile.keys], tile.causal, scale)

    new, cached, shape = len(q), len(k) - len(q), (*q.shape[:2], v.shape[2])
    if not new or 0 < slicing.threshold < max(new, cached):
        result = _attend_by_tiles(run, slicing, cached, q.new_empty(shape))
    else:
        result = run(_Tile(slice(None), slice(None), True))
        if not own:  # gives it the dtype of q, and zeros in empty rows
            result = merge_into(q.new_empty(shape), [result])
    return result if return_lse else result[0]


def _cuts(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _attend_by_tiles(run: Callable[[_Tile], Part], slicing: Slicing, cached: int, out: Tensor) -> Part:
    """Each row's tiles combine into a float32 running result, and the last of them into `out`."""
    running, lse = torch.empty_like(out, dtype=torch.float32), out.new_empty(out.shape[:2], dtype=torch.float32)

    def combine(tiles: list[_Tile], so_far: list[Part], target: Tensor) -> None:
        rows = tiles[0].queries
        merged, first = RunningMerge(running[rows], so_far), 0
        end, step = (_GPU_PARTS_PER_MERGE - len(so_far), _GPU_PARTS_PER_MERGE - 1) if out.is_cuda else (1, 1)
        while end < len(tiles):
            merged.add(_distinct([*map(run, tiles[first:end])]))
            first, end = end, end + step
        _, lse[rows] = merge_into(target[rows], merged.parts() + _distinct([*map(run, tiles[first:])]))

    def over_cached_keys(rows: slice) -> list[_Tile]:
        return [_Tile(rows, keys, False) for keys in _cuts(0, cached, slicing.kv_chunk)]

    context_rows, causal_rows = (_cuts(0, len(out), size) for size in (slicing.q_chunk, slicing.causal_chunk))
    context_first = cached and context_rows != causal_rows
    for rows in context_rows if context_first else []:
        combine(over_cached_keys(rows), [], running)
    for rows in causal_rows:
        columns = _cuts(cached, cached + rows.stop, slicing.causal_chunk)
        tiles = [_Tile(rows, keys, causal=keys == columns[-1]) for keys in columns]
        if context_first:
            combine(tiles, [(running[rows], lse[rows])], out)
        else:
            combine(over_cached_keys(rows) + tiles, [], out)
    return out, lse


def _distinct(parts: list[Part]) -> list[Part]:
    if len(parts) > 1 and len({out.data_ptr() for out, _ in parts}) < len(parts):
        raise ValueError("kernel returned the same out for two tiles, which are merged together: return new tensors")
    return parts


def _checked(kernel: Kernel) -> Kernel:
    """Another's kernel, with its result checked and brought to the dtypes of `merge_into`."""

    def call(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Part:
        result = kernel(q, k, v, causal, scale)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"kernel returned a {type(result).__name__} that is no pair: return (out, lse)")
        out, lse = result
        for name, value, shape, axes in (
            ("kernel's out", out, (*q.shape[:2], v.shape[2]), "[queries, heads, v_dim]"),
            ("kernel's lse", lse, q.shape[:2], "[queries, heads]"),
        ):
            validate.tensor(name, value, (*FLOAT_DTYPES, torch.float64))
            validate.shape(name, value, shape, f"which is {axes}")
            validate.on_device(name, value, q.device, "q")
        # The LSE is copied, since `_distinct` does not notice a kernel that reuses its memory.
        return out if out.dtype == q.dtype else out.float(), lse.to(torch.float32, copy=True)

    return call
