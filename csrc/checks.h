// Checks of the values in tensors. They write nothing, and throw through `refuse`.
#pragma once

#include "arguments.h"

namespace pagefold {

void check_tree(const Step& step, int64_t request);  // of a request whose offsets and length are good
void check_step(const Step& step);
void check_reads(const Reads& reads, Extent cache);
void check_blocks(const Reads& reads, const KeyBlocks& blocks);
void check_slots(const Slots& slots, Extent cache);
void check_read_slots(const Slots& slots, Extent cache);
void check_positions(const Rotation& rotation, const Slots& slots);
void check_pairs(const Pairs& pairs);
void check_source(const Selection& source, int64_t index, int64_t tokens);

}  // namespace pagefold
