#include <memory>
#include <utility>

#include "builders.h"
#include "errors.h"
#include "gather.h"

namespace pagefold {
namespace {

// Where a slice's `count` values go.
int64_t target_of(const Slices& call, int64_t number, int64_t count) {
  if (!call.offsets) {
    if (count > call.out.columns()) {
      refuse(call.out.name(), " has ", call.out.columns(), " columns but ", call.lens.name(), "[", number, "] needs ",
             count, ": widen it");
    }
    return number * call.out.row_stride;
  }
  const int64_t offset = call.offsets[number];
  if (offset < 0) refuse(call.offsets.name(), "[", number, "] is ", offset, ": pass at least 0");
  if (offset > call.out.columns() - count) {
    refuse(call.out.name(), " has ", call.out.columns(), " elements but ", call.offsets.name(), "[", number,
           "] puts ", count, " at ", offset, ": lengthen it, or correct the offset");
  }
  return offset * call.out.first.stride;
}

Slice slice_of(const Slices& call, int64_t number) {
  const int64_t length = call.lens[number];
  if (length <= 0) return {};
  const int64_t row = call.rows[number], start = call.starts ? call.starts[number] : 0;
  if (row < 0 || row >= call.table.rows) {
    refuse(call.rows.name(), "[", number, "] is ", row, " but ", call.table.name(), " has ", call.table.rows,
           " rows: name one of them");
  }
  const int64_t positions = std::min(std::min(call.table.columns(), kMaxIndex) * call.expand, kMaxIndex);
  if (start < 0 || start > positions) {
    refuse(call.starts.name(), "[", number, "] is ", start, ": pass one of a row's ", positions, " positions");
  }
  if (length > positions - start) {
    refuse(call.lens.name(), "[", number, "] is ", length, ", from position ", start, ", but a row of ",
           call.table.name(), " holds ", positions, ": widen the table, or correct the length");
  }
  if (start % call.sample) {
    refuse(call.starts.name(), "[", number, "] is ", start, ": round it down to a multiple of the page size, ",
           call.sample);
  }
  const int64_t count = std::min((length + call.sample - 1) / call.sample, call.max_count);
  return {row, start / call.sample, count, target_of(call, number, count)};
}

// Threads would race for an element that two slices write.
void check_disjoint(const Slices& call, const std::vector<Slice>& slices) {
  std::vector<std::pair<int64_t, int64_t>> order;  // offset, number
  for (int64_t number = 0; number < call.batch; ++number) {
    if (slices[number].count) order.emplace_back(call.offsets[number], number);
  }
  if (!std::ranges::is_sorted(order)) std::ranges::sort(order);
  for (std::size_t index = 1; index < order.size(); ++index) {
    const auto [earlier_offset, earlier] = order[index - 1];
    const auto [offset, number] = order[index];
    if (offset < earlier_offset + slices[earlier].count) {
      refuse(call.offsets.name(), "[", number, "] is ", offset, " but segment ", earlier, " runs up to ",
             earlier_offset + slices[earlier].count, ": pass the running sum of ", call.lens.name());
    }
  }
}

// The highest entry of a table whose pages, of `sample` slots, `out` can hold.
int64_t highest_slot(const Slices& call, int64_t sample) {
  return call.out.first.item_size == 4 ? (kMaxIndex + 1) * sample - 1 : std::numeric_limits<int64_t>::max();
}

void check_sampled(const Slices& call, const Source& source, const std::vector<Slice>& slices) {
  if (const auto stray = find_stray_entry(call.threads, source, slices, highest_slot(call, call.sample))) {
    refuse(call.table.name(), "[", stray->row, ", ", stray->column, "] is ", stray->value,
           ": give the first token of every page a slot, on a page that the dtype of ", call.out.name(), " holds");
  }
}

void check_writable(const Slices& call, const Source& source, const std::vector<Slice>& slices) {
  const auto stray = find_unwritable(call.threads, source, slices, call.mapping.size, call.out.first.item_size);
  if (!stray) return;
  const auto [row, column, slot] = *stray;
  if (call.mapping && slot >= call.mapping.size) {
    refuse(call.mapping.name(), " has ", call.mapping.size, " entries but ", call.table.name(), "[", row, ", ", column,
           "] gives slot ", slot, ": map every slot");
  }
  refuse(call.out.name(), " is int32 but ", call.table.name(), "[", row, ", ", column, "] gives slot ",
         call.mapping ? call.mapping[slot] : slot, ": pass an int64 tensor");
}

// Each sample is a cache line of its own, so they are read once, into scratch, and are checked there.
void copy_sampled(const Slices& call, const Source& source, std::vector<Slice> slices) {
  std::vector<Slice> packed = slices;
  int64_t total = 0;
  for (Slice& slice : packed) slice.target = std::exchange(total, total + slice.count);
  const int64_t item_size = call.table.first.item_size;
  const auto scratch = std::make_unique_for_overwrite<std::byte[]>(total * item_size);
  gather(call.threads, source, packed, {scratch.get(), item_size, {1}});

  const Source pages{{scratch.get(), item_size, {0, 1}}};
  if (find_stray_entry(call.threads, pages, {{0, 0, total, 0}}, highest_slot(call, 1))) {
    check_sampled(call, source, slices);
  }
  for (std::size_t index = 0; index < slices.size(); ++index) slices[index].first = packed[index].target;
  gather(call.threads, pages, slices, call.out.first.view());
}

}  // namespace

void copy_slices(const Slices& call) {
  std::vector<Slice> slices(call.batch);
  for (int64_t number = 0; number < call.batch; ++number) slices[number] = slice_of(call, number);
  const Source source{call.table.view(), call.expand, call.sample, call.mapping.view()};
  if (call.sample > 1) return copy_sampled(call, source, std::move(slices));
  if (call.offsets) {
    check_disjoint(call, slices);
    check_writable(call, source, slices);
  } else {
    check_sampled(call, source, slices);
  }
  gather(call.threads, source, slices, call.out.first.view());
}

}  // namespace pagefold
