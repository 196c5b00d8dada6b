// Scores for the wide kernel with the bits of the narrow kernel's, which invariant plans need.
//
// There each lane sums its own columns of a key, and `write_totals` adds the lanes up in pairs. Here a lane is a query
// row, so the same sums are made one after another.
#pragma once

#include "band.h"
#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

class LaneOrder {
 public:
  // A step is `depth` columns.
  LaneOrder(int steps, bool even_then_odd) {
    const int in_a_row = even_then_odd ? 2 : 1;  // the consecutive steps that a lane takes
    for (int turn = 0, count = 0; turn < kLanes; ends_[turn++] = std::uint16_t(count)) {
      for (int first = lane_of_turn(turn) * in_a_row; first < steps; first += kLanes * in_a_row) {
        for (int step = first; step < min(first + in_a_row, steps); ++step) steps_[count++] = std::uint16_t(step);
      }
    }
  }

  // As `multiply`, where `a` has a step stride of 1.
  template <class Arithmetic, int Items, int Vectors, class Finish>
  PAGEFOLD_INLINE void multiply(Scalars a, const Floats* b, Finish finish) const {
    Floats waiting[__builtin_ctz(kLanes)][Vectors][Items];  // [level] the totals of 2^level lanes
    const std::uint16_t* step = steps_;
    for (int turn = 0;; ++turn) {
      Floats sums[Vectors][Items] = {};
      for (const std::uint16_t* const end = steps_ + ends_[turn]; step < end; ++step) {
        const float* scalars = a.data + *step;
        const Floats* vectors = b + *step * Vectors;
        asm("" : "+r"(scalars), "+r"(vectors));  // or GCC computes each address afresh
        add_step<Arithmetic>(sums, scalars, a.item_stride, vectors);
      }
      int level = 0;
      for (; turn >> level & 1; ++level) {
        for_each_sum(sums, [&](Floats& sum, int j, int i) { sum += waiting[level][j][i]; });
      }
      if (turn == kLanes - 1) {
        PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) finish(j, sums[j]);
        return;
      }
      for_each_sum(sums, [&](Floats& sum, int j, int i) { waiting[level][j][i] = sum; });
    }
  }

 private:
  // Neighbouring turns, then neighbouring pairs of them and so on, are what `write_totals` adds.
  static int lane_of_turn(int turn) {
    const auto swapped = [](int two_bits) { return two_bits % 2 * 2 + two_bits / 2; };
    return swapped(turn % 4) + 4 * (kLanes == 16 ? swapped(turn / 4) : turn / 4);
  }

  std::uint16_t steps_[kMaxKeyDim];  // by turn
  std::uint16_t ends_[kLanes];       // of each turn's
};

}  // namespace pagefold::PAGEFOLD_ISA
