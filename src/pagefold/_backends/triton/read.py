"""The kernel behind `read`. It decodes by attention's own loader."""

from dataclasses import dataclass

import triton
import triton.language as tl

from pagefold._backends import faults
from pagefold._backends.triton import codings, formats, packed, prologue, tuning
from pagefold._backends.triton.faults import report
from pagefold._backends.triton.launch import Variants, alignments, as_bytes, kernel, on_device_of, outer_strides, padded
from pagefold._contract.calls import Launch, ReadCall

_TOKENS = tl.constexpr(16)  # of one KV head, for one program
_BAD_SLOT = faults.code_of("slots[{index}] is outside the cache: name one of its slots, or pass -1 for zeros")


@dataclass(frozen=True, eq=False)
class _Constants(packed.Storage):
    """As those of `constants.Constants`."""

    key_dim: tl.constexpr
    key_head: tl.constexpr
    value_dim: tl.constexpr
    value_width: tl.constexpr
    latent: tl.constexpr
    k: tl.constexpr
    v: tl.constexpr
    kv_unit: tl.constexpr
    compact: tl.constexpr = False
    settles: tl.constexpr = False


def bind(like: ReadCall) -> Launch[ReadCall]:
    pool, slots, out, _ = like
    if not slots.numel():
        return lambda _: None
    (k, v), (key_dim, value_dim), (tokens, heads, _) = packed.sides(pool), pool.widths(), out.shape
    kv_unit, (k_strides, v_strides) = outer_strides(k, v)
    fixed = packed.constants(
        _Constants,
        pool.format.packing,
        page_size=k.shape[1],
        native_fp8=tuning.gpu_of(out.device).arch >= 89,
        key_dim=key_dim,
        key_head=min(padded(key_dim), 512),
        value_dim=value_dim,
        value_width=padded(value_dim),
        latent=pool.latent,
        k=codings.side(pool.format.k),
        v=codings.side(pool.format.v),
        kv_unit=kv_unit,
    )
    read, word = Variants(_read, enable_fp_fusion=False), faults.word_for(out.device)
    grid, sizes = (triton.cdiv(tokens, _TOKENS.value) * heads, 1, 1), (slots.stride(0), tokens, heads, k.shape[0])

    def launch(call: ReadCall) -> None:
        pool, slots, k_out, v_out = call
        k, v = as_bytes(pool.k), as_bytes(pool.v)
        cache = (k, *k_strides, v, *v_strides), prologue.scales_of(pool)
        with on_device_of(slots):
            read.launch(alignments(k, v), grid, k_out, v_out, *cache, word, _BAD_SLOT, slots, *sizes, fixed)

    return launch


@kernel("sides")
def _read(
    k_out: tl.tensor,
    v_out: tl.tensor,
    sides: tl.tuple,  # these two as `prologue.cache_of` takes them
    scales: tl.tuple,
    fault_word: tl.tensor,
    bad_slot: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    pages: tl.tensor,
    S: tl.constexpr,
) -> None:
    kv_head = (tl.program_id(0) % heads).to(tl.int64)
    token = (tl.program_id(0) // heads).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)
    slot = tl.load(slots + token * slots_stride, mask=token < tokens, other=-1).to(tl.int64)
    inside = (slot >= 0) & (slot // S.page_size < pages)
    bad = ~inside & (slot != -1)
    report(fault_word, bad_slot, token, bad)
    place, rows = (slot // S.page_size, slot % S.page_size, inside), (token * heads + kv_head, token < tokens, bad)
    keys, values, k_scale, v_scale = prologue.cache_of(sides, scales, kv_head, fault_word, S)
    _decode(k_out, rows, keys, place, k_scale, 0, S.key_head, S.key_dim, S.k, S)
    if S.key_dim > S.key_head:
        _decode(k_out, rows, keys, place, k_scale, S.key_head, 64, S.key_dim, S.k, S)
    if v_out is not None:
        _decode(v_out, rows, values, place, v_scale, 0, S.value_width, S.value_dim, S.v, S)


@triton.jit
def _decode(
    out: tl.tensor,
    rows: tl.tuple,
    head: tl.tuple,
    place: tl.tuple,
    head_scale: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> None:
    row, live, bad = rows
    values = codings.load(head, place, FIRST, WIDTH, DIM, tl.float32, C, S)
    if C.token_scale:
        values *= codings.load_token_scales(head, place, 1)[:, None]
    if C.head_scale:
        values *= head_scale
    values = formats.to_result(tl.where(bad[:, None], float("nan"), values), out.dtype.element_ty)
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    tl.store(out + row[:, None] * DIM + column, values, mask=live[:, None] & (column < DIM))
