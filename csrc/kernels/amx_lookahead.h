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

  void spread_over(int calls) { per_call_ = ceil_div(int(end_ - first_), max(calls, 1)); }

  PAGEFOLD_INLINE void advance() {
    for (const auto* const end = next_ + min(per_call_, end_ - next_); next_ < end; ++next_) {
      prefetch<kIntoL2>(*next_, kFetch);
    }
  }

 private:
  const std::byte **first_, **next_, **end_;
  std::ptrdiff_t per_call_ = 0;
};

}  // namespace pagefold::PAGEFOLD_ISA
