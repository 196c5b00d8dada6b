// Prefetches that run in the shadow of a kernel's products.
#pragma once

#include "vector.h"

namespace pagefold::PAGEFOLD_ISA {

// Up to `Capacity` rows that will soon be needed, fetched a few at a time. They lie too far apart for the hardware to
// foresee them. They will not last in L1, but measured on Zen 5, rows prefetched only into L2 were still slow to load.
template <int Capacity>
class Lookahead {
 public:
  void clear() { next_ = count_ = 0; }
  void add(const std::byte* row, int64_t bytes) { rows_[count_++] = {row, int(bytes)}; }
  void spread_over(int calls) { rows_per_call_ = ceil_div(count_, max(calls, 1)); }

  PAGEFOLD_INLINE void advance() {
    for (const int end = min(next_ + rows_per_call_, count_); next_ < end; ++next_) {
      prefetch<kIntoL1>(rows_[next_].data, rows_[next_].bytes);
    }
  }

 private:
  struct {
    const std::byte* data;
    int bytes;
  } rows_[Capacity];
  int next_ = 0, count_ = 0, rows_per_call_ = 0;
};

}  // namespace pagefold::PAGEFOLD_ISA
