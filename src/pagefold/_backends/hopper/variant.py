"""Which geometries the kernels serve, and the constants that they are compiled with."""

import functools
from typing import NamedTuple

import torch

from pagefold._backends.interface import Capacity, Geometry, Hints

BOX_KEYS = 16
SHARED_BYTES = 227 * 1024
WORKSPACE_BYTES_PER_TOKEN = 112
SEGMENT_KEYS = 2048  # the shortest run of keys that an invariant plan sums by itself

_HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
_FP8_HEAD_SIZES = ((128, 128), (256, 256))
_LATENT_HEADS = 256
_DECODE_ROWS, _PREFILL_ROWS, _LATENT_ROWS = 16, 128, 64
_FORMATS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def _has_prefill(geometry: Geometry) -> bool:
    """Shared memory has no room to widen larger FP8 heads."""
    return geometry.kv_dtype.itemsize == 2 or geometry.key_dim == 128


def declines(geometry: Geometry, capacity: Capacity, hints: Hints, processors: int) -> str | None:
    fp8, group = geometry.kv_dtype.itemsize == 1, geometry.heads // geometry.kv_heads
    sizes, rows = _FP8_HEAD_SIZES if fp8 else _HEAD_SIZES, _PREFILL_ROWS if _has_prefill(geometry) else _DECODE_ROWS
    if geometry.latent:
        return declines_latent(geometry)
    if reason := _declines_dtype(geometry.q_dtype):
        return reason
    if (geometry.key_dim, geometry.value_dim) not in sizes:
        served = ", ".join(f"{key}/{value}" for key, value in sizes)
        return f"head sizes {geometry.key_dim}/{geometry.value_dim}: with {geometry.kv_dtype} it has {served}"
    if group > rows:
        return f"{group} query heads for each KV head: a tile has {rows} rows"
    if geometry.kv_heads > processors:
        return f"{geometry.kv_heads} KV heads: each needs one of the {processors} processors"
    if rows == _DECODE_ROWS and hints.invariant:
        return "for such FP8 heads it has only decode tiles, which are not invariant"
    if rows == _DECODE_ROWS and hints.likely_query_len(capacity) * group > rows:
        return f"for such FP8 heads it has only decode tiles, for max_query_len up to {rows // group}"
    return None


def _declines_dtype(dtype: torch.dtype) -> str | None:
    return None if dtype in _FORMATS else f"q is {dtype}: these kernels multiply float16 and bfloat16"


def declines_latent(geometry: Geometry) -> str | None:
    if reason := _declines_dtype(geometry.q_dtype):
        return reason
    if (geometry.key_dim, geometry.value_dim) not in ((576, 512), (512, 512)):
        return f"a latent of {geometry.key_dim}/{geometry.value_dim}: it has 576/512 and 512/512"
    if geometry.heads > _LATENT_HEADS:
        return f"{geometry.heads} heads: over a latent cache it has up to {_LATENT_HEADS}"
    return None


def head_runs(geometry: Geometry) -> int:
    """Over a latent cache, each run of as many query heads as a tile has rows counts as a KV head."""
    return -(-geometry.heads // _LATENT_ROWS)


class Variant(NamedTuple):
    """What a kernel is compiled for. No length is among it."""

    geometry: Geometry
    processors: int
    softcap: bool = False
    invariant: bool = False

    def header(self) -> str:
        """`model.h`."""
        geometry = self.geometry
        integers = {
            "kHeads": geometry.heads,
            "kKvHeads": head_runs(geometry) if geometry.latent else geometry.kv_heads,
            "kKeyDim": geometry.key_dim,
            "kValueDim": geometry.value_dim,
            "kPageSize": geometry.page_size or 0,
            "kProcessors": self.processors,
            "kSharedBytes": SHARED_BYTES,
            "kWorkspaceBytes": workspace_bytes(geometry, self.processors, self.invariant),
            "kWorkspaceBytesPerToken": WORKSPACE_BYTES_PER_TOKEN,
            "kSegmentKeys": SEGMENT_KEYS,
        }
        return (
            "".join(f"constexpr int {name} = {value};\n" for name, value in integers.items())
            + f"constexpr bool kSoftcap = {str(self.softcap).lower()};\n"
            + f"constexpr bool kInvariant = {str(self.invariant).lower()};\n"
            + f"constexpr bool kLatent = {str(geometry.latent).lower()};\n"
            + f"constexpr Format kFormat = Format::{_FORMATS[geometry.q_dtype]};\n"
            + f"constexpr Format kKvFormat = Format::{_FORMATS[geometry.kv_dtype]};\n"
        )


@functools.cache
def workspace_bytes(geometry: Geometry, processors: int, invariant: bool) -> int:
    """Room for `Workspace` of records.cuh, which asserts that it fits."""
    prefill_rows = 4 * _PREFILL_ROWS if _has_prefill(geometry) else 2
    rows = 2 * _LATENT_ROWS + 2 + head_runs(geometry) if geometry.latent else 2 * _DECODE_ROWS + prefill_rows
    if invariant:  # 3 slots and a stack of 5; a latent's slot has its tops and totals twice
        rows = 8 * (_LATENT_ROWS + 1 if geometry.latent else _PREFILL_ROWS) + 1 + (geometry.heads + 64) // processors
    records = 2048 + 116 * -(-_PREFILL_ROWS // geometry.heads)
    return processors * (rows * (geometry.value_dim + 8) * 4 + 8 * -(-records // 8))
