// Masks over accumulators in the layout of mma.cuh. A thread has 2 of every 8 keys, which are its columns.
#pragma once

#include "common/records.cuh"

// The key of a thread's first column, in a block that begins at `first`.
DEVICE int own_first_key(int first) { return first + lane_id() % 4 * 2; }

// A bit for each column: is its key in [lo, hi)? Keys count from the first column's.
DEVICE u32 columns_within(int lo, int hi) {
  const auto below = [](int key) { return bits_below((key >> 3) * 2 + min(key & 7, 2)); };
  return below(hi) & ~below(lo);
}

// The same from a bit for each of the 32 keys from `32 word` on.
DEVICE u32 columns_of(u32 keys, int word) { return (keys & 0x03030303) * 0x01041040 >> 24 << 8 * word; }

// Sets the scores of unseen columns to -inf.
template <int N>
DEVICE void hide_columns(float (&scores)[N], const u32 (&seen)[2]) {
  UNROLL for (int i = 0; i < N; ++i)
    if (!(seen[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1)) scores[i] = minus_infinity();
}

// Word w of `seen[r]` has a bit for each of the 32 keys from `own_first_key + 32 w` on.
template <int N, int kWords>
DEVICE void hide_unseen(float (&scores)[N], const u32 (&seen)[2][kWords]) {
  u32 columns[2] = {};
  UNROLL for (int i = 0; i < 2 * kWords; ++i) columns[i % 2] |= columns_of(seen[i % 2][i / 2], i / 2);
  hide_columns(scores, columns);
}
