#include "gather.h"

#include <atomic>
#include <bit>
#include <cstring>

#include "errors.h"

namespace pagefold {
namespace {

// Calls `work` with a zero of the view's integer type.
template <int Rank, class Work>
auto with_item_type(const View<Rank>& view, const Work& work) {
  return view.item_size == 4 ? work(int32_t{}) : work(int64_t{});
}

// For a source that expands: calls `take(j, slot, length)` for the slice's part of each page. Slots are unsigned, since
// those of an unchecked entry may wrap.
template <class Entry, class Take>
PAGEFOLD_INLINE void read_pages(const Source& source, const Slice& slice, const Take& take) {
  const int64_t stride = source.table.strides[1], size = source.expand;
  const int64_t count = slice.count, offset = slice.first % size;
  const auto* entry = reinterpret_cast<const Entry*>(source.table.address(slice.row, slice.first / size));
  int64_t j = std::min(size - offset, count);
  if (j) take(0, std::uint64_t(*entry) * size + offset, j);
  for (; j + size <= count; j += size) take(j, std::uint64_t(*(entry += stride)) * size, size);
  if (j < count) take(j, std::uint64_t(entry[stride]) * size, count - j);
}

// Calls `take(j, value)` for the slice's values in order, before any mapping.
template <class Entry, class Take>
PAGEFOLD_INLINE void read_values(const Source& source, const Slice& slice, const Take& take) {
  if (source.expand > 1) {
    return read_pages<Entry>(source, slice, [&](int64_t j, std::uint64_t slot, int64_t length) {
      for (int64_t offset = 0; offset < length; ++offset) take(j + offset, static_cast<int64_t>(slot + offset));
    });
  }
  const auto* entries = reinterpret_cast<const Entry*>(source.table.address(slice.row, slice.first * source.sample));
  const int64_t stride = source.table.strides[1] * source.sample, count = slice.count;
  const int shift = std::countr_zero(std::uint64_t(source.sample));
  for (int64_t j = 0; j < count; ++j) take(j, entries[j * stride] >> shift);
}

template <class Entry, class Index>
void write_values(const Source& source, const Slice& slice, Index* out, int64_t stride) {
  const bool verbatim = std::is_same_v<Entry, Index> && source.sample == 1;
  if (const View<1> mapping = source.mapping) {
    read_values<Entry>(source, slice, [=](int64_t j, int64_t value) {
      out[j * stride] = static_cast<Index>(value < 0 ? -1 : mapping.integer(value));
    });
  } else if (stride != 1) {
    read_values<Entry>(source, slice, [=](int64_t j, int64_t value) { out[j * stride] = static_cast<Index>(value); });
  } else if (source.expand > 1) {
    read_pages<Entry>(source, slice, [=](int64_t j, std::uint64_t slot, int64_t length) {
      count_up(out + j, static_cast<Index>(slot), length);
    });
  } else if (verbatim && source.table.strides[1] == 1) {
    std::memcpy(out, source.table.address(slice.row, slice.first), slice.count * sizeof(Index));
  } else {
    read_values<Entry>(source, slice, [=](int64_t j, int64_t value) { out[j] = static_cast<Index>(value); });
  }
}

// Cuts the slices, laid end to end, into equal shares, so that one long slice is shared out like many short ones.
template <class Work>
void share_slices(const Threads& threads, const std::vector<Slice>& slices, int64_t target_stride, const Work& work) {
  std::vector<int64_t> starts(slices.size() + 1);
  for (std::size_t index = 0; index < slices.size(); ++index) starts[index + 1] = starts[index] + slices[index].count;
  share_evenly(threads, starts.back(), 1, [&](int64_t begin, int64_t end) {
    for (auto index = std::ranges::upper_bound(starts, begin) - starts.begin() - 1; starts[index] < end; ++index) {
      const Slice& slice = slices[index];
      const int64_t skipped = std::max<int64_t>(begin - starts[index], 0);
      const int64_t count = std::min(slice.count, end - starts[index]) - skipped;
      work(Slice{slice.row, slice.first + skipped, count, slice.target + skipped * target_stride});
    }
  });
}

// The bits of the entries that a slice reads, joined: an upper bound on them, or negative if one is.
template <class Entry>
int64_t joined_bits(const Source& source, const Slice& slice) {
  const auto* entries = reinterpret_cast<const Entry*>(source.table.address(slice.row, slice.first * source.sample));
  const int64_t stride = source.table.strides[1] * source.sample;
  Entry bits = 0;
  int64_t j = 0;
  if (stride == 1) {
    Lanes<Entry> joined[4]{};  // independent, so that loads set the pace
    for (; j + 4 * kLanes<Entry> <= slice.count; j += 4 * kLanes<Entry>) {
      for (int i = 0; i < 4; ++i) {
        Lanes<Entry> lanes;
        std::memcpy(&lanes, entries + j + i * kLanes<Entry>, sizeof lanes);
        joined[i] |= lanes;
      }
    }
    for (int lane = 0; lane < kLanes<Entry>; ++lane) bits |= (joined[0] | joined[1] | joined[2] | joined[3])[lane];
  }
  for (; j < slice.count; ++j) bits |= entries[j * stride];
  return bits;
}

}  // namespace

std::optional<Stray> find_stray_entry(const Threads& threads, const Source& source, const std::vector<Slice>& slices,
                                      int64_t highest) {
  std::atomic<bool> doubtful{false};
  share_slices(threads, slices, 0, [&](const Slice& slice) {
    const int64_t bits =
        with_item_type(source.table, [&](auto zero) { return joined_bits<decltype(zero)>(source, slice); });
    if (bits < 0 || bits > highest) doubtful.store(true, std::memory_order_relaxed);
  });
  if (!doubtful) return {};
  for (const Slice& slice : slices) {
    for (int64_t index = slice.first; index < slice.first + slice.count; ++index) {
      const int64_t column = index * source.sample, entry = source.table.integer(slice.row, column);
      if (entry < 0 || entry > highest) return Stray{slice.row, column, entry};
    }
  }
  return {};
}

std::optional<Stray> find_unwritable(const Threads& threads, const Source& source, const std::vector<Slice>& slices,
                                     int64_t mapping_size, int64_t item_size) {
  const View<1> mapping = source.mapping;
  const bool narrows =
      item_size == 4 && (mapping ? mapping.item_size == 8 : source.table.item_size == 8 || source.expand > 1);
  if (!mapping && !narrows) return {};
  const auto first_in = [&](const Slice& slice) {
    std::optional<Stray> stray;
    const auto test = [&](int64_t j, int64_t value) {
      const auto wraps = [&](int64_t written) { return narrows && written != static_cast<int32_t>(written); };
      const bool wrong = mapping ? value >= mapping_size || (narrows && value >= 0 && wraps(mapping.integer(value)))
                                 : wraps(value);
      if (wrong && !stray) stray = Stray{slice.row, (slice.first + j) / source.expand, value};
    };
    with_item_type(source.table, [&]<class Entry>(Entry) {
      if (mapping || source.expand == 1) return read_values<Entry>(source, slice, test);
      read_pages<Entry>(source, slice, [&](int64_t j, std::uint64_t slot, int64_t length) {
        test(j, static_cast<int64_t>(slot));
        test(j, static_cast<int64_t>(slot + length - 1));
      });
    });
    return stray;
  };
  std::atomic<bool> found{false};
  share_slices(threads, slices, 0, [&](const Slice& slice) {
    if (first_in(slice)) found.store(true, std::memory_order_relaxed);
  });
  if (!found) return {};
  for (const Slice& slice : slices) {
    if (const auto stray = first_in(slice)) return stray;
  }
  return {};
}

void check_page_slices(const Threads& threads, const View<2>& page_table, const std::vector<Slice>& slices,
                       int64_t last_page) {
  if (const auto stray = find_stray_entry(threads, {page_table}, slices, last_page)) {
    refuse("page_table[", stray->row, ", ", stray->column, "] is ", stray->value, ": name a page from 0 to ", last_page,
           " wherever a key is seen");
  }
}

void gather(const Source& source, const Slice& slice, const View<1>& out) {
  if (!slice.count) return;
  with_item_type(source.table, [&]<class Entry>(Entry) {
    with_item_type(out, [&]<class Index>(Index) {
      write_values<Entry>(source, slice, reinterpret_cast<Index*>(out.data) + slice.target, out.strides[0]);
    });
  });
}

void gather(const Threads& threads, const Source& source, const std::vector<Slice>& slices, const View<1>& out) {
  share_slices(threads, slices, out.strides[0], [&](const Slice& slice) { gather(source, slice, out); });
}

}  // namespace pagefold
