// Turns a call over selections, or over a packed cache, into one that the scheduler and the kernels take as any other.
#pragma once

#include <vector>

#include "work.h"

namespace pagefold {

// Each token becomes a request of its own, whose keys are its selected slots, numbered in order and without gaps.
std::vector<Row> selected_rows(const Attention& call, Interrupts& interrupts);

// The walk through a tile's selections, at its first key.
SelectedKeys first_selected(const Attention& call, const Tile& tile, Interrupts& interrupts);

// Sets `pool` to what the kernels are to read, and `staged` if that is not the sources' own memory.
void choose_pool(Attention& call);

}  // namespace pagefold
