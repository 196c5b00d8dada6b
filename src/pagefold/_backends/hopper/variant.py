"""Which geometries the kernels serve, and the constants that they are compiled with."""

import functools
from typing import NamedTuple

import torch

from pagefold._backends import spans
from pagefold._backends.faults import Fault
from pagefold._contract.calls import Scoring
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import RUN_KEYS
from pagefold._contract.schedule import SUMMARY_WORDS, Capacity, Hints

BOX_KEYS = 16
SHARED_BYTES = 227 * 1024
WORKSPACE_BYTES_PER_TOKEN = 112
SEGMENT_KEYS = 2048  # the fewest keys that an invariant plan sums by itself

_HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
_FP8_HEAD_SIZES = ((128, 128), (256, 256))
_LATENT_HEADS = 256
_DECODE_ROWS, _PREFILL_ROWS, _LATENT_ROWS = 16, 128, 64
_OPTIONS = [name for name in Scoring._field_defaults if name != "sink_logits"]  # those cost only the epilogue a test
# `Format` of common/ptx.cuh, for queries and for the caches that the dense and latent kernels read.
_Q_FORMATS = {torch.float16: "f16", torch.bfloat16: "bf16"}
_KV_FORMATS = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def _has_prefill(geometry: Geometry) -> bool:
    """Shared memory has no room to widen larger FP8 heads."""
    return not geometry.format.has_head_scales or geometry.key_dim == 128


def declines(geometry: Geometry, capacity: Capacity, hints: Hints, processors: int) -> str | None:
    fp8, group = geometry.format.has_head_scales, geometry.heads // geometry.kv_heads
    sizes, rows = _FP8_HEAD_SIZES if fp8 else _HEAD_SIZES, _PREFILL_ROWS if _has_prefill(geometry) else _DECODE_ROWS
    if geometry.format.packing:
        return f"it has no kernels for a cache packed as {geometry.format}"
    if geometry.latent:
        return declines_latent(geometry)
    if reason := _declines_dtype(geometry.q_dtype):
        return reason
    if (geometry.key_dim, geometry.value_dim) not in sizes:
        served = ", ".join(f"{key}/{value}" for key, value in sizes)
        return f"head sizes {geometry.key_dim}/{geometry.value_dim}: with {geometry.format.dtype} it has {served}"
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
    return None if dtype in _Q_FORMATS else f"q is {dtype}: these kernels multiply float16 and bfloat16"


def declines_latent(geometry: Geometry) -> str | None:
    if reason := _declines_dtype(geometry.q_dtype):
        return reason
    if (geometry.key_dim, geometry.value_dim) not in ((576, 512), (512, 512)):
        return f"a latent of {geometry.key_dim}/{geometry.value_dim}: it has 576/512 and 512/512"
    if geometry.heads > _LATENT_HEADS:
        return f"{geometry.heads} heads: over a latent cache it has up to {_LATENT_HEADS}"
    return None


def head_groups(geometry: Geometry) -> int:
    """Over a latent cache, each group of as many query heads as a tile has rows counts as a KV head."""
    return -(-geometry.heads // _LATENT_ROWS)


def options_of(scoring: Scoring) -> frozenset[str]:
    return frozenset(name for name in _OPTIONS if getattr(scoring, name) is not None)


class Variant(NamedTuple):
    """What a kernel is compiled for. No length is among it."""

    geometry: Geometry
    processors: int
    invariant: bool = False
    options: frozenset[str] = frozenset()  # of the scores

    def header(self) -> str:
        """`model.h`."""
        geometry, room = self.geometry, sizes(self.geometry, self.processors, self.invariant)
        integers = {
            "kHeads": geometry.heads,
            "kKvHeads": head_groups(geometry) if geometry.latent else geometry.kv_heads,
            "kKeyDim": geometry.key_dim,
            "kValueDim": geometry.value_dim,
            "kPageSize": geometry.page_size or 0,
            "kProcessors": self.processors,
            "kSharedBytes": SHARED_BYTES,
            "kWorkspaceBytes": room.workspace_bytes,
            "kScratchBytes": room.scratch_bytes,
            "kCounterWords": room.counter_words,
            "kWorkspaceBytesPerToken": WORKSPACE_BYTES_PER_TOKEN,
            "kSegmentKeys": SEGMENT_KEYS,
            "kRunKeys": RUN_KEYS,
            "kSummaryWords": SUMMARY_WORDS,
            "kMostScannedSpans": spans.MOST_SCANNED,
        }
        faults = ", ".join(f"k{fault.name.title().replace('_', '')} = {fault.value}" for fault in Fault)
        options = ", ".join(f"{name} = {int(name in self.options)}" for name in _OPTIONS)
        return (
            "".join(f"constexpr int {name} = {value};\n" for name, value in integers.items())
            + f"struct Has {{ static constexpr bool {options}; }};\n"
            + f"struct Fault {{ enum : int {{ {faults} }}; }};\n"
            + f"constexpr bool kInvariant = {str(self.invariant).lower()};\n"
            + f"constexpr bool kLatent = {str(geometry.latent).lower()};\n"
            + f"constexpr Format kFormat = Format::{_Q_FORMATS[geometry.q_dtype]};\n"
            + f"constexpr Format kKvFormat = Format::{_KV_FORMATS[geometry.format.name]};\n"
        )


class Sizes(NamedTuple):
    """Of the structs in common/records.cuh, which asserts that they fit."""

    workspace_bytes: int  # but for its tokens
    scratch_bytes: int
    counter_words: int

    def workspace_for(self, tokens: int) -> int:
        return self.workspace_bytes + WORKSPACE_BYTES_PER_TOKEN * tokens


def run_bytes(geometry: Geometry) -> int:
    """Of `Runs`."""
    return _partial_bytes(geometry) + 4 * 128 * 16


def _partial_bytes(geometry: Geometry) -> int:
    """Of a `WarpPartial` for each of the 8 warps."""
    return 8 * (geometry.value_dim // (16 if geometry.latent else 8) + 1) * 32 * 16


@functools.cache
def sizes(geometry: Geometry, processors: int, invariant: bool) -> Sizes:
    prefills = _has_prefill(geometry) and not geometry.latent
    decode_slots = 1 if invariant else 2 * processors
    prefill_slots = 3 * processors if prefills or invariant else 1
    prefix_tokens = processors * _PREFILL_ROWS // geometry.heads if prefills and not invariant else 1
    rows = decode_slots * (_LATENT_ROWS if geometry.latent else _DECODE_ROWS) + prefix_tokens * geometry.heads
    partials, runs = (prefill_slots + 6 * processors, 1) if invariant else (prefill_slots, processors)
    scratch = rows * (geometry.value_dim + 4) * 4 + partials * _partial_bytes(geometry) + runs * run_bytes(geometry)
    workspace = 64 + 96 * processors + 128 * prefix_tokens + 128 * prefill_slots
    return Sizes(workspace, scratch + 256, 6 + processors + 2 * decode_slots + 8 * prefill_slots)
