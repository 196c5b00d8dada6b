#include "mass.h"

#include <algorithm>

#include "rows.h"
#include "sharing.h"

namespace pagefold {

std::vector<MassTask> mass_tasks(const Attention& call, std::span<const Job> jobs, int64_t requests, int32_t width) {
  // What a row meets of a task's keys: a multiple of the kernels' blocks, and enough to repay loading its query.
  constexpr int64_t kTaskKeys = 384;
  std::vector<MassTask> tasks;
  for (auto first = jobs.begin(), end = first; first != jobs.end(); first = end) {
    const Row& row = call.reads.rows[first->tile.first_row / call.group()];
    const int64_t end_row = first->tile.first_row + row.query_len * call.group();
    end = std::find_if(first, jobs.end(), [&](const Job& job) { return job.tile.first_row >= end_row; });
    if (row.request < 0 || row.request >= requests) break;
    const auto seen = keys_seen(&row, row.query_len);
    const int64_t count = int64_t{seen[0].size()} + seen[1].size();
    const int64_t sparsity = call.blocks ? count / std::max<int64_t>(most_chosen_keys(call.blocks), 1) : 1;
    const int64_t step = kTaskKeys * std::max<int64_t>(sparsity, 1);
    for (Range keys : seen) {
      for (keys = keys.within({0, width}); !keys.empty();) {
        const Range own{keys.begin, int32_t(std::min<int64_t>((keys.begin / step + 1) * step, keys.end))};
        // No later tile has fewer KV heads than the first.
        for (auto job = first; job != end && job->tile.first_row == first->tile.first_row; ++job) {
          const Range kv_heads{job->tile.first_kv_head, job->tile.first_kv_head + job->tile.kv_heads};
          tasks.push_back({{first, end}, row.request, kv_heads, own});
        }
        keys.begin = own.end;
      }
    }
  }
  return tasks;
}

}  // namespace pagefold
