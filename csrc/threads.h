// Work on borrowed threads.
#pragma once

#include <atomic>

#include "arguments.h"

namespace pagefold {

using ParallelJob = void (*)(int64_t begin, int64_t end, void* context);

// Calls `job` on the caller's pool for shares of `[0, items)`, each of at least `grain`. False if the pool failed.
bool parallel_for(const Threads& threads, int64_t items, int64_t grain, ParallelJob job, void* context) noexcept;

// Says that this process was forked before it loaded the library. Later forks are noticed.
void note_fork();

// Calls `work(item, worker)` once for each item, starting them in order. No two calls at a time share a `worker`,
// which is below `workers`. `work` must not throw.
template <class Work>
void share_out(const Threads& threads, int64_t workers, int64_t items, const Work& work) {
  struct Queue {
    const Work& work;
    int64_t items;
    std::atomic<int64_t> next{0};
  } queue{work, items};

  const auto drain = [](int64_t worker, int64_t, void* context) {
    Queue& shared = *static_cast<Queue*>(context);
    for (int64_t item; (item = shared.next.fetch_add(1, std::memory_order_relaxed)) < shared.items;) {
      shared.work(item, worker);
    }
  };
  if (workers > 1) parallel_for(threads, workers, 1, drain, &queue);
  drain(0, 1, &queue);  // all of a small step, or whatever a pool that failed has left
}

}  // namespace pagefold
