// The scheduler's tasks for a step, listed and not run, for `pagefold show`.
#pragma once

#include <algorithm>
#include <cmath>

#include "isa.h"
#include "schedule.h"

namespace pagefold {

struct JobList {
  int64_t isa, threads;
  Reads reads;
  Pool pool;  // only its layout is read
  Dtype dtype;
  int64_t heads;
  int64_t capacity;
  int64_t (*jobs)[2];  // the first `capacity` tasks: each one's first token and cost
  int64_t *count, *workers;
};

inline void list_jobs(const JobList& list) {
  Attention call{};
  call.isa = list.isa, call.threads.count = list.threads;
  call.reads = list.reads, call.pool = list.pool, call.dtype = list.dtype, call.heads = list.heads;
  const Schedule schedule = make_schedule(call, kernels_of(call.isa));
  *list.count = std::ssize(schedule.jobs), *list.workers = schedule.workers;
  for (int64_t index = 0; index < std::min(*list.count, list.capacity); ++index) {
    const Job& job = schedule.jobs[index];
    list.jobs[index][0] = job.tile.first_row / call.group(), list.jobs[index][1] = std::llround(job.cost);
  }
}

}  // namespace pagefold
