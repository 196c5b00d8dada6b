// Split tiles. A part is up to 128 KiB, which one processor needs microseconds to read, so the holders of a tile share
// the work of folding it.
#pragma once

#include "common/softmax.cuh"
#include "mla/partial.cuh"
#include "mla/stripe.cuh"

namespace latent {

static_assert(sizeof(Partial) == sizeof(Scratch::decode_partials[0]));

// Slots `holders.first + piece` of a tile are adjacent, and lie below those of any later tile.
DEVICE Partial& partial_of(const Layer& layer, Holders holders, int piece) {
  return *reinterpret_cast<Partial*>(layer.scratch->decode_partials[(holders.first + piece) * kKvHeads + own_head()]);
}

// How far the holders of a tile are, in one word.
struct alignas(4) Roll {
  unsigned char arrived, staying, dismissed, left;

  DEVICE u32 word() const { return arrived | staying << 8 | dismissed << 16 | left << 24; }
  DEVICE static Roll of(u32 word) { return __builtin_bit_cast(Roll, word); }
};

static_assert(kProcessors < 256);  // for `Roll`, and for 16 ways of 16 parts

// These are for one thread, once the block's part is written. The last holder to leave returns the counter to 0.
DEVICE Roll sign(u32* counter, int holders, Roll change) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(change.word())
               : "memory");
  const Roll roll = Roll::of(before + change.word());
  if (roll.left == holders) *counter = 0;
  return roll;
}

// A holder with more tiles to do. It folds only if it comes last and finds nobody.
DEVICE Duty pass_by(u32* counter, int holders) {
  const Roll roll = sign(counter, holders, {.arrived = 1, .left = 1});
  return {0, roll.arrived == holders && roll.staying == roll.dismissed};
}

// A holder with nothing else to do stays for the others. They may be unable to start before it leaves, so after a
// while it dismisses itself and all that have stayed longer. Those left when the last one arrives share the fold.
DEVICE Duty stay(u32* counter, int holders) {
  constexpr u32 kPatience = 40000;  // cycles
  Roll roll = sign(counter, holders, {.arrived = 1, .staying = 1});
  const unsigned char ticket = roll.staying;
  for (const u32 since = clock(); roll.arrived < holders && roll.dismissed < ticket;) {
    if (u32(clock()) - since > kPatience)
      atomicCAS(counter, roll.word(), Roll{roll.arrived, roll.staying, ticket, roll.left}.word());
    u32 word;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(counter) : "memory");
    roll = Roll::of(word);
  }
  return {ticket - 1 - roll.dismissed, roll.dismissed < ticket ? roll.staying - roll.dismissed : 0};
}

DEVICE void leave(u32* counter, int holders) {
  if (Roll::of(atomicAdd(counter, Roll{.left = 1}.word())).left + 1 == holders) *counter = 0;
}

constexpr int kRowsInOneTrip = 32;  // of parts, which the threads of one block read at once

struct Split {
  Tile tile;  // only its tokens
  int rows;
  Holders holders;

  DEVICE Split(const Layer& layer, const Stint& stint)
      : tile{.token = stint.tile.token, .count = stint.tile.count},
        rows(min(int{tile.count}, layer.tokens - tile.token) * kGroup),
        holders(stint.holders()) {}
};

// A thread reads kVectors quads of kParts parts at once, and `ways` threads share the parts. The order of the sum
// depends on the number of parts alone, not on who folds.
template <int kParts, int kVectors>
DEVICE void fold_slice(const Layer& layer, const Split& split, Duty duty, int warp) {
  const Holders holders = split.holders;
  const int way_bits = kParts == 2 ? 0 : uniform(32 - __clz(ceil_div(holders.count, kParts) - 1));
  const int width_bits = min(5 - way_bits, 31 - __clz(kQuads / kVectors)), width = 1 << width_bits;
  const int tasks = uniform(split.rows) * (kQuads / kVectors) << way_bits;
#pragma unroll 1
  for (int first = 32 * (duty.rank + duty.helpers * warp); first < tasks; first += 32 * kWarps * duty.helpers) {
    const u32 task = first + lane_id(), way = task >> width_bits & (1 << way_bits) - 1;
    const u32 place = (task >> way_bits >> width_bits << width_bits) * kVectors + (task & width - 1);
    const int row = place / kQuads, quad = place % kQuads;
    const Query query(layer, split.tile, own_head(), row);

    const Partial* partial = &partial_of(layer, holders, holders.first + way * kParts);
    const float4* quads = partial->sums[row] + quad;
    const int real = query.live ? holders.count - way * kParts : 0;
    float2 states[kParts];
    float4 parts[kParts][kVectors] = {};
    UNROLL for (int i = 0; i < kParts; ++i) {
      states[i] = {minus_infinity()};
      if (i >= real) continue;
      states[i] = __ldcg(&partial[i * kKvHeads].states[row]);
      UNROLL for (int j = 0; j < kVectors; ++j)
        parts[i][j] = __ldcg(quads + i * kKvHeads * sizeof(Partial) / 16 + j * width);
    }
    float top = minus_infinity(), total = 0.0f;
    UNROLL for (const float2& state : states) top = fmaxf(top, state.x);
#pragma unroll 1
    for (int distance = width; distance < width << way_bits; distance *= 2)
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, distance));
    float4 sums[kVectors] = {};
    UNROLL for (int i = 0; i < kParts; ++i) {
      const float weight = fast_exp2(states[i].x - reference_of(top));
      total += states[i].y * weight;
      UNROLL for (int j = 0; j < kVectors; ++j) {
        float4 &s = sums[j], &p = parts[i][j];
        s = {s.x + p.x * weight, s.y + p.y * weight, s.z + p.z * weight, s.w + p.w * weight};
      }
    }
#pragma unroll 1
    for (int distance = width; distance < width << way_bits; distance *= 2) {
      const auto add = [&](float& value) { value += __shfl_xor_sync(kWholeWarp, value, distance); };
      add(total);
      UNROLL for (float4& s : sums) add(s.x), add(s.y), add(s.z), add(s.w);
    }
    const bool writes = query.live && way == 0;
    const float factor =
        query.live ? finish_row(layer, query, top, total, writes && quad == 0) * cache_scale(layer) : 0.0f;
    short* out = query.out(layer);
    UNROLL for (int j = 0; j < kVectors; ++j) write_quad(out + column_of(quad + j * width), sums[j], factor, writes);
  }
}

DEVICE void fold(const Layer& layer, const Split& split, Duty duty, int warp) {
  const int parts = uniform(split.holders.count);
  if (parts <= 2) fold_slice<2, 8>(layer, split, duty, warp);
  else if (parts <= 16) fold_slice<4, 4>(layer, split, duty, warp);
  else fold_slice<16, 1>(layer, split, duty, warp);
}

}  // namespace latent
