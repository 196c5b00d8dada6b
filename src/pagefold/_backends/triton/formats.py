"""Number formats. FP8 travels as bytes and is named by its mantissa bits: 3 for e4m3, 2 for e5m2, 0 for no FP8."""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from pagefold._backends.triton import launch, widening

_INTERPRETED = tl.constexpr(launch.INTERPRETED)
_HAS_PTX = tl.constexpr(not launch.INTERPRETED and torch.version.hip is None)

FP4_UNIT, INT8_UNIT = tl.constexpr(2.0**8), tl.constexpr(2.0**6)  # see `codings.Side.unit`
_LOAD = "{{ .reg .pred wanted; setp.ne.b32 wanted, $2, 0; mov.b{0} $0, {1}; @wanted ld.global.nc.b{0} $0, [$1]; }}"
_LOAD_16, _LOAD_32 = tl.constexpr(_LOAD.format(16, 0)), tl.constexpr(_LOAD.format(32, 0))
_LOAD_INDEX = tl.constexpr(_LOAD.format(32, "$3"))


def mantissa_bits(dtype: torch.dtype) -> int:
    return {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}.get(dtype, 0)


@triton.jit
def unsigned(index: tl.tensor) -> tl.tensor:
    """So that one comparison rules out negative pages or slots too.

    With a conversion in place of the bit cast, the compiler would load a mask's slots in the trip that needs them.
    """
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32, bitcast=True)


