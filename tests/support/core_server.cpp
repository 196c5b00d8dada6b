// The far end of emulation.py: calls the functions of a library, on memory that it shares with the tests.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

// Stands in for `torch_parallel_for`.
int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, void (*job)(int64_t, int64_t, void*), void* work) {
  std::vector<std::thread> threads;
  for (; begin < end; begin += grain) threads.emplace_back(job, begin, std::min(begin + grain, end), work);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

// Takes the library, and the descriptor and size of the shared file. Prints the addresses of that and of
// `parallel_for`, and then a result for each line of a function's name and four integers.
int main(int, char** arguments) {
  void* const library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror());
  const int file = std::atoi(arguments[2]);
  void* const memory = mmap(nullptr, std::atoll(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  std::printf("%" PRIdPTR " %" PRIdPTR "\n", intptr_t(memory), intptr_t(parallel_for));

  char name[64];
  int64_t a, b, c, d;
  while (!std::fflush(stdout) &&
         std::scanf("%63s %" SCNd64 " %" SCNd64 " %" SCNd64 " %" SCNd64, name, &a, &b, &c, &d) == 5) {
    const auto function = reinterpret_cast<int64_t (*)(int64_t, int64_t, int64_t, int64_t)>(dlsym(library, name));
    if (!function) return std::fprintf(stderr, "%s\n", dlerror());
    std::printf("%" PRId64 "\n", function(a, b, c, d));
  }
}
