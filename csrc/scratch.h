// What AddressSanitizer is told of scratch memory, in which it would otherwise see one array and so no overrun.
#pragma once

#include "arguments.h"

#ifdef PAGEFOLD_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace pagefold {

#ifdef PAGEFOLD_SANITIZE

constexpr std::size_t kScratchGap = 512;  // after each array

// Of `room` bytes, the first `bytes` may be used. They start as NaN, which shows if they are read unwritten.
PAGEFOLD_INLINE void open_scratch(void* memory, std::size_t bytes, std::size_t room) {
  __asan_poison_memory_region(memory, room);
  __asan_unpoison_memory_region(memory, bytes);
  if (bytes) __builtin_memset(memory, 0xff, bytes);
}

#else

constexpr std::size_t kScratchGap = 0;
PAGEFOLD_INLINE void open_scratch(void*, std::size_t, std::size_t) {}

#endif

}  // namespace pagefold
