// The indexer's scores. Vector lanes hold heads, and a block of keys is decoded once for all tokens of a task.
#pragma once

#include "feed.h"
#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

class EntryScorer {
 public:
  EntryScorer(const EntryScores& call, Arena& arena)
      : call_(call),
        dim_(int(call.pool.key_dim)),
        stride_(round_up(dim_, kLanes)),
        vectors_(int(ceil_div<int64_t>(call.heads, kLanes))),
        queries_(arena.take<Floats>(kScoreTokens * vectors_ * stride_)),
        weights_(arena.take<Floats>(kScoreTokens * vectors_)),
        keys_(arena.take<float>(kScoreBlock * stride_)) {}

  void run(const ScoreTask& task) {
    const Range tokens = task.tokens;
    with_cache_format(call_.dtype, [&]<class Format>() {
      for (int token = tokens.begin; token < tokens.end; ++token) lay_out<Format>(token, token - tokens.begin);
    });
    for (int32_t base = task.columns.begin; base < task.columns.end; base += kScoreBlock) {
      const int size = min(kScoreBlock, task.columns.end - base);
      if (!decode(tokens.begin, base, size)) continue;
      for (int token = tokens.begin; token < tokens.end; ++token) {
        const int seen = call_.within ? size : min(size, call_.counts[token] - base);
        if (seen > 0) score(token - tokens.begin, seen, call_.scores.address(token, base));
      }
    }
  }

 private:
  // Queries become `[panel][column][the panel's vectors]`. Lanes past the last head are 0, and so are their weights.
  template <class Format>
  void lay_out(int token, int place) {
    auto* const weights = reinterpret_cast<float*>(weights_ + place * vectors_);
    for (int head = 0; head < vectors_ * kLanes; ++head) {
      weights[head] = head < call_.heads ? call_.weights.real(token, head) : 0;
    }
    for_each_group<kPanelVectors>({0, vectors_}, [&]<int Vectors>(int first) {
      lay_out_panel<Format>(token, first, Vectors, queries_ + (place * vectors_ + first) * stride_);
    });
  }

  template <class Format>
  [[gnu::noinline]] void lay_out_panel(int token, int first, int vectors, Floats* panel) {
    for (int j = 0; j < vectors; ++j) {
      for (int column = 0; column < dim_; column += kLanes) {
        Floats square[kLanes] = {};
        for (int lane = 0, head = (first + j) * kLanes; lane < kLanes && head < call_.heads; ++lane, ++head) {
          square[lane] = load<Format>(call_.q.address(token, head), column, dim_ - column) * Format::kUnit;
        }
        transpose(square);
        for (int i = 0; i < kLanes; ++i) panel[(column + i) * vectors + j] = square[i];
      }
    }
  }

  // The entry of a column, or -1 if `within` names none that the token sees.
  int32_t entry_at(int token, int32_t column) const {
    if (!call_.within) return column;
    const int64_t seen = call_.counts[token], block = call_.within.integer(token, column / call_.block_size);
    if (block < 0 || block >= seen) return -1;
    const int64_t entry = block * call_.block_size + column % call_.block_size;
    return entry < seen ? int32_t(entry) : -1;
  }

  // Fills the block, with zeros where there is no key. Returns whether there is any.
  bool decode(int token, int32_t base, int size) {
    const Pool& pool = call_.pool;
    const auto page_size = int32_t(pool.extent.page_size);
    const auto convert_row = with_cache_format(pool.k_dtype, []<class From>() { return convert<From, Fp32>; });
    const auto unpack = with_packed_format(pool.k_dtype, []<class Packed>() { return decode_token<Packed, Fp32>; });
    const float scale = scale_of(pool.k_scale, 0);
    bool any = false;
    for (int key = 0; key < kScoreBlock; ++key) {
      float* const row = keys_ + key * stride_;
      const int32_t entry = key < size ? entry_at(token, base + key) : -1;
      if (entry < 0) {
        fill(row, stride_, 0.f);
        continue;
      }
      any = true;
      const int64_t page = call_.page_table.integer(call_.requests[token], entry / page_size);
      const std::byte* const data = pool.k.address(page, entry % page_size);
      auto* const target = reinterpret_cast<std::byte*>(row);
      if (is_packed(pool.k_dtype)) {
        unpack(data, pool.v.address(page, entry % page_size), target);
      } else {
        convert_row(data, target, dim_, scale);
      }
    }
    return any;
  }

  void score(int place, int count, std::byte* out) const {
    Floats sums[kScoreBlock] = {};  // by key, with the lanes still to be added up
    for_each_group<kPanelVectors>({0, vectors_}, [&]<int Vectors>(int first) {
      constexpr int kKeys = kProductItems<Vectors>;
      static_assert(kScoreBlock % kKeys == 0);
      const Floats* const panel = queries_ + (place * vectors_ + first) * stride_;
      const Floats* const weights = weights_ + place * vectors_ + first;
      for (int key = 0; key < count; key += kKeys) {
        const auto weigh = [&](int j, const Floats(&products)[kKeys]) PAGEFOLD_INLINE_LAMBDA {
          PAGEFOLD_UNROLL for (int i = 0; i < kKeys; ++i) {
            sums[key + i] = multiply_add(max(Floats{}, products[i]), weights[j], sums[key + i]);  // NaN stays
          }
        };
        multiply<Fp32Arithmetic, kKeys, Vectors>({keys_ + key * stride_, stride_, 1}, panel, dim_, weigh);
      }
    });
    float scores[kScoreBlock];
    for (int key = 0; key < count; key += 4) {
      write_totals(scores + key, {sums[key], sums[key + 1], sums[key + 2], sums[key + 3]});
    }
    __builtin_memcpy(out, scores, count * sizeof(float));
  }

  const EntryScores& call_;
  const int dim_, stride_, vectors_;
  Floats* const queries_;
  Floats* const weights_;
  float* const keys_;
};

inline std::size_t score_scratch_bytes(const EntryScores& call) {
  Arena arena(nullptr);
  EntryScorer(call, arena);
  return arena.used();
}

inline void score_entries(const EntryScores& call, const ScoreTask& task, std::byte* scratch) {
  [[maybe_unused]] const FlushToZero flush;
  Arena arena(scratch);
  EntryScorer(call, arena).run(task);
}

}  // namespace pagefold::PAGEFOLD_ISA
