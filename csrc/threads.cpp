// A fork copies only the thread that calls it. GNU OpenMP, on which torch runs, then waits for ever for the rest of
// that thread's team, and cannot say whether there was one. A new thread gets a new team, so a forked process makes its
// parallel calls from one.
#include "threads.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "interrupts.h"

namespace pagefold {
namespace {

// Counts work that other threads have in hand.
class Busy {
 public:
  void begin() {
    const std::lock_guard lock(mutex_);
    ++count_;
  }

  void end() {
    const std::lock_guard lock(mutex_);
    if (--count_ == 0) ended_.notify_one();
  }

  // Whether all has ended, after waiting for that a short while.
  bool ends_soon() {
    std::unique_lock lock(mutex_);
    return ended_.wait_for(lock, std::chrono::milliseconds(25), [this] { return count_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  int64_t count_ = 0;
};

// A thread that makes calls for one other thread, which waits.
class Deputy {
 public:
  // A thread's first parallel call sets torch up for it. After a fork that rebuilds a pool of torch's, and a Python
  // thread that does the same meanwhile aborts the process. So it is done while the interpreter is locked.
  explicit Deputy(const Threads& threads) : team_(threads.count), thread_([this] { serve(); }) {
    const std::function<void()> first = [&] { threads.parallel_for(0, 1, 1, [](int64_t, int64_t, void*) {}, nullptr); };
    const std::lock_guard lock(Interrupts::current());
    begin(first);
    while (!busy_.ends_soon()) continue;
  }

  ~Deputy() {
    hand_over(nullptr);
    thread_.join();
  }

  // A thread asks torch for the size of its team once, at its first parallel call.
  int64_t team() const { return team_; }

  void run(const std::function<void()>& call) {
    begin(call);
    while (!busy_.ends_soon()) Interrupts::current().poll();
  }

 private:
  void begin(const std::function<void()>& call) {
    busy_.begin();
    hand_over(&call);
  }

  // Null dismisses the thread.
  void hand_over(const std::function<void()>* call) {
    const std::lock_guard lock(mutex_);
    call_ = call, dismissed_ = !call;
    changed_.notify_one();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return call_ || dismissed_; });
      if (dismissed_) return;
      (*std::exchange(call_, nullptr))();
      busy_.end();
    }
  }

  const int64_t team_;
  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* call_ = nullptr;
  bool dismissed_ = false;
  Busy busy_;
  std::thread thread_;  // last, since it reads the others
};

std::atomic<bool> forked{false};
thread_local std::unique_ptr<Deputy> deputy;

[[maybe_unused]] const int watches_forks = pthread_atfork(nullptr, nullptr, [] {
  if (forked.exchange(true)) static_cast<void>(deputy.release());  // its thread is gone, so it cannot be joined
});

}  // namespace

void note_fork() { forked = true; }

bool parallel_for(const Threads& threads, int64_t items, int64_t grain, ParallelJob job, void* context) noexcept {
  if (!threads.parallel_for) return false;
  int32_t status = -1;
  const auto call = [&] { status = threads.parallel_for(0, items, grain, job, context); };
  if (!forked) {
    call();
    return status == 0;
  }
  try {
    std::unique_ptr<Deputy> own = std::move(deputy);  // a signal handler's call gets another
    if (!own || own->team() != threads.count) own = std::make_unique<Deputy>(threads);
    own->run(std::cref(call));
    deputy = std::move(own);
  } catch (const std::exception&) {  // no thread could be started
  }
  return status == 0;
}

void share_out(const Threads& threads, int64_t workers, int64_t items, bool long_items,
               void (*work)(int64_t item, int64_t worker, const void* context), const void* context) {
  Interrupts& interrupts = Interrupts::current();
  std::atomic<int64_t> next{0};
  const auto drain = [&](int64_t worker) {
    for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;) {
      interrupts.check();
      work(item, worker, context);
    }
  };
  if (workers > 1) {
    Busy busy;
    auto job = [&](int64_t worker) {
      if (long_items) busy.begin();
      try {
        drain(worker);
      } catch (const Interrupted&) {  // thrown again once all threads have stopped
      }
      if (!long_items) return;
      busy.end();
      while (interrupts.on_calling_thread() && !busy.ends_soon()) interrupts.poll();
    };
    const auto call = [](int64_t worker, int64_t, void* shared) { (*static_cast<decltype(job)*>(shared))(worker); };
    parallel_for(threads, workers, 1, call, &job);
    interrupts.check();
  }
  drain(0);  // all of a small step, or whatever a pool that failed has left
}

void Progress::wait_for(int64_t items, Interrupts& interrupts) const {
  using namespace std::chrono_literals;
  const auto has_come = [&] { return finished_.load(std::memory_order_acquire) >= items; };
  if (has_come()) return;
  // A long wait may be for a thread that needs this core.
  for (const auto end_of_spinning = std::chrono::steady_clock::now() + 300us; !has_come(); interrupts.check()) {
    if (std::chrono::steady_clock::now() > end_of_spinning) std::this_thread::sleep_for(10us);
  }
}

}  // namespace pagefold
