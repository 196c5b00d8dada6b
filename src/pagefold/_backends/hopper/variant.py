"""Which geometries the kernels serve, and the constants that they are compiled with."""

import functools
from typing import NamedTuple

import torch

from pagefold._backends import spans
from pagefold._backends.faults import Fault
from pagefold._contract.calls import Scoring
from pagefold._contract.formats import Coding
from pagefold._contract.geometry import Geometry
from pagefold._contract.limits import RUN_KEYS
from pagefold._contract.schedule import SUMMARY_WORDS, Sharing

BOX_KEYS = 16
SHARED_BYTES = 227 * 1024
WORKSPACE_BYTES_PER_TOKEN = 112
SEGMENT_KEYS = 2048  # the fewest keys that an invariant plan sums by itself
SLAB_KEYS = 512  # that one job widens, or gathers, ahead of prefill
SHARING_REQUESTS = 4096  # the first of a step, among which the planner looks for shared prefixes
LIST_IDS, LIST_UNITS = 2**18 + 1024, 5376  # the most blocks of a request, and chosen units of a tile
LISTER_BYTES = 104 * 1024

_WIDENED_BYTES, _WIDENED_BYTES_PER_TOKEN, _MOST_SLABS = 256 << 20, 128 << 10, 512  # the room for those
_WIDEST = 256  # of a key or a value in one CTA of the dense kernel
_LATENT_WIDTHS = ((576, 512), (512, 512), (320, 256), (256, 256))
_LATENT_HEADS = 256
_DECODE_ROWS, _PREFILL_ROWS, _LATENT_ROWS = 16, 128, 64
_OPTIONS = [name for name in Scoring._field_defaults if name != "sink_logits"]  # those cost only the epilogue a test
_BY_TOKEN = "slopes_by_token"
# `Format` of common/ptx.cuh, for queries and for the caches that the dense and latent kernels read.
_Q_FORMATS = {torch.float16: "f16", torch.bfloat16: "bf16"}
_CODES = _Q_FORMATS | {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.int8: "i8", torch.uint8: "e2m1"}


def halves(geometry: Geometry) -> int:
    """The CTAs that share a head's columns, and are one processor of the plan: see dense/halves.cuh."""
    return 1 if geometry.latent or max(geometry.key_dim, geometry.value_dim) <= _WIDEST else 2


def whole_boxes(geometry: Geometry, coding: Coding, width: int) -> bool:
    """As in common/records.cuh."""
    return geometry.latent or (not coding.is_quantised and width % 64 == 0)


def has_fp8_scores(geometry: Geometry) -> bool:
    """Whether prefill can multiply q by the codes of the keys, which it does 32 columns at a time."""
    is_fp8 = geometry.format.is_uniform and geometry.format.k.has_head_scale
    return is_fp8 and not geometry.latent and geometry.key_dim % (32 * halves(geometry)) == 0


def declines(geometry: Geometry) -> str | None:
    group, ctas = geometry.heads // geometry.kv_heads, halves(geometry)
    if geometry.format.packing:
        return f"it has no kernels for a cache packed as {geometry.format}"
    if geometry.latent:
        return declines_latent(geometry)
    if reason := _declines_dtype(geometry.q_dtype):
        return reason
    if any(width % (16 * ctas) or width > _WIDEST * ctas for width in (geometry.key_dim, geometry.value_dim)):
        return (
            f"head sizes {geometry.key_dim}/{geometry.value_dim}: "
            f"it has multiples of 16 up to {_WIDEST}, and of 32 up to {2 * _WIDEST}"
        )
    (_, k, v), step = geometry.format, 32 if ctas == 1 else 128
    if any(side.bits == 4 and width % step for side, width in ((k, geometry.key_dim), (v, geometry.value_dim))):
        return f"head sizes {geometry.key_dim}/{geometry.value_dim}: in NVFP4 it has multiples of {step}"
    if group > _PREFILL_ROWS:
        return f"{group} query heads for each KV head: a tile has {_PREFILL_ROWS} rows"
    return None


def _declines_dtype(dtype: torch.dtype) -> str | None:
    return None if dtype in _Q_FORMATS else f"q is {dtype}: these kernels multiply float16 and bfloat16"