@triton.jit
def to_operand(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x` as a matrix product takes it. The interpreter's bfloat16 arithmetic is wrong, so there it is float32."""
    if _HAS_PTX and x.dtype == tl.float16 and tl.bfloat16 == DTYPE and not cuda_capability_geq(8):
        x = x.to(tl.float32)  # for a direct conversion, Triton 3.9 emits an instruction of sm_80
    return x.to(tl.float32 if _INTERPRETED and tl.bfloat16 == DTYPE else DTYPE)


@triton.jit
def settled(x: tl.tensor) -> tl.tensor:
    """`x`, computed once and in the layout of its loads.

    The compiler would decode a block anew for each product that takes it, from narrow reads of shared memory.
    """
    if _HAS_PTX and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """32 bits as they are, through an operation that the compiler cannot remove until it has chosen the layouts."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=True, pack=1) if _HAS_PTX else x


@triton.jit
def load_byte(row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Out of its aligned word, since no narrower load is made ahead of its trip."""
    word = tl.load(row.to(tl.pointer_type(tl.uint32)) + column // 4, mask=mask, other=0)
    return (word >> column % 4 * 8).to(tl.uint8)


@triton.jit
def load_in_place(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Floats that no kernel is writing, as float32 or 0. Each thread loads those that it will use.

    The compiler would load in a layout of its own, where a thread holds the addresses of 32 rows and spills.
    """
    if _HAS_PTX:
        operands = [pointer.to(tl.int64), mask.to(tl.int32)]
        if pointer.dtype.element_ty == tl.float32:
            values = tl.inline_asm_elementwise(_LOAD_32, "=&r,l,r", operands, tl.float32, is_pure=True, pack=1)
        else:
            bits = tl.inline_asm_elementwise(_LOAD_16, "=&h,l,r", operands, tl.uint16, is_pure=True, pack=1)
            values = bits.to(pointer.dtype.element_ty, bitcast=True)
    else:
        values = tl.load(pointer, mask=mask, other=0.0)
    return values.to(tl.float32)


@triton.jit
def load_index(pointer: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """int32, as `load_in_place` has floats. It joins no pipeline, and the assembler may move it across barriers."""
    if _HAS_PTX:
        tl.static_assert(pointer.dtype.element_ty == tl.int32)
        operands = [pointer.to(tl.int64), mask.to(tl.int32), other]
        values = tl.inline_asm_elementwise(_LOAD_INDEX, "=&r,l,r,r", operands, tl.int32, is_pure=True, pack=1)
    else:
        values = tl.load(pointer, mask=mask, other=other)
    return values


@triton.jit
def from_bfloat16_bits(bits: tl.tensor) -> tl.tensor:
    """uint16 to an operand, with subnormal numbers kept."""
    if _INTERPRETED:
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def to_result(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 rounded to the nearest `DTYPE`. The interpreter would round bfloat16 otherwise."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:
        bits = tl.where(x == x, x, float("nan")).to(tl.uint32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def decode_fp8(codes: tl.tensor, MANTISSA: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Bytes to float16, which holds every FP8 value. GPUs before sm_89 have no instruction for it."""
    if MANTISSA == 2:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif _HAS_PTX and codes.numel >= 4:
        values = _four_bytes(codes, 3, tl.float16)
    else:
        bits = codes.to(tl.uint16)
        magnitude = tl.where((bits & 0x7F) == 0x7F, 0x7E00, (bits & 0x7F) << 7).to(tl.uint16)  # 0x7F is NaN
        values = ((bits & 0x80) << 8 | magnitude).to(tl.float16, bitcast=True) * 256.0  # exponent bias 7, not 15
    return values


@triton.jit
def _four_bytes(codes: tl.tensor, MANTISSA: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = widening.four_bytes(MANTISSA, DTYPE)
    return tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], DTYPE.value, is_pure=True, pack=4)


@triton.jit
def decode_bytes(codes: tl.tensor, MANTISSA: tl.constexpr, DTYPE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """FP8, or int8 if `MANTISSA` is 0, to an operand."""
    if _HAS_PTX and MANTISSA != 2 and tl.bfloat16 == DTYPE and cuda_capability_geq(8) and codes.numel >= 4:
        values = _four_bytes(codes, MANTISSA, DTYPE)
    elif MANTISSA:
        values = decode_fp8(codes, MANTISSA, NATIVE)
    else:  # beside the exponent of 1024, a byte is a float16 with no conversion
        values = (codes.to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
    return to_operand(values, DTYPE)


@triton.jit
def byte_plane(
    halves: tl.tensor, PLANE: tl.constexpr, MANTISSA: tl.constexpr, DTYPE: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """`decode_bytes` of the low or the high bytes of uint16, int8 in `INT8_UNIT`; see `planes`."""
    if _HAS_PTX and MANTISSA != 2:
        PTX: tl.constexpr = widening.byte_plane(PLANE, MANTISSA, DTYPE, NATIVE)
        values = tl.inline_asm_elementwise(PTX, "=r,r", [halves], DTYPE.value, is_pure=True, pack=2)
    else:
        values = decode_bytes((halves >> 8 * PLANE).to(tl.uint8), MANTISSA, DTYPE, NATIVE)
        if not MANTISSA:
            values = to_operand(values / INT8_UNIT, DTYPE)
    return values


@triton.jit
def fp4_factors(
    words: tl.tensor, high: tl.tensor, low: tl.tensor, DTYPE: tl.constexpr, NATIVE: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """What `fp4_plane` takes, from the e4m3 byte `2 * high + low` of each word.

    `PAIRED` decodes the bytes of both `high` at once, which is less work where a thread takes both, as it does of K.
    """
    if not _HAS_PTX:
        factors = decode_bytes((words >> 16 * high + 8 * low).to(tl.uint8), 3, DTYPE, NATIVE)
    elif PAIRED:
        PAIR: tl.constexpr = widening.fp4_factor_pair(DTYPE)
        PICK: tl.constexpr = widening.halves()
        pairs = tl.inline_asm_elementwise(PAIR, "=r,r,r", [words, low.to(tl.uint32)], tl.uint32, is_pure=True, pack=1)
        factors = tl.inline_asm_elementwise(PICK, "=r,r,r,r", [pairs, high], DTYPE.value, is_pure=True, pack=2)
    else:
        PTX: tl.constexpr = widening.fp4_factors(DTYPE)
        factors = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [words, 2 * high + low], DTYPE.value, is_pure=True, pack=2)
    return factors


@triton.jit
def fp4_plane(halves: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One of the four e2m1 codes of each uint16, times its scale, in `FP4_UNIT`; see `planes`."""
    if _HAS_PTX:
        PTX: tl.constexpr = widening.fp4_plane(PLANE, DTYPE)
        values = tl.inline_asm_elementwise(PTX, "=r,r,r", [halves, factors], DTYPE.value, is_pure=True, pack=2)
    else:
        code = halves >> 4 * PLANE
        small = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
        values = to_operand(small.to(tl.float32) * (2.0**14 / FP4_UNIT) * factors.to(tl.float32), DTYPE)
    return values


@triton.jit
def encode_fp8(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """float32 to bytes, saturating, with ties to even. Integer arithmetic gives the same bytes on every GPU."""
    BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 2 ** (DROPPED - 1) - 1 + ((bits >> DROPPED) & 1)) >> DROPPED) - (127 - BIAS) * 2**MANTISSA
    # Adding a number whose last place is the smallest subnormal rounds to a count of those.
    subnormal = (magnitude + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x != x, 0x7F, tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal))
    return (code | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def decode_fp4(pairs: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Bytes to their two values, along a new axis. bfloat16 holds every one exactly.

    Both codes move at once to the halves of a word, where the bits of e2m1 are 2^126 times too small.
    """
    word = pairs.to(tl.uint32) * 0x01001000
    word = word & 0x80008000 | word >> 6 & 0x01C001C0
    return _scaled_fp4(word, scale)


@triton.jit
def decode_fp4_words(words: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`decode_fp4` in fewer instructions, of uint32 whose eight values come out in the order 0, 4, 1, 5, 2, 6, 3, 7.

    Such a pair already lies in the halves of a word. One product copies it to the sign's and the magnitude's places.
    """
    later = words >> 8
    even = tl.join((words & 0x000F000F) * 0x1040, (later & 0x000F000F) * 0x1040)
    odd = tl.join((words & 0x00F000F0) * 0x0104, (later & 0x00F000F0) * 0x0104)
    pairs = tl.reshape(tl.join(even, odd), [words.shape[0], words.shape[1], 4 * words.shape[2]])
    return _scaled_fp4(pairs & 0x81C081C0, scale)


@triton.jit
def _scaled_fp4(word: tl.tensor, scale: tl.tensor) -> tl.tensor:
    codes = from_bfloat16_bits(tl.join(word.to(tl.uint16), (word >> 16).to(tl.uint16)))
    return codes * tl.full([], 2.0**126, codes.dtype) * scale.to(codes.dtype)[:, :, :, None]


@triton.jit
def encode_fp4(x: tl.tensor) -> tl.tensor:
    """Saturating, with ties to even. NaN gives 0."""
    size = tl.abs(x)
    code = tl.where(size < 0.75, tl.where(size > 0.25, 1, 0), tl.where(size > 1.25, 3, 2))
    code = tl.where(size < 1.75, code, tl.where(size < 3.5, tl.where(size > 2.5, 5, 4), tl.where(size > 5, 7, 6)))
    return tl.where(x == x, code | (x.to(tl.int32, bitcast=True) >> 28) & 8, 0)


@triton.jit
def encode_block_scale(x: tl.tensor, LEAST_AMAX: tl.constexpr, LEAST_SCALE: tl.constexpr) -> tl.tensor:
    """The e4m3 scale of each row's e2m1 codes, as a column. No code is NaN, so the scale of a row that holds one is."""
    amax = tl.maximum(tl.max(tl.where(x == x, tl.abs(x), 0.0), 1, keep_dims=True), LEAST_AMAX)
    stored = encode_fp8(tl.maximum(amax * (1 / 6), LEAST_SCALE), 3)
    return tl.where(tl.max((x != x).to(tl.int32), 1, keep_dims=True) > 0, 0x7F, stored).to(tl.uint8)


@triton.jit
def encode_int8(x: tl.tensor) -> tl.tensor:
    """float32 to bytes, saturating at 127 either way, with ties away from zero. NaN gives 0."""
    size = (tl.minimum(tl.where(x == x, tl.abs(x), 0.0), 127.0) + 0.5).to(tl.int32)
    return tl.where(x < 0, -size, size).to(tl.uint8)
