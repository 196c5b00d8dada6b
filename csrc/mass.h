// Cuts `key_mass` into tasks. Each owns some keys, and adds to them tile after tile of their request's rows. Neither
// tiles nor tasks depend on the threads, so no bit does.
#pragma once

#include <span>
#include <vector>

#include "schedule.h"

namespace pagefold {

struct MassTask {
  std::span<const Job> jobs;  // all of the request's, whatever their heads and keys
  int32_t request;
  Range kv_heads, keys;
};

// `jobs` are the whole tiles of the call, in order.
std::vector<MassTask> mass_tasks(const Attention& call, std::span<const Job> jobs, int64_t requests, int32_t width);

}  // namespace pagefold
