// The top-k of each row of the indexer's scores.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <memory>

#include "builders.h"
#include "threads.h"

namespace pagefold {
namespace {

// Scores as numbers that order them wholly.
using Rank = std::uint32_t;
constexpr Rank kHidden = 0, kNan = ~Rank{1}, kAlways = ~Rank{0};

Rank rank_of(float score) {
  const auto bits = std::bit_cast<Rank>(score + 0.f);  // the sum turns -0 into 0
  return std::isnan(score) ? kNan : bits >> 31 ? ~bits : bits | 1u << 31;
}

// One row's candidates.
class Candidates {
 public:
  Candidates(const BestEntries& call, int64_t row)
      : call_(call), row_(row), token_(call.first_token + row / call.groups), seen_(call.counts[token_]) {
    forced_from_ = size() - call.last;
  }

  int64_t size() const {
    if (call_.within) return call_.within.columns() * call_.block_size;
    return call_.whole_blocks ? (seen_ + call_.block_size - 1) / call_.block_size : seen_;
  }

  // The entry or block that a column stands for, or -1.
  int64_t at(int64_t column) const {
    if (!call_.within) return column;
    const int64_t block = call_.within.row(token_)[column / call_.block_size];
    if (block < 0 || block >= seen_) return -1;
    const int64_t entry = block * call_.block_size + column % call_.block_size;
    return entry < seen_ ? entry : -1;
  }

  Rank rank(int64_t column) const {
    const auto* scores = reinterpret_cast<const float*>(call_.scores.row(row_).data);
    if (column < call_.first || column >= forced_from_) return kAlways;
    if (!call_.whole_blocks) return at(column) < 0 ? kHidden : rank_of(scores[column]);
    const int64_t first = column * call_.block_size, end = std::min(first + call_.block_size, seen_);
    Rank best = kHidden;
    for (int64_t entry = first; entry < end; ++entry) best = std::max(best, rank_of(scores[entry]));
    return best;
  }

 private:
  const BestEntries& call_;
  int64_t row_, token_, seen_, forced_from_;
};

// `ranks` has room for a row of scores.
void pick_row(const BestEntries& call, int64_t row, Rank* ranks) {
  const Candidates candidates(call, row);
  const int64_t token = call.first_token + row / call.groups, size = candidates.size(), k = call.out.columns();
  const bool keeps_all = size <= k;
  Rank lowest = kHidden;  // that is kept
  int64_t ties = 0;       // how many of that rank are kept
  if (!keeps_all) {
    for (int64_t column = 0; column < size; ++column) ranks[column] = candidates.rank(column);
    std::nth_element(ranks, ranks + k - 1, ranks + size, std::greater{});
    lowest = ranks[k - 1];
    ties = std::count(ranks, ranks + k, lowest);
  }

  int32_t* const out = call.out.row(call.first_token * call.groups + row).plain();
  int64_t kept = 0;
  for (int64_t column = 0; column < size && kept < k; ++column) {
    if (!keeps_all) {
      const Rank rank = candidates.rank(column);
      if (rank < lowest || (rank == lowest && ties-- <= 0)) continue;
    }
    if (const int64_t entry = candidates.at(column); entry >= 0) out[kept++] = static_cast<int32_t>(entry);
  }
  std::fill(out + kept, out + k, -1);
  if (!call.out_slots) return;

  int32_t* const slots = call.out_slots.row(token).plain();
  const auto page_size = static_cast<int32_t>(call.page_size);
  const Vector pages = call.table.row(call.requests[token]);
  for (int64_t column = 0; column < kept; ++column) {
    slots[column] = static_cast<int32_t>(pages[out[column] / page_size] * page_size + out[column] % page_size);
  }
  std::fill(slots + kept, slots + k, -1);
  call.out_lens.store(token, kept);
}

}  // namespace

void pick_best_entries(const BestEntries& call) {
  constexpr int64_t kWorthAThread = 16 * 1024;  // candidates
  const int64_t width = call.scores.columns(), work = call.rows * std::max(width, call.out.columns());
  const int64_t workers = std::clamp<int64_t>(std::min(work / kWorthAThread, call.rows), 1, call.threads.count);
  const auto ranks = std::make_unique_for_overwrite<Rank[]>(workers * width);
  share_out(call.threads, workers, call.rows,
            [&](int64_t row, int64_t worker) { pick_row(call, row, ranks.get() + worker * width); });
}

}  // namespace pagefold
