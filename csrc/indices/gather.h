// The kernel under all index builders: runs of a table's rows, written out as indices.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "arguments.h"

namespace pagefold {

constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

// Calls `work(begin, end)` for equal shares of `[0, items)`, one for each thread that is worth waking. Indices all cost
// the same, and a fixed share keeps a core on the memory that it has just checked. `work` may be repeated.
template <class Work>
void share_evenly(const Threads& threads, int64_t items, int64_t indices_per_item, Work work) {
  constexpr int64_t kIndicesPerThread = 1 << 16;  // about 5 us
  const int64_t shares = std::min(items * indices_per_item / kIndicesPerThread, threads.count);
  const auto job = [](int64_t begin, int64_t end, void* context) { (*static_cast<Work*>(context))(begin, end); };
  const bool shared = shares > 1 && threads.parallel_for;
  if (!shared || threads.parallel_for(0, items, (items + shares - 1) / shares, job, &work) != 0) work(0, items);
}

// A table whose rows are read as sequences of values. At most one of `expand` and `sample` is above 1.
struct Source {
  View<2> table;
  int64_t expand = 1;  // entries are pages of this size, and value i is the slot of position i
  int64_t sample = 1;  // entries are slots, and value i is the page, of this size, of position i * sample; a power of 2
  View<1> mapping{};   // a value v becomes mapping[v], or -1 if it is negative
};

// Values `[first, first + count)` of a row. The first goes `target` items after the start of the output.
struct Run {
  int64_t row, first, count, target;
};

struct Stray {
  int64_t row, column, value;
};

// The first entry that the runs read outside `[0, highest]`. The source does not expand.
std::optional<Stray> find_stray_entry(const Threads& threads, const Source& source, const std::vector<Run>& runs,
                                      int64_t highest);

// The first value past the end of the mapping. The source does not sample.
std::optional<Stray> find_unmapped(const Threads& threads, const Source& source, const std::vector<Run>& runs,
                                   int64_t mapping_size);

// Values are cast to the type of `out`. Runs have disjoint targets.
void gather(const Threads& threads, const Source& source, const std::vector<Run>& runs, const View<1>& out);

// One run, on the calling thread.
void gather(const Source& source, const Run& run, const View<1>& out);

// Refuses runs of a page table that hold a page outside `[0, last_page]`.
void check_page_runs(const Threads& threads, const View<2>& page_table, const std::vector<Run>& runs,
                     int64_t last_page);

}  // namespace pagefold
