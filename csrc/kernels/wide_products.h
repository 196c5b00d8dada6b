// The inner loop of the wide kernel, a register-blocked matrix product.
#pragma once

#include "arithmetic.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr int kWideBlock = 96;
// The most vectors of query rows that a product takes at once.
constexpr int kPanelVectors = kRegisters / 8;
constexpr int kPanelRows = kPanelVectors * kLanes;

// How many sums of `Vectors` vectors each fill three quarters of the registers. Operands take the rest.
template <int Vectors>
constexpr int kProductItems = Vectors == 1 ? 8 : kRegisters * 3 / 4 / Vectors;

// Covers `items` with calls of `visit<Count>(first)`, where `Count` is `Most` for as long as that fits.
template <int Most, class Visit>
PAGEFOLD_INLINE void for_each_group(Range items, Visit visit) {
  for (; items.begin + Most <= items.end; items.begin += Most) visit.template operator()<Most>(items.begin);
  if constexpr (Most > 1) for_each_group<(Most > 4 ? 4 : Most / 2)>(items, visit);
}

// A matrix whose operands are broadcast one by one.
struct Scalars {
  const float* data;
  int64_t item_stride, step_stride;
};

// For each of `Items` items and `Vectors` vectors, sums `a[item][step] * b[step][vector]` over the steps, and calls
// `finish(vector, its sums)`. There is at least one step.
template <class Arithmetic, int Items, int Vectors, class Finish>
PAGEFOLD_INLINE void multiply(Scalars a, const Floats* b, int steps, Finish finish) {
  Floats sums[Vectors][Items] = {};
  const Floats* const end = b + steps * Vectors;
  do {
    Floats rows[Vectors];
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) rows[j] = b[j];
    PAGEFOLD_UNROLL for (int i = 0; i < Items; ++i) {
      const Floats scalar = splat(a.data[i * a.item_stride]);
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) sums[j][i] = Arithmetic::dot(sums[j][i], scalar, rows[j]);
    }
    a.data += a.step_stride;
    b += Vectors;
  } while (b != end);
  PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) finish(j, sums[j]);
}

}  // namespace pagefold::PAGEFOLD_ISA
