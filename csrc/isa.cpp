#include "isa.h"

#include <array>

#include "errors.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pagefold {

namespace avx512_bf16 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neon_bf16 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }

namespace {

// Which instruction sets this CPU can run.
struct Features {
  bool avx512_bf16 = false, avx512 = false, avx2 = false, neon_bf16 = false, neon = false, portable = true;
};

Features features() {
  Features has;
#if defined(__x86_64__)
  // The builtin also asks whether the system saves the wide registers, but not every compiler's knows F16C.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  has.avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  has.avx512_bf16 = has.avx512 && __builtin_cpu_supports("avx512bf16");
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
  return std::array{PAGEFOLD_ENTRY(avx512_bf16), PAGEFOLD_ENTRY(avx512), PAGEFOLD_ENTRY(avx2),
                    PAGEFOLD_ENTRY(neon_bf16),   PAGEFOLD_ENTRY(neon),   PAGEFOLD_ENTRY(portable)};
}

}  // namespace

std::span<const Isa> instruction_sets() {
  static const auto sets = detect();
  return sets;
}

const Kernels& kernels_of(int64_t isa) {
  const auto sets = instruction_sets();
  if (isa < 0 || isa >= std::ssize(sets) || !sets[isa].kernels) {
    refuse("plan was made for instruction set ", isa, ", which this CPU lacks: plan again on this machine");
  }
  return *sets[isa].kernels;
}

}  // namespace pagefold
