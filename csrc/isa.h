// The instruction sets of this build, best first.
#pragma once

#include <span>

#include "work.h"

namespace pagefold {

struct Isa {
  const char* name;
  const Kernels* kernels;  // null if this CPU or this build lacks it
};

std::span<const Isa> instruction_sets();

// The index of the one that plans take unless another is asked for.
int best_isa();

// Throws if `isa` does not index an instruction set that this CPU has.
const Kernels& kernels_of(int64_t isa);

}  // namespace pagefold
