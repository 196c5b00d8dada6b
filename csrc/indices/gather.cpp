#include "gather.h"

#include <atomic>
#include <cstring>

#include "errors.h"
#include "threads.h"

namespace pagefold {
namespace {

// Calls `work` with a zero of the view's integer type.
template <int Rank, class Work>
auto with_item_type(const View<Rank>& view, const Work& work) {
  return view.item_size == 4 ? work(int32_t{}) : work(int64_t{});
}

// Calls `take(j, value)` for the run's values in order, before any mapping.
template <class Entry, class Take>
PAGEFOLD_INLINE void read_values(const Source& source, const Run& run, const Take& take) {
  const auto* entries = reinterpret_cast<const Entry*>(source.table.address(run.row));
  const int64_t stride = source.table.strides[1], expand = source.expand, sample = source.sample;
  const int64_t first = run.first, count = run.count;
  if (expand > 1) {
    int64_t column = first / expand, offset = first % expand;
    for (int64_t done = 0; done < count; ++column, offset = 0) {
      const int64_t length = std::min(expand - offset, count - done);
      const auto slot = std::uint64_t(entries[column * stride]) * expand + offset;  // unsigned: garbage may wrap
      for (int64_t j = 0; j < length; ++j) take(done + j, static_cast<int64_t>(slot + j));
      done += length;
    }
  } else if (sample > 1) {
    for (int64_t j = 0; j < count; ++j) take(j, entries[(first + j) * sample * stride] / sample);
  } else {
    for (int64_t j = 0; j < count; ++j) take(j, entries[(first + j) * stride]);
  }
}

template <class Entry, class Index>
void write_values(const Source& source, const Run& run, Index* out, int64_t stride) {
  const bool verbatim = std::is_same_v<Entry, Index> && source.expand == 1 && source.sample == 1;
  if (const View<1> mapping = source.mapping) {
    read_values<Entry>(source, run, [=](int64_t j, int64_t value) {
      out[j * stride] = static_cast<Index>(value < 0 ? -1 : mapping.integer(value));
    });
  } else if (stride != 1) {
    read_values<Entry>(source, run, [=](int64_t j, int64_t value) { out[j * stride] = static_cast<Index>(value); });
  } else if (verbatim && source.table.strides[1] == 1) {
    std::memcpy(out, source.table.address(run.row, run.first), run.count * sizeof(Index));
  } else {
    read_values<Entry>(source, run, [=](int64_t j, int64_t value) { out[j] = static_cast<Index>(value); });
  }
}

// Cuts the runs, laid end to end, into equal tasks, so that one long run is shared out like many short ones.
template <class Work>
void share_runs(const Threads& threads, const std::vector<Run>& runs, int64_t target_stride, const Work& work) {
  std::vector<int64_t> starts(runs.size() + 1);
  for (std::size_t index = 0; index < runs.size(); ++index) starts[index + 1] = starts[index] + runs[index].count;
  const int64_t total = starts.back(), tasks = (total + kIndicesPerTask - 1) / kIndicesPerTask;
  share_out(threads, workers_for(threads, tasks), tasks, [&](int64_t task, int64_t) {
    const int64_t begin = task * kIndicesPerTask, end = std::min(begin + kIndicesPerTask, total);
    for (auto index = std::ranges::upper_bound(starts, begin) - starts.begin() - 1; starts[index] < end; ++index) {
      const Run& run = runs[index];
      const int64_t skipped = std::max<int64_t>(begin - starts[index], 0);
      const int64_t count = std::min(run.count, end - starts[index]) - skipped;
      work(Run{run.row, run.first + skipped, count, run.target + skipped * target_stride});
    }
  });
}

// Whether all values lie in `[0, highest]`. Sign bits are merged, not compared, which every vector unit can do.
template <class Entry>
bool all_within(const Source& source, const Run& run, Entry highest) {
  using Bits = std::make_unsigned_t<Entry>;
  Bits signs = 0;
  const auto* entries = reinterpret_cast<const Entry*>(source.table.address(run.row, run.first * source.sample));
  const int64_t stride = source.table.strides[1] * source.sample;
#pragma GCC unroll 4
  for (int64_t j = 0; j < run.count; ++j) signs |= Bits(entries[j * stride]) | (highest - Bits(entries[j * stride]));
  return static_cast<Entry>(signs) >= 0;
}

}  // namespace

std::optional<Stray> find_stray_entry(const Threads& threads, const Source& source, const std::vector<Run>& runs,
                                      int64_t highest) {
  std::atomic<bool> found{false};
  share_runs(threads, runs, 0, [&](const Run& run) {
    const bool clean = with_item_type(source.table, [&]<class Entry>(Entry) {
      return all_within(source, run, static_cast<Entry>(std::min<int64_t>(highest, std::numeric_limits<Entry>::max())));
    });
    if (!clean) found.store(true, std::memory_order_relaxed);
  });
  if (!found) return {};
  for (const Run& run : runs) {
    for (int64_t index = run.first; index < run.first + run.count; ++index) {
      const int64_t column = index * source.sample, entry = source.table.integer(run.row, column);
      if (entry < 0 || entry > highest) return Stray{run.row, column, entry};
    }
  }
  return {};
}

std::optional<Stray> find_unmapped(const Threads& threads, const Source& source, const std::vector<Run>& runs,
                                   int64_t mapping_size) {
  const auto first_in = [&](const Run& run) {
    std::optional<Stray> stray;
    with_item_type(source.table, [&]<class Entry>(Entry) {
      read_values<Entry>(source, run, [&](int64_t j, int64_t value) {
        if (value >= mapping_size && !stray) stray = Stray{run.row, (run.first + j) / source.expand, value};
      });
    });
    return stray;
  };
  std::atomic<bool> found{false};
  share_runs(threads, runs, 0, [&](const Run& run) {
    if (first_in(run)) found.store(true, std::memory_order_relaxed);
  });
  if (!found) return {};
  for (const Run& run : runs) {
    if (const auto stray = first_in(run)) return stray;
  }
  return {};
}

void check_page_runs(const Threads& threads, const View<2>& page_table, const std::vector<Run>& runs,
                     int64_t last_page) {
  if (const auto stray = find_stray_entry(threads, {page_table}, runs, last_page)) {
    refuse("page_table[", stray->row, ", ", stray->column, "] is ", stray->value, ": name a page from 0 to ", last_page,
           " wherever a key is seen");
  }
}

void gather(const Source& source, const Run& run, const View<1>& out) {
  if (!run.count) return;
  with_item_type(source.table, [&]<class Entry>(Entry) {
    with_item_type(out, [&]<class Index>(Index) {
      write_values<Entry>(source, run, reinterpret_cast<Index*>(out.data) + run.target, out.strides[0]);
    });
  });
}

void gather(const Threads& threads, const Source& source, const std::vector<Run>& runs, const View<1>& out) {
  share_runs(threads, runs, out.strides[0], [&](const Run& run) { gather(source, run, out); });
}

}  // namespace pagefold
