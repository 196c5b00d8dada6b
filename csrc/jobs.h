// The scheduler's tasks for a step, listed and not run, for `pagefold show`.
#pragma once

#include <algorithm>
#include <cmath>

#include "isa.h"
#include "schedule.h"

namespace pagefold {

struct JobList {
  int64_t isa, threads, forced_splits;
  Reads reads;
  Pool pool;  // only its layout is read
  Dtype dtype;
  int64_t heads;
  int64_t capacity;
  int64_t (*jobs)[5];  // the first `capacity` tasks: each one's first token, cost, rows, first key and end of keys
  int64_t *count, *workers;
};

inline void list_jobs(const JobList& list) {
  Attention call{};
  call.isa = list.isa, call.threads.count = list.threads, call.forced_splits = list.forced_splits;
  call.reads = list.reads, call.pool = list.pool, call.dtype = list.dtype, call.heads = list.heads;
  const Kernels& kernels = kernels_of(call.isa);
  const Prefixes prefixes = find_prefixes(call, kernels);
  const Schedule schedule = make_schedule(call, kernels, prefixes);
  *list.count = std::ssize(schedule.jobs), *list.workers = schedule.workers;
  for (int64_t index = 0; index < std::min(*list.count, list.capacity); ++index) {
    const Job& job = schedule.jobs[index];
    const Tile& tile = job.tile;
    const Range keys = tile.ranges[0].joined(tile.ranges[1]);
    const int64_t token = token_at(tile, tile.first_row / call.group()), rows = int64_t{tile.rows} * tile.kv_heads;
    const int64_t fields[] = {token, std::llround(job.cost), rows, keys.begin, keys.end};
    std::ranges::copy(fields, list.jobs[index]);
  }
}

}  // namespace pagefold
