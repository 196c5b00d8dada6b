// Work on borrowed threads.
#pragma once

#include <atomic>

#include "arguments.h"

namespace pagefold {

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
  if (workers > 1 && threads.parallel_for) threads.parallel_for(0, workers, 1, drain, &queue);
  drain(0, 1, &queue);  // all of a small step, or whatever a pool that failed has left
}

}  // namespace pagefold
