"""PTX that turns codes into 16-bit floats, exactly and two to a word. It is for sm_80, and with float16 for sm_75 too.

Decoding bounds a quantised decode, and the compiler's conversions take each element through float32. Each function
returns text that works on the registers `x`, `a` and `b`, or a whole block for `tl.inline_asm_elementwise`.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _twice(half: int) -> str:
    return f"{half * 0x10001:#x}"


@triton.constexpr_function
def _block(text: str) -> str:
    return "{ .reg .b32 x, a, b, first; .reg .b16 half; " + text + " }"


@triton.constexpr_function
def _times(result: str, factor: str, dtype: tl.dtype) -> str:
    """`x` times a register. sm_80 has only a multiply-add for bfloat16."""
    if dtype == tl.bfloat16:
        return f"mov.b32 a, {_twice(0x8000)}; fma.rn.bf16x2 {result}, x, {factor}, a;"
    return f"mul.rn.f16x2 {result}, x, {factor};"


@triton.constexpr_function
def _e4m3(dtype: tl.dtype) -> str:
    """Of bytes whose signs fill their halves. In the float's places, a code is too small by 2^120 or 2^8.

    A comparison with the code of NaN gives 0 or a half of ones, which is NaN as the addend. Negating that keeps
    the sign of a zero, which only `read` shows. It is free in float16, by way of which that decodes.
    """
    shift, name, factor = (4, "bf16x2", 0x7B80) if dtype == tl.bfloat16 else (7, "f16x2", 0x5C00)
    negate = "" if dtype == tl.bfloat16 else "neg.f16x2 a, a;"
    return f"""
        mul.lo.u32 x, x, {1 << shift}; and.b32 x, x, {_twice(0x8000 | 0x7F << shift)};
        abs.f16x2 a, x; mov.b32 b, {_twice(0x7F << shift)}; set.eq.u32.f16x2 a, a, b; {negate}
        mov.b32 b, {_twice(factor)}; fma.rn.{name} x, x, b, a;"""


@triton.constexpr_function
def _int8(dtype: tl.dtype) -> str:
    """Of each half's low byte. It is a float16 beside the exponent of 1024. bfloat16 holds only seven bits so."""
    if dtype == tl.bfloat16:  # 128 more than those, plus -128 or, with the sign, -256
        return f"""
            lop3.b32 a, x, {_twice(0x7F)}, {_twice(0x4300)}, 0xEA;
            lop3.b32 x, x, {_twice(0x80)}, {_twice(0xC300)}, 0xEA;
            mov.b32 b, {_twice(0x3F80)}; fma.rn.bf16x2 x, a, b, x;"""
    return f"lop3.b32 x, x, {_twice(0xFF)}, {_twice(0x6480)}, 0x6A; mov.b32 b, {_twice(0x6480)}; sub.f16x2 x, x, b;"


@triton.constexpr_function
def _small_int8(dtype: tl.dtype) -> str:
    """`_int8` over `formats.INT8_UNIT`. That is one instruction less: as bfloat16, a byte alone counts 2^-133."""
    bits, factor, bias = (0x80, 0x7F00, 0xC000) if dtype == tl.bfloat16 else (0x6480, 0x2400, 0xCC80)
    return f"""
        lop3.b32 x, x, {_twice(0xFF)}, {_twice(bits)}, 0x6A; mov.b32 a, {_twice(factor)};
        mov.b32 b, {_twice(bias)}; fma.rn.{"bf16" if dtype == tl.bfloat16 else "f16"}x2 x, x, a, b;"""


@triton.constexpr_function
def byte_plane(plane: int, mantissa: int, dtype: tl.dtype, native: bool) -> str:
    """`$0` from the low or the high bytes of the halves of `$1`, which are e4m3 or, with a `mantissa` of 0, int8."""
    if mantissa and native and dtype == tl.float16:
        return _block(f"prmt.b32 x, $1, 0, {0x20 + 0x11 * plane}; cvt.u16.u32 half, x; cvt.rn.f16x2.e4m3x2 $0, half;")
    start = f"prmt.b32 x, $1, 0, {0xA280 + 0x1111 * plane};" if mantissa or plane else "mov.b32 x, $1;"
    return _block(f"{start} {_e4m3(dtype) if mantissa else _small_int8(dtype)} mov.b32 $0, x;")


@triton.constexpr_function
def four_bytes(mantissa: int, dtype: tl.dtype) -> str:
    """`$0` and `$1` from the bytes of `$2`, in their order."""
    widen = _e4m3(dtype) if mantissa else _int8(dtype)
    return _block(f"""
        prmt.b32 x, $2, 0, 0x9180; {widen} mov.b32 first, x;
        prmt.b32 x, $2, 0, 0xB3A2; {widen} mov.b32 $1, x; mov.b32 $0, first;""")


@triton.constexpr_function
def _factors(dtype: tl.dtype) -> str:
    """`$0` as `_e4m3` times 2^118 or 2^6.

    That is as much of e2m1's difference in bias as the largest scale has room for; see `formats.FP4_UNIT`.
    """
    factor = _twice(0x7A80 if dtype == tl.bfloat16 else 0x5400)
    return f"{_e4m3(dtype)} mov.b32 b, {factor}; {_times('$0', 'b', dtype)}"


@triton.constexpr_function
def fp4_factors(dtype: tl.dtype) -> str:
    """`$0` from the e4m3 bytes of `$1` and `$2` that the halves of `$3` number."""
    return _block(f"prmt.b32 a, $3, 0, 0x4420; mad.lo.u32 a, a, 0x11, 0xC480; prmt.b32 x, $1, $2, a; {_factors(dtype)}")


@triton.constexpr_function
def fp4_factor_pair(dtype: tl.dtype) -> str:
    """`$0` from the e4m3 bytes `$2` and `$2 + 2` of `$1`."""
    return _block(f"mad.lo.u32 a, $2, 0x1111, 0xA280; prmt.b32 x, $1, 0, a; {_factors(dtype)}")


@triton.constexpr_function
def halves() -> str:
    """`$0` from the halves of `$1` and `$2` that the halves of `$3` number."""
    return _block("prmt.b32 a, $3, 0, 0x4420; mad.lo.u32 a, a, 0x22, 0x5410; prmt.b32 $0, $1, $2, a;")


@triton.constexpr_function
def fp4_plane(plane: int, dtype: tl.dtype) -> str:
    """`$0` from one e2m1 code of each half of `$1`, times `$2`. The code's bits become the float's lowest exponents."""
    if dtype == tl.float16:
        magnitude = f"shl.b32 x, $1, {9 - 4 * plane};" if plane < 3 else "shr.b32 x, $1, 3;"
        moves = f"""{magnitude} and.b32 x, x, {_twice(0x0E00)};
            shl.b32 a, $1, {12 - 4 * plane}; lop3.b32 x, a, {_twice(0x8000)}, x, 0xEA;"""
    else:  # two planes share the step that sets each sign six bits further from its magnitude
        low = f"mul.lo.u32 a, $1, 64; lop3.b32 x, $1, a, {_twice(0x2200)}, 0xD8;"
        high = f"shr.b32 a, $1, 6; lop3.b32 x, a, $1, {_twice(0x8800)}, 0xD8;"
        moves = f"{high if plane > 1 else low} mul.lo.u32 x, x, {(64, 4, 16, 1)[plane]};"
        moves += f" and.b32 x, x, {_twice(0x81C0)};"
    return _block(f"{moves} {_times('$0', '$2', dtype)}")
