#include "interrupts.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <utility>

namespace pagefold {
namespace {

// Locking the interpreter can take 5 ms while another of its threads is busy.
constexpr std::int64_t kPollMs = 100;

Interpreter interpreter{[]() -> void* { return nullptr; }, [](void*) {}, [] { return 0; }};
thread_local Interrupts* innermost = nullptr;

#ifdef __APPLE__
constexpr clockid_t kCheapClock = CLOCK_MONOTONIC_RAW_APPROX;
bool on_main_thread() { return pthread_main_np(); }
#else
constexpr clockid_t kCheapClock = CLOCK_MONOTONIC_COARSE;
bool on_main_thread() { return syscall(SYS_gettid) == getpid(); }  // after a fork, the thread that forked
#endif

std::int64_t now_ms() {
  timespec now;
  clock_gettime(kCheapClock, &now);
  return std::int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1000000;
}

}  // namespace

void set_interpreter(const Interpreter& given) { interpreter = given; }

Interrupts::Interrupts()
    : outer_(std::exchange(innermost, this)), caller_(pthread_self()), thread_state_(interpreter.unlock()) {}

Interrupts::~Interrupts() noexcept(false) {
  innermost = outer_;
  interpreter.lock(thread_state_);
}

Interrupts& Interrupts::current() { return *innermost; }

bool Interrupts::on_calling_thread() const { return pthread_equal(pthread_self(), caller_); }

bool Interrupts::poll() noexcept {
  if (interrupted_ || !on_calling_thread() || now_ms() < next_poll_ms_) return interrupted_;
  if (next_poll_ms_ && on_main_thread()) {
    lock();
    interrupted_ = interpreter.run_signal_handlers() != 0;
    unlock();
  }
  next_poll_ms_ = now_ms() + kPollMs;
  return interrupted_;
}

void Interrupts::check() {
  if (poll()) throw Interrupted{};
}

void Interrupts::lock() { interpreter.lock(thread_state_); }

void Interrupts::unlock() { thread_state_ = interpreter.unlock(); }

}  // namespace pagefold
