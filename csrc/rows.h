// The planner: turns the visibility rule into one `Row` for each token.
#pragma once

#include <array>

#include "arguments.h"

namespace pagefold {

// How many of a request's keys below `key` lie in the step's shard, which is the number that the shard gives to `key`.
int64_t local_key(const Step& step, int64_t key);

int64_t key_count(const Step& step, int64_t request);

// How many of a request's last keys are a tree; 0 if it is an ordinary one. It has new tokens and keys.
int64_t tree_size(const Step& step, int64_t request);

// Writes `step.tokens` rows, and any `own_table`. The step has passed `check_step`.
void fill_rows(const Step& step, Row* rows);

// The keys that `count` consecutive tokens of a request may load, as two disjoint, ascending ranges.
std::array<Range, 2> keys_seen(const Row* rows, int64_t count);

}  // namespace pagefold
