// Matrix products. All share one accumulator layout: a warp holds 16 rows, and with g = lane / 4 and t = lane % 4,
// element 4j + 2r + e is row g + 8r, column 8j + 2t + e.
#pragma once

#include "common/ptx.cuh"

// Accumulators as operands. Those past the instruction's N columns are `spare`, and the instruction does not name them.
#define REG(i) "+f"((2 * (i) < N ? d + i : &spare)[0])
#define REGS_4(i) REG(i), REG(i + 1), REG(i + 2), REG(i + 3)
#define REGS_16(i) REGS_4(i), REGS_4(i + 4), REGS_4(i + 8), REGS_4(i + 12)
#define REGS_64(i) REGS_16(i), REGS_16(i + 16), REGS_16(i + 32), REGS_16(i + 48)
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_24 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_32 NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_40 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_48 NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_56 NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_64 NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128                                                                                                     \
  NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89," \
           "%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112," \
           "%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// An instruction that comes in both 16-bit formats.
#define FOR_FORMAT(F, before, after, ...)                                                  \
  if constexpr (F == Format::bf16) asm volatile(before ".bf16.bf16" after : __VA_ARGS__); \
  else asm volatile(before ".f16.f16" after : __VA_ARGS__)

// One warp: d[16 x 8] += a[16 x 16] b[16 x 8].
template <Format F>
DEVICE void warp_mma(float* d, const u32* a, u32 b0, u32 b1) {
  FOR_FORMAT(F, "mma.sync.aligned.m16n8k16.row.col.f32", ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};",
             "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// An operand in shared memory, made of swizzled panels of 8 rows of 128 bytes. The next panel of the same rows is
// kPanelBytes on (which only a transposed operand needs to know), and the next 8 rows are kGroupBytes on.
template <u32 kGroupBytes, u32 kPanelBytes = 1024>
class Operand {
 public:
  // Opaque, or all that `at` returns for a fixed operand would be kept in registers.
  DEVICE explicit Operand(u32 address) : low_(opaque(address / 16 | kPanelBytes / 16 << 16)) {}
  DEVICE u64 at(u32 bytes) const { return u64{kSwizzle128 | kGroupBytes / 16} << 32 | (low_ + bytes / 16); }

 private:
  static constexpr u32 kSwizzle128 = 1 << 30;
  u32 low_;
};

// One warpgroup, asynchronously: d[64 x N] = a[64 x 16] b[16 x N], plus d if kAdd. With kKeyMajor, b is [N x 16].
template <Format F, int N, bool kAdd, bool kKeyMajor = true>
DEVICE void group_mma(float* d, u64 a, u64 b) {
  static_assert(N == 64 || N == 128 || N == 256);
  float spare = 0.0f;
#define PRODUCT(columns, names)                                                                       \
  if constexpr (N == columns) {                                                                       \
    FOR_FORMAT(F, "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32",                             \
               " {" names "}, %128, %129, %130, 1, 1, 0, %131;", REGS_64(0), REGS_64(64)              \
               : "l"(a), "l"(b), "n"(int{kAdd}), "n"(int{!kKeyMajor}));                               \
  }
  PRODUCT(64, NAMES_32) PRODUCT(128, NAMES_64) PRODUCT(256, NAMES_128)
#undef PRODUCT
}

// The same for FP8, which takes half the time but sums with about 14 bits: a[64 x 32] is e4m3, and b[N x 32] is F.
template <Format F, int N, bool kAdd>
DEVICE void fp8_group_mma(float* d, u64 a, u64 b) {
  static_assert(N == 64 || N == 128);
  float spare = 0.0f;
#define PRODUCT(columns, names, format)                                                                         \
  if constexpr (N == columns && F == Format::format)                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3." #format " {" names "}, %64, %65," \
                 " %66, 1, 1;"                                                                                  \
                 : REGS_64(0)                                                                                   \
                 : "l"(a), "l"(b), "n"(int{kAdd}));
  PRODUCT(64, NAMES_32, e4m3) PRODUCT(128, NAMES_64, e4m3) PRODUCT(64, NAMES_32, e5m2) PRODUCT(128, NAMES_64, e5m2)
#undef PRODUCT
}

// The first with `a` in registers, plus d if `adds`.
template <Format F, int N, bool kKeyMajor = false>
DEVICE void group_mma(float* d, const u32* a, u64 b, bool adds = true) {
  static_assert(N % 16 == 0 && N <= 128);
  float spare = 0.0f;
#define PRODUCT(columns, names)                                                                                       \
  if constexpr (N == columns) {                                                                                       \
    FOR_FORMAT(F, "{.reg .pred adds; setp.ne.b32 adds, %69, 0; wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32", \
               " {" names "}, {%64,%65,%66,%67}, %68, adds, 1, 1, %70;}", REGS_64(0)                                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}), "n"(int{!kKeyMajor}));           \
  }
  PRODUCT(16, NAMES_8) PRODUCT(32, NAMES_16) PRODUCT(48, NAMES_24) PRODUCT(64, NAMES_32)
  PRODUCT(80, NAMES_40) PRODUCT(96, NAMES_48) PRODUCT(112, NAMES_56) PRODUCT(128, NAMES_64)
#undef PRODUCT
}

// Keeps the compiler from moving uses of registers across the start or the end of an asynchronous product.
template <int N>
DEVICE void pin(float (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int N>
DEVICE void pin(u32 (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}
