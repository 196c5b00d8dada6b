// A fork copies only the thread that calls it. GNU OpenMP, on which torch runs, then waits for ever for the rest of
// that thread's team, and cannot say whether there was one. A new thread gets a new team, so a forked process makes its
// parallel calls from one.
#include "threads.h"

#include <pthread.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace pagefold {
namespace {

// A thread that makes calls for one other thread, which waits.
class Deputy {
 public:
  explicit Deputy(int64_t team) : team_(team), thread_([this] { serve(); }) {}

  ~Deputy() {
    run([this] { dismissed_ = true; });
    thread_.join();
  }

  // A thread asks torch for the size of its team once, at its first parallel call.
  int64_t team() const { return team_; }

  void run(const std::function<void()>& call) {
    std::unique_lock lock(mutex_);
    call_ = &call;
    changed_.notify_one();
    changed_.wait(lock, [this] { return !call_; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (!dismissed_) {
      changed_.wait(lock, [this] { return call_; });
      (*call_)();
      call_ = nullptr;
      changed_.notify_one();
    }
  }

  const int64_t team_;
  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* call_ = nullptr;
  bool dismissed_ = false;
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
    if (!deputy || deputy->team() != threads.count) deputy = std::make_unique<Deputy>(threads.count);
    deputy->run(std::cref(call));
  } catch (const std::exception&) {  // no thread could be started
  }
  return status == 0;
}

}  // namespace pagefold