def declines_latent(geometry: Geometry, widths: tuple[tuple[int, int], ...] = _LATENT_WIDTHS) -> str | None:
    if reason := _declines_dtype(geometry.q_dtype):
        return reason
    if (geometry.key_dim, geometry.value_dim) not in widths:
        served = ", ".join(f"{key}/{value}" for key, value in widths)
        return f"a latent of {geometry.key_dim}/{geometry.value_dim}: it has {served}"
    if geometry.heads > _LATENT_HEADS:
        return f"{geometry.heads} heads: over a latent cache it has up to {_LATENT_HEADS}"
    return None


def head_groups(geometry: Geometry) -> int:
    """Over a latent cache, each group of as many query heads as a tile has rows counts as a KV head."""
    return -(-geometry.heads // _LATENT_ROWS)


def sharing(geometry: Geometry, processors: int) -> Sharing | str:
    """Of an ordinary plan over pages, as in common/records.cuh and plan/branches.cuh. Or why there is none."""
    group = geometry.heads // geometry.kv_heads
    if geometry.latent:
        joint = min(_LATENT_ROWS // group, 32)
        return Sharing(joint // 2, joint) if joint > 1 else f"a tile has no room for two tokens of {group} heads"
    if geometry.kv_heads > processors // halves(geometry):
        return "there are more KV heads than processors"
    if group > _DECODE_ROWS:
        return f"a decode tile has no room for {group} heads"
    return Sharing(_DECODE_ROWS // group, _PREFILL_ROWS // group)


def options_of(scoring: Scoring) -> frozenset[str]:
    given = [name for name in _OPTIONS if getattr(scoring, name) is not None]
    return frozenset([*given, _BY_TOKEN] if scoring.slope_step() else given)


class Variant(NamedTuple):
    """What a kernel is compiled for. No length is among it."""

    geometry: Geometry
    processors: int
    invariant: bool = False
    options: frozenset[str] = frozenset()  # of the scores
    fp8_scores: bool = False
    skewed: bool = False  # see `Side` of common/layer.cuh
    bias: tuple[torch.dtype, bool] | None = None  # of its values, and whether it is by distance
    list_unit: int = 0  # with chosen blocks: see common/lists.cuh
    long_segments: bool = False  # of an invariant plan: each is a whole run

    def list_tokens(self) -> int:
        """The most that share a list. More would have too few of their blocks in common."""
        heads, kv_heads = self.geometry[:2]
        return 1 if self.geometry.latent else min(_PREFILL_ROWS // (heads // kv_heads), 16)

    def header(self) -> str:
        """`model.h`."""
        geometry, room = self.geometry, sizes(self.geometry, self.processors, self.invariant)
        ctas = halves(geometry)
        integers = {
            "kHeads": geometry.heads,
            "kKvHeads": head_groups(geometry) if geometry.latent else geometry.kv_heads,
            "kKeyDim": geometry.key_dim // ctas,
            "kValueDim": geometry.value_dim // ctas,
            "kPageSize": geometry.page_size or 0,
            "kProcessors": self.processors // ctas,
            "kSharedBytes": SHARED_BYTES,
            "kWorkspaceBytes": room.workspace_bytes,
            "kScratchBytes": room.scratch_bytes,
            "kCounterWords": room.counter_words,
            "kSlabKeys": SLAB_KEYS,
            "kSlabBytes": room.slab_bytes,
            "kSlabs": room.slabs,
            "kTokensASlab": room.tokens_a_slab,
            "kWorkspaceBytesPerToken": WORKSPACE_BYTES_PER_TOKEN,
            "kSegmentKeys": RUN_KEYS if self.long_segments else SEGMENT_KEYS,
            "kSharingRequests": SHARING_REQUESTS,
            "kRunKeys": RUN_KEYS,
            "kSummaryWords": SUMMARY_WORDS,
            "kMostScannedSpans": spans.MOST_SCANNED,
            "kListUnit": self.list_unit or BOX_KEYS,
            "kListTokens": self.list_tokens(),
            "kListIds": LIST_IDS,
            "kListUnits": LIST_UNITS,
            "kListerBytes": LISTER_BYTES,
        }
        bias_dtype, by_distance = self.bias or (torch.float32, False)
        faults = ", ".join(f"k{fault.name.title().replace('_', '')} = {fault.value}" for fault in Fault)
        options = ", ".join(f"{name} = {int(name in self.options)}" for name in (*_OPTIONS, _BY_TOKEN))
        return (
            "".join(f"constexpr int {name} = {value};\n" for name, value in integers.items())
            + f"struct Has {{ static constexpr bool {options}; }};\n"
            + f"struct Fault {{ enum : int {{ {faults} }}; }};\n"
            + f"constexpr bool kInvariant = {str(self.invariant).lower()};\n"
            + f"#define HALVED {ctas - 1}\nconstexpr bool kHalved = HALVED;\n"
            + f"constexpr bool kFp8Scores = {str(self.fp8_scores).lower()};\n"
            + f"constexpr bool kLatent = {str(geometry.latent).lower()};\n"
            + f"constexpr Format kFormat = Format::{_Q_FORMATS[geometry.q_dtype]};\n"
            + f"constexpr bool kSkewed = {str(self.skewed).lower()};\n"
            + f"constexpr bool kLists = {int(self.list_unit > 0)}, kBiased = {int(self.bias is not None)};\n"
            + f"constexpr bool kByDistance = {int(by_distance)};\n"
            + f"constexpr Format kBiasFormat = Format::{_Q_FORMATS.get(bias_dtype, 'f32')};\n"
            + f"constexpr Coding kKeyCoding{_initializer(geometry.format.k)};\n"
            + f"constexpr Coding kValueCoding{_initializer(geometry.format.v)};\n"
        )


def _initializer(coding: Coding) -> str:
    return f"{{Format::{_CODES[coding.dtype]}, {str(coding.token_scales == torch.float32).lower()}}}"


class Sizes(NamedTuple):
    """Of the structs in common/records.cuh, which asserts that they fit. Each half has scratch and counters."""

    workspace_bytes: int  # but for its tokens
    scratch_bytes: int  # but for its slabs
    counter_words: int
    slab_bytes: int  # of all KV heads
    slabs: int
    tokens_a_slab: int

    def workspace_for(self, tokens: int) -> int:
        return self.workspace_bytes + WORKSPACE_BYTES_PER_TOKEN * tokens

    def scratch_for(self, tokens: int) -> int:
        """Doubles, so that growing steps seldom outgrow the room that is kept."""
        slabs = tokens // self.tokens_a_slab
        return self.scratch_bytes + self.slab_bytes * min(slabs and 1 << (slabs - 1).bit_length(), self.slabs)


def run_bytes(geometry: Geometry) -> int:
    """Of `Runs`."""
    return _partial_bytes(geometry) + 6 * 128 * 16


def _partial_bytes(geometry: Geometry) -> int:
    """Of a `WarpPartial` for each of the 8 warps."""
    return 8 * (geometry.value_dim // (16 if geometry.latent else 8) + 1) * 32 * 16


@functools.cache
def sizes(geometry: Geometry, processors: int, invariant: bool) -> Sizes:
    prefills, ctas = not geometry.latent, halves(geometry)
    sides = zip(geometry.format[1:], (geometry.key_dim, geometry.value_dim), strict=True)
    by_keys = (geometry.page_size or 0) % BOX_KEYS
    panels = sum(-(-width // (64 * ctas)) for coding, width in sides if prefills and (coding.is_quantised or by_keys))
    slab = SLAB_KEYS * geometry.kv_heads * panels * 128
    slabs = min(_WIDENED_BYTES // (slab * ctas), _MOST_SLABS) if slab else 0
    geometry, processors = geometry._replace(value_dim=geometry.value_dim // ctas), processors // ctas
    decode_slots = 1 if invariant else 2 * processors
    prefill_slots = 3 * processors if prefills or invariant else 1
    prefix_partials = max(2 * processors * _PREFILL_ROWS // geometry.heads, 1) if prefills and not invariant else 1
    rows = decode_slots * (_LATENT_ROWS if geometry.latent else _DECODE_ROWS) + prefix_partials * geometry.heads
    partials, runs = (prefill_slots + 6 * processors, 1) if invariant else (prefill_slots, processors)
    scratch = rows * (geometry.value_dim + 4) * 4 + partials * _partial_bytes(geometry) + runs * run_bytes(geometry)
    workspace = 256 + 96 * processors + 128 * (prefix_partials + prefill_slots) + 64 * slabs + 8 * SHARING_REQUESTS
    words = 11 + processors + 2 * decode_slots + 8 * prefill_slots
    return Sizes(
        workspace, scratch // 256 * 256 + 512, words, slab, slabs, slab * ctas // _WIDENED_BYTES_PER_TOKEN or 1
    )
