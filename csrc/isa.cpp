#include "isa.h"

#include <array>
#include <string_view>

#include "errors.h"

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pagefold {

namespace amx { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neon_bf16 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }

namespace {

// Which instruction sets this CPU can run.
struct Features {
  bool amx = false, avx512_bf16 = false, avx512 = false, avx2 = false, neon_bf16 = false, neon = false, portable = true;
};

#if defined(__x86_64__)
// Linux gives a process the tile registers only when it asks.
bool has_amx() {
#ifdef __linux__
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

Features features() {
  Features has;
#if defined(__x86_64__)
  // The builtin also asks whether the system saves the wide registers, but not every compiler's knows F16C.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  has.avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vbmi = has.avx512 && __builtin_cpu_supports("avx512vbmi");
  has.avx512_bf16 = has_vbmi && __builtin_cpu_supports("avx512bf16");
  has.amx = has.avx512_bf16 && has_amx();
#ifdef PAGEFOLD_IMITATE
  has.amx = has.avx512_bf16 = has_vbmi;
#endif
#elif defined(__aarch64__)
  has.neon = true;
#if defined(__APPLE__)
  int present = 0;
  std::size_t size = sizeof present;
  has.neon_bf16 = sysctlbyname("hw.optional.arm.FEAT_BF16", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older C libraries do not name
  has.neon_bf16 = getauxval(AT_HWCAP2) & kBf16;
#endif
#endif
  return has;
}

auto detect() {
  const Features has = features();
  // A discarded statement may name kernels that were not built.
#define PAGEFOLD_ENTRY(name)                         \
  [&] {                                              \
    Isa isa{#name, nullptr};                         \
    if constexpr (PAGEFOLD_BUILT_##name) {           \
      if (has.name) isa.kernels = &name::kernels;    \
    }                                                \
    return isa;                                      \
  }()
  return std::array{PAGEFOLD_ENTRY(amx), PAGEFOLD_ENTRY(avx512_bf16), PAGEFOLD_ENTRY(avx512), PAGEFOLD_ENTRY(avx2),
                    PAGEFOLD_ENTRY(neon_bf16), PAGEFOLD_ENTRY(neon), PAGEFOLD_ENTRY(portable)};
}

bool is_taken_unasked([[maybe_unused]] std::string_view name) {
#if defined(__x86_64__) && !defined(PAGEFOLD_IMITATE)
  // Measured on Sapphire Rapids: Intel's cores multiply floats 1.3 to 1.6 times as fast as pairs of bf16.
  if (name == "avx512_bf16") return !__builtin_cpu_is("intel");
#endif
  return true;
}

}  // namespace

std::span<const Isa> instruction_sets() {
  static const auto sets = detect();
  return sets;
}

int best_isa() {
  int best = -1;
  for (int isa = int(instruction_sets().size()) - 1; isa >= 0; --isa) {
    const auto [name, kernels] = instruction_sets()[isa];
    if (kernels && (best < 0 || is_taken_unasked(name))) best = isa;
  }
  return best;
}

const Kernels& kernels_of(int64_t isa) {
  const auto sets = instruction_sets();
  if (isa < 0 || isa >= std::ssize(sets) || !sets[isa].kernels) {
    refuse("plan was made for instruction set ", isa, ", which this CPU lacks: plan again on this machine");
  }
  return *sets[isa].kernels;
}

}  // namespace pagefold
