// Prefetches beside tile products.
#pragma once

#include "tile.h"

namespace pagefold::PAGEFOLD_ISA {

// As `Lookahead`, but in pairs of cache lines: tile loads wait for the fill buffers that a burst of prefetches holds.
// Small, so that a loop can keep a copy in registers.
class Trickle {
 public:
  static constexpr int kFetch = 2 * kCacheLine;
  static int fetches_in(int64_t columns, int64_t item_size) { return ceil_div(int(columns * item_size), kFetch); }

  explicit Trickle(const std::byte** fetches) : first_(fetches), next_(fetches), end_(fetches) {}

  void clear() { next_ = end_ = first_; }
  void add(const std::byte* row, int64_t bytes) { add_streams(&row, 1, 0, bytes); }

  // Takes `kFetch` bytes from each of `count` rows in turn.
  PAGEFOLD_INLINE void add_streams(const std::byte* const* rows, int count, int64_t offset, int64_t bytes) {
    const std::byte** end = end_;
    for (int64_t at = offset; at < offset + bytes; at += kFetch) {
      for (int i = 0; i < count; ++i) *end++ = rows[i] + at;
    }
    end_ = end;
  }

  // Evenly, since memory would stand idle once they ran out.
  void spread_over(int calls) {
    per_call_ = ceil_div<std::ptrdiff_t>((end_ - first_) << kFractionBits, max(calls, 1));
    due_ = 0;
  }

  PAGEFOLD_INLINE void advance() {
    due_ += per_call_;
    for (const auto* const end = first_ + min(due_ >> kFractionBits, end_ - first_); next_ < end; ++next_) {
      prefetch<kIntoL2>(*next_, kFetch);
    }
  }

 private:
  static constexpr int kFractionBits = 16;
  const std::byte **first_, **next_, **end_;
  std::ptrdiff_t per_call_ = 0, due_ = 0;  // fetches, with a fraction
};

}  // namespace pagefold::PAGEFOLD_ISA
