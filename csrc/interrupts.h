// How a call gives up its interpreter's lock, and lets signal handlers run while it works.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace pagefold {

// With the signatures of `PyEval_SaveThread`, `PyEval_RestoreThread` and `PyErr_CheckSignals`.
struct Interpreter {
  void* (*unlock)();
  void (*lock)(void* thread_state);
  int (*run_signal_handlers)();  // not 0 if one has raised an error, which waits for the call to return
};

// From then on, callers hold its lock. Without one, no call is interrupted.
void set_interpreter(const Interpreter& interpreter);

// Unwinds a call whose signal handler has raised an error.
struct Interrupted {};

// Lives on the calling thread for the length of one call, and the interpreter is unlocked meanwhile.
class Interrupts {
 public:
  Interrupts();
  ~Interrupts() noexcept(false);  // an interpreter that is shutting down ends the thread that locks it

  // Of the call that this thread has made.
  static Interrupts& current();

  bool on_calling_thread() const;

  // For any thread of the call, between items of work and outside `FlushToZero`. On the calling thread, if that is the
  // main one, it runs the handlers every so often, and they may make calls of their own. True once one has raised.
  bool poll() noexcept;

  // Likewise, but throws `Interrupted`.
  void check();

  // On the calling thread: takes the interpreter's lock for a while, and releases it again.
  void lock();
  void unlock();

 private:
  Interrupts* const outer_;  // the call whose handler has made this one
  const pthread_t caller_;
  void* thread_state_;
  std::int64_t next_poll_ms_ = 0;  // 0 until the first, so that a small call reads no clock
  std::atomic<bool> interrupted_{false};
};

}  // namespace pagefold
