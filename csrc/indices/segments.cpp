#include "builders.h"
#include "errors.h"
#include "gather.h"

namespace pagefold {
namespace {

// Where a segment's `count` values go.
int64_t target_of(const Segments& call, const SegmentNames& names, int64_t segment, int64_t count) {
  if (!call.offsets) {
    if (count > call.out_width) {
      refuse(names.out, " has ", call.out_width, " columns but ", names.lens, "[", segment, "] needs ", count,
             ": widen it");
    }
    return segment * call.out.strides[0];
  }
  const int64_t offset = call.offsets.integer(segment);
  if (offset < 0) refuse(names.offsets, "[", segment, "] is ", offset, ": pass at least 0");
  if (offset > call.out_width - count) {
    refuse(names.out, " has ", call.out_width, " elements but ", names.offsets, "[", segment, "] puts ", count, " at ",
           offset, ": lengthen it, or correct the offset");
  }
  return offset * call.out.strides[1];
}

Run run_of(const Segments& call, const SegmentNames& names, int64_t segment) {
  const int64_t length = call.lens.integer(segment);
  if (length <= 0) return {};
  const int64_t row = call.rows.integer(segment), start = call.starts ? call.starts.integer(segment) : 0;
  if (row < 0 || row >= call.table_rows) {
    refuse(names.rows, "[", segment, "] is ", row, " but ", names.table, " has ", call.table_rows,
           " rows: name one of them");
  }
  const int64_t positions = std::min(std::min(call.table_width, kMaxIndex) * call.expand, kMaxIndex);
  if (start < 0 || start > positions) {
    refuse(names.starts, "[", segment, "] is ", start, ": pass one of a row's ", positions, " positions");
  }
  if (length > positions - start) {
    refuse(names.lens, "[", segment, "] is ", length, ", from position ", start, ", but a row of ", names.table,
           " holds ", positions, ": widen the table, or correct the length");
  }
  if (start % call.sample) {
    refuse(names.starts, "[", segment, "] is ", start, ": round it down to a multiple of the page size, ", call.sample);
  }
  const int64_t count = std::min((length + call.sample - 1) / call.sample, call.max_count);
  return {row, start / call.sample, count, target_of(call, names, segment, count)};
}

// Threads would race for an element that two segments write.
void check_disjoint(const Segments& call, const SegmentNames& names, const std::vector<Run>& runs) {
  std::vector<std::pair<int64_t, int64_t>> order;  // offset, segment
  for (int64_t segment = 0; segment < call.count; ++segment) {
    if (runs[segment].count) order.emplace_back(call.offsets.integer(segment), segment);
  }
  if (!std::ranges::is_sorted(order)) std::ranges::sort(order);
  for (std::size_t index = 1; index < order.size(); ++index) {
    const auto [earlier_offset, earlier] = order[index - 1];
    const auto [offset, segment] = order[index];
    if (offset < earlier_offset + runs[earlier].count) {
      refuse(names.offsets, "[", segment, "] is ", offset, " but segment ", earlier, " runs up to ",
             earlier_offset + runs[earlier].count, ": pass the running sum of ", names.lens);
    }
  }
}

}  // namespace

void copy_segments(const Segments& call, const SegmentNames& names) {
  std::vector<Run> runs(call.count);
  for (int64_t segment = 0; segment < call.count; ++segment) runs[segment] = run_of(call, names, segment);
  const Source source{call.table, call.expand, call.sample, call.mapping};
  if (call.offsets) {
    check_disjoint(call, names, runs);
  } else if (const auto stray = find_stray_entry(call.threads, source, runs, std::numeric_limits<int64_t>::max())) {
    refuse(names.table, "[", stray->row, ", ", stray->column, "] is ", stray->value,
           ": give the first token of every page a slot");
  }
  if (const auto stray = call.mapping ? find_unmapped(call.threads, source, runs, call.mapping_size) : std::nullopt) {
    refuse(names.mapping, " has ", call.mapping_size, " entries but ", names.table, "[", stray->row, ", ",
           stray->column, "] gives slot ", stray->value, ": map every slot");
  }
  gather(call.threads, source, runs, {call.out.data, call.out.item_size, {call.out.strides[1]}});
}

}  // namespace pagefold
