// A block's bias on its way to a prefill warp's scores. Straight from memory, each load of a warp would touch eight
// lines for 64 bytes. So rows come in aligned pieces of 16 bytes, and threads pick their columns from shared memory.
#pragma once

#include "common/scores.cuh"

// One warp's, for tiles without drafts.
template <bool kExists>
struct StagedBias {
  static constexpr int kPiece = 16 / kBiasBytes;             // values
  static constexpr int kPieces = kPrefillKeys / kPiece + 1;  // an odd number, which spreads rows over the banks
  uint4 pieces[kExists ? 16 : 1][kExists ? kPieces : 1];
  int positions[kExists ? 16 : 1];

  DEVICE static bool serves(const Layer& layer) {
    return kExists && (u64(layer.bias.values) | layer.bias.token_stride | layer.bias.head_stride) % 16 == 0;
  }

  // Starts the copies for the block of keys from `first` on. Indices outside the bias get zeros.
  template <class QueryOf>
  DEVICE void fetch(const Layer& layer, int first, QueryOf query_of) {
    const int lane = opaque_lane();
    UNROLL for (int r = 0; r < 2; ++r) {
      const Query query = query_of(r);
      const int row = lane / 4 + 8 * r, count = query.live ? layer.bias.count : 0;
      const int own = (lowest_index(row, first) & -kPiece) + lane % 4 * kPiece;
      const char* source = bias_row(layer, query) + i64{own} * kBiasBytes;
      const u32 target = shared_address(&pieces[row][lane % 4]);
      UNROLL for (int i = 0; i < kPieces; i += 4) {
        const int index = own + i * kPiece, values = u32(index) < u32(count) ? min(count - index, kPiece) : 0;
        if (i + 4 <= kPieces || (kByDistance && lane % 4 == 0))
          copy_part_of_16(target + 16 * i, source + 16 * i, values * kBiasBytes);
      }
    }
  }

  // As `add_bias`, for the block that was fetched last.
  template <int N>
  DEVICE void add(float (&scores)[N], float2& rates, int first) const {
    const int lane = opaque_lane();
    await_copies();
    __syncwarp();
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = lane / 4 + 8 * r;
      const int of_first = kByDistance ? (lowest_index(row, first) & kPiece - 1) + kPrefillKeys - 1 : 0;
      const u32 own = shared_address(pieces[row]) + (of_first + kBiasStep * (lane % 4 * 2)) * kBiasBytes;
      add_to_row(scores, r, rates, [&](int column) {
        if constexpr (kBiasFormat == Format::f32) return load_shared<float>(own, kBiasStep * column * 4);
        else return float_of<kBiasFormat>(load_shared<unsigned short>(own, kBiasStep * column * 2));
      });
    }
    __syncwarp();
  }

 private:
  DEVICE int lowest_index(int row, int first) const {
    return kByDistance ? positions[row] - first - (kPrefillKeys - 1) : first;
  }
};
