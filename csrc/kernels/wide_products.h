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

// Adds `a[item] * b[vector]` to `sums[vector][item]`.
template <class Arithmetic, int Vectors, int Items>
PAGEFOLD_INLINE void add_step(Floats (&sums)[Vectors][Items], const float* a, int64_t item_stride, const Floats* b) {
  Floats rows[Vectors];
  PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) rows[j] = b[j];
  PAGEFOLD_UNROLL for (int i = 0; i < Items; ++i) {
    const Floats scalar = splat(a[i * item_stride]);
    PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) sums[j][i] = Arithmetic::dot(sums[j][i], scalar, rows[j]);
  }
}

// Adds `a[item][step] * b[step][vector]` to `sums[vector][item]`, step by step. There is at least one step.
template <class Arithmetic, int Vectors, int Items>
PAGEFOLD_INLINE void accumulate(Floats (&sums)[Vectors][Items], Scalars a, const Floats* b, int steps) {
  const Floats* const end = b + steps * Vectors;
  do {
    add_step<Arithmetic>(sums, a.data, a.item_stride, b);
    a.data += a.step_stride;
  } while ((b += Vectors) != end);
}

// The same from 0. Calls `finish(vector, its sums)` for each vector.
template <class Arithmetic, int Items, int Vectors, class Finish>
PAGEFOLD_INLINE void multiply(Scalars a, const Floats* b, int steps, Finish finish) {
  Floats sums[Vectors][Items] = {};
  accumulate<Arithmetic>(sums, a, b, steps);
  PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) finish(j, sums[j]);
}

}  // namespace pagefold::PAGEFOLD_ISA
