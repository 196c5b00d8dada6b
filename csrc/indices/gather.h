// The kernel under all index builders: slices of a table's rows, written out as indices.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <type_traits>
#include <vector>

#include "threads.h"
#include "views.h"

namespace pagefold {

// The vector that every CPU has. These loops wait for memory, so they are not compiled for each instruction set.
template <class Item>
using Lanes [[gnu::vector_size(16)]] = Item;
template <class Item>
constexpr int kLanes = 16 / sizeof(Item);

// Writes `first, first + 1, ...`, wrapping round.
template <class Index>
PAGEFOLD_INLINE void count_up(Index* out, Index first, int64_t length) {
  using Item = std::make_unsigned_t<Index>;
  constexpr int kCount = kLanes<Item>;
  if (length < kCount) {
    for (int64_t j = 0; j < length; ++j) out[j] = static_cast<Index>(Item(first) + j);
    return;
  }
  Lanes<Item> lanes{};
  for (int lane = 0; lane < kCount; ++lane) lanes[lane] = lane;
  lanes += Item(first);
  const Lanes<Item> last = lanes + Item(length - kCount);  // overlaps what comes before, so that there is no tail
  int64_t j = 0;
  for (; j + 16 <= length; j += 16) {
    for (int at = 0; at < 16; at += kCount, lanes += Item{kCount}) {
      std::memcpy(out + j + at, &lanes, sizeof lanes);
    }
  }
  if (j == length) return;
  for (; j + kCount < length; j += kCount, lanes += Item{kCount}) std::memcpy(out + j, &lanes, sizeof lanes);
  std::memcpy(out + length - kCount, &last, sizeof last);
}

// Calls `work(begin, end)` for equal shares of `[0, items)`, one for each thread that is worth waking. Indices all cost
// the same, and a fixed share keeps a core on the memory that it has just checked. `work` may be repeated.
template <class Work>
void share_evenly(const Threads& threads, int64_t items, int64_t indices_per_item, Work work) {
  constexpr int64_t kIndicesPerThread = 1 << 16;  // about 5 us
  const int64_t shares = std::min(items * indices_per_item / kIndicesPerThread, threads.count);
  const auto job = [](int64_t begin, int64_t end, void* context) { (*static_cast<Work*>(context))(begin, end); };
  if (shares < 2 || !parallel_for(threads, items, (items + shares - 1) / shares, job, &work)) work(0, items);
}

// A table whose rows are read as sequences of values. At most one of `expand` and `sample` is above 1.
struct Source {
  View<2> table;
  int64_t expand = 1;  // entries are pages of this size, and value i is the slot of position i
  int64_t sample = 1;  // entries are slots, and value i is the page, of this size, of position i * sample; a power of 2
  View<1> mapping{};   // a value v becomes mapping[v], or -1 if it is negative
};

// Values `[first, first + count)` of a row. The first goes `target` items after the start of the output.
struct Slice {
  int64_t row, first, count, target;
};

struct Stray {
  int64_t row, column, value;
};

// The first entry that the slices read outside `[0, highest]`. The source does not expand.
std::optional<Stray> find_stray_entry(const Threads& threads, const Source& source, const std::vector<Slice>& slices,
                                      int64_t highest);

// The first value that is past the end of the mapping, or that, once mapped, does not fit `item_size` bytes. The source
// does not sample.
std::optional<Stray> find_unwritable(const Threads& threads, const Source& source, const std::vector<Slice>& slices,
                                     int64_t mapping_size, int64_t item_size);

// Values are cast to the type of `out`. Slices have disjoint targets.
void gather(const Threads& threads, const Source& source, const std::vector<Slice>& slices, const View<1>& out);

// One slice, on the calling thread.
void gather(const Source& source, const Slice& slice, const View<1>& out);

// Refuses slices of a page table that hold a page outside `[0, last_page]`.
void check_page_slices(const Threads& threads, const View<2>& page_table, const std::vector<Slice>& slices,
                       int64_t last_page);

}  // namespace pagefold
