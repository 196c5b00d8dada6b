#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "checks.h"
#include "run.h"
#include "threads.h"

namespace pagefold {
namespace {

constexpr int64_t kBytesPerWorker = 256 * 1024;

struct Pair {
  int64_t source, target;
};

// The same bytes of every slot, which no other column shares.
struct Column {
  const SlotBytes* bytes;
  int64_t head;

  std::byte* at(int64_t slot) const {
    const int64_t page = slot / bytes->page_size, offset = slot % bytes->page_size;
    return bytes->data + page * bytes->page_step + offset * bytes->slot_step + head * bytes->head_step;
  }
};

// Moves the pairs whose source is also a target to the front, and counts them.
int64_t put_overwritten_first(std::vector<Pair>& pairs) {
  std::vector<int64_t> targets;
  for (const Pair& pair : pairs) targets.push_back(pair.target);
  std::sort(targets.begin(), targets.end());
  const auto is_target = [&](Pair pair) { return std::binary_search(targets.begin(), targets.end(), pair.source); };
  return std::partition(pairs.begin(), pairs.end(), is_target) - pairs.begin();
}

}  // namespace

void copy_slots(const Copy& call, const SlotBytes* parts) {
  check_pairs(call.pairs);
  std::vector<Pair> pairs;
  for (int64_t index = 0; index < call.pairs.count; ++index) {
    const Pair pair{call.pairs.source.integer(index), call.pairs.target.integer(index)};
    if (pair.source != -1 && pair.target != -1) pairs.push_back(pair);
  }
  const int64_t count = std::ssize(pairs), held = put_overwritten_first(pairs);

  std::vector<Column> columns;
  int64_t widest = 0, slot_bytes = 0;
  for (const SlotBytes* part = parts; part < parts + call.part_count; ++part) {
    for (int64_t head = 0; head < part->heads; ++head) columns.push_back({part, head});
    widest = std::max(widest, part->width), slot_bytes += part->heads * part->width;
  }
  const int64_t most = std::min<int64_t>(call.threads.count, std::ssize(columns));
  const int64_t workers = std::max<int64_t>(std::min(count * slot_bytes / kBytesPerWorker, most), 1);
  const std::unique_ptr<std::byte[]> scratch(new std::byte[workers * held * widest]);

  share_out(call.threads, workers, std::ssize(columns), [&](int64_t index, int64_t worker) {
    const Column column = columns[index];
    const int64_t width = column.bytes->width;
    std::byte* const own = scratch.get() + worker * held * widest;
    for (int64_t i = 0; i < held; ++i) std::memcpy(own + i * width, column.at(pairs[i].source), width);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(column.at(pairs[i].target), i < held ? own + i * width : column.at(pairs[i].source), width);
    }
  });
}

}  // namespace pagefold
