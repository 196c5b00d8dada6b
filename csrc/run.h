// The operations: each checks its input and allocates before it writes anything, then runs kernels on the threads.
#pragma once

#include "arguments.h"

namespace pagefold {

void attend(const Attention& call);
void key_mass(const KeyMass& call);
void attend_sparse(const SparseAttention& call, const Selection* sources);
void append(const Append& call, const Rotation* rotation = nullptr);
void copy_slots(const Copy& call, const SlotBytes* parts);
void read(const Read& call);
void merge(const Merge& call, const Part* parts);
void score_entries(const EntryScores& call);
void compress(const Compression& call);

}  // namespace pagefold
