// Work on borrowed threads.
#pragma once

#include <atomic>

#include "arguments.h"

namespace pagefold {

class Interrupts;

using ParallelJob = void (*)(int64_t begin, int64_t end, void* context);

// Calls `job` on the caller's pool for shares of `[0, items)`, each of at least `grain`. False if the pool failed.
bool parallel_for(const Threads& threads, int64_t items, int64_t grain, ParallelJob job, void* context) noexcept;

// Says that this process was forked before it loaded the library. Later forks are noticed.
void note_fork();

// `share_out` for a `work` whose type is erased.
void share_out(const Threads& threads, int64_t workers, int64_t items, bool long_items,
               void (*work)(int64_t item, int64_t worker, const void* context), const void* context);

// Calls `work(item, worker)` once for each item, starting them in order. No two calls at a time share a `worker`,
// which is below `workers`. Throws `Interrupted`, and `work` may throw nothing else.
//
// Interrupts are checked between items. `long_items` says that `work` checks them too, and may take so long that the
// calling thread must poll while it waits for the last. Its waking then costs some microseconds.
template <class Work>
void share_out(const Threads& threads, int64_t workers, int64_t items, const Work& work, bool long_items = false) {
  const auto call = [](int64_t item, int64_t worker, const void* context) {
    (*static_cast<const Work*>(context))(item, worker);
  };
  if (workers > 1 || items > 1) return share_out(threads, workers, items, long_items, call, &work);
  if (items) work(0, 0);
}

// Counts finished items of a `share_out`. Since they start in order, an item may wait for earlier ones.
class Progress {
 public:
  void advance() { finished_.fetch_add(1, std::memory_order_release); }

  // Throws `Interrupted`, after which they may never finish.
  void wait_for(int64_t items, Interrupts& interrupts) const;

 private:
  std::atomic<int64_t> finished_{0};
};

}  // namespace pagefold
