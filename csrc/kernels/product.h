// The register-blocked matrix product of the wide kernel.
#pragma once

#include "arithmetic.h"

namespace pagefold::PAGEFOLD_ISA {

// The most vectors of query rows that a product takes at once.
constexpr int kPanelVectors = kRegisters / 8;
constexpr int kPanelRows = kPanelVectors * kLanes;

// How many sums of `Vectors` vectors each fill three quarters of the registers. Operands take the rest.
template <int Vectors>
constexpr int kProductItems = Vectors == 1 ? 8 : kRegisters * 3 / 4 / Vectors;

// A matrix whose operands are broadcast one by one.
struct Scalars {
  const float* data;
  int64_t item_stride, step_stride;
};

// For each of `Items` items and `Vectors` vectors, sums `a[item][step] * b[step][vector]` over the steps, and calls
// `finish(item, vector, sum)`.
template <class Arithmetic, int Items, int Vectors, class Finish>
PAGEFOLD_INLINE void multiply(Scalars a, const Floats* b, int steps, Finish finish) {
  Floats sums[Items][Vectors] = {};
  const Floats* const end = b + steps * Vectors;
  do {
    Floats rows[Vectors];
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) rows[j] = b[j];
    PAGEFOLD_UNROLL for (int i = 0; i < Items; ++i) {
      const Floats scalar = splat(a.data[i * a.item_stride]);
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = Arithmetic::dot(sums[i][j], scalar, rows[j]);
    }
    a.data += a.step_stride;
    b += Vectors;
  } while (b != end);
  PAGEFOLD_UNROLL for (int i = 0; i < Items; ++i) {
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) finish(i, j, sums[i][j]);
  }
}

}  // namespace pagefold::PAGEFOLD_ISA
