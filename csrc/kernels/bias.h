// The terms that a `ScoreBias` adds to scores. They are read where they lie, a vector of keys at a time.
#pragma once

#include "softmax.h"

namespace pagefold::PAGEFOLD_ISA {

// For the keys at `positions`, one in each lane.
class BiasTerms {
 public:
  PAGEFOLD_INLINE BiasTerms(const Attention& call, Ints positions)
      : call_(call),
        positions_(positions),
        consecutive_(!any_greater(abs(to_floats(positions - positions[0] - lane_numbers())), Floats{})) {}

  // Of one row, in the units of scores.
  template <class Format>
  PAGEFOLD_INLINE Floats of(int64_t token, int64_t head) const {
    const ScoreBias& bias = call_.bias;
    const std::byte* const values = bias.values.address(token, head);
    const int32_t position = call_.reads.rows[token].position, width = int32_t(bias.width);
    const int32_t lowest = bias.by_distance ? position - positions_[kLanes - 1] : positions_[0];
    if (consecutive_ && lowest >= 0 && lowest <= width - kLanes) {
      const Floats found = load<Format>(values, lowest, kLanes);
      return Knee::score(bias.by_distance ? shuffle<[](int lane) { return kLanes - 1 - lane; }>(found, found) : found);
    }
    const Ints wanted = bias.by_distance ? position - positions_ : positions_;
    const Ints inside = (wanted >= 0) & (wanted < width), index = wanted & inside;
    using Raw = typename Format::Raw;
    using Item = decltype([](Raw raw) { return raw[0]; }(Raw{}));
    const auto item = [&](int lane) PAGEFOLD_INLINE_LAMBDA {
      return read<Item>(values + int64_t{index[lane]} * kItemSize<Format>);
    };
    return Knee::score(Floats(Ints(Format::decode(Raw{PAGEFOLD_EACH_LANE(item)})) & inside));
  }

  // A key that either hides stays hidden, whatever the other holds.
  PAGEFOLD_INLINE static Floats add(Floats score, Floats term) {
    return (score == -kInfinity) | (term == -kInfinity) ? splat(-kInfinity) : score + term;
  }

 private:
  const Attention& call_;
  Ints positions_;
  bool consecutive_;
};

}  // namespace pagefold::PAGEFOLD_ISA
