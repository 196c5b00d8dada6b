#include "isa.h"

#include <array>

#include "errors.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace pagefold {

namespace avx512_bf16 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }

namespace {

std::array<Isa, 4> detect() {
  std::array<Isa, 4> sets{{{"avx512_bf16", {}}, {"avx512", {}}, {"avx2", {}}, {"portable", &portable::kernels}}};
#ifdef __x86_64__
  // The builtin also asks whether the system saves the wide registers, but not every compiler's knows F16C.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) sets[0].kernels = &avx512_bf16::kernels;
  if (has_avx512) sets[1].kernels = &avx512::kernels;
  if (has_avx2) sets[2].kernels = &avx2::kernels;
#endif
  return sets;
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
