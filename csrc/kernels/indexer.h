// The indexer's scores. Vector lanes hold heads, and a block of keys is decoded once for all tokens of a task.
//
// Bounds are a key of twice the width: its lows meet the negative elements of a query, and its highs the positive ones.
#pragma once

#include "feed.h"
#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

class EntryScorer {
 public:
  EntryScorer(const EntryScores& call, Arena& arena)
      : call_(call),
        dim_(int(call.pool.key_dim)),
        highs_(call.score == IndexScore::bounds ? round_up(dim_, kLanes) : 0),
        stride_(highs_ + round_up(dim_, kLanes)),
        heads_(int(call.heads / call.pool.kv_heads)),
        groups_(int(call.groups / call.pool.kv_heads)),
        vectors_(ceil_div(heads_, kLanes)),
        queries_(arena.take<Floats>(kScoreTokens * vectors_ * stride_)),
        weights_(arena.take<Floats>(kScoreTokens * vectors_)),
        keys_(arena.take<float>(kScoreBlock * stride_)),
        terms_(arena.take<Floats>(kScoreBlock * vectors_)) {}

  void run(const ScoreTask& task) {
    const Range tokens = task.tokens;
    kv_head_ = task.kv_head;
    with_cache_format(call_.dtype, [&]<class Format>() {
      for (int token = tokens.begin; token < tokens.end; ++token) lay_out<Format>(token, token - tokens.begin);
    });
    for (int32_t base = task.columns.begin; base < task.columns.end; base += kScoreBlock) {
      const int size = min(kScoreBlock, task.columns.end - base);
      if (!decode(tokens.begin, base, size)) continue;
      for (int token = tokens.begin; token < tokens.end; ++token) {
        const int seen = call_.within ? size : min(size, call_.counts[token] - base);
        const int64_t row = token * call_.groups + kv_head_ * groups_;
        if (seen <= 0) continue;
        if (call_.score == IndexScore::relu && groups_ == 1) {
          score_whole(token - tokens.begin, seen, call_.scores.address(row, base));
        } else {
          score_groups(token - tokens.begin, {base, base + seen}, row);
        }
      }
    }
  }

 private:
  // Queries become `[panel][column][the panel's vectors]`. Lanes past the last head are 0, and so are their weights.
  template <class Format>
  void lay_out(int token, int place) {
    auto* const weights = reinterpret_cast<float*>(weights_ + place * vectors_);
    for (int head = 0; head < vectors_ * kLanes; ++head) {
      weights[head] = head >= heads_ ? 0 : call_.weights ? call_.weights.real(token, kv_head_ * heads_ + head) : 1;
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
        for (int lane = 0, head = (first + j) * kLanes; lane < kLanes && head < heads_; ++lane, ++head) {
          const std::byte* const query = call_.q.address(token, kv_head_ * heads_ + head);
          square[lane] = load<Format>(query, column, dim_ - column) * Format::kUnit;
        }
        transpose(square);
        for (int i = 0; i < kLanes; ++i) {
          panel[(column + i) * vectors + j] = highs_ ? min(Floats{}, square[i]) : square[i];
          if (highs_) panel[(highs_ + column + i) * vectors + j] = max(Floats{}, square[i]);
        }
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
    const float scale = scale_of(pool.k_scale, kv_head_);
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
      const std::byte* const data = pool.k.address(page, entry % page_size, kv_head_);
      auto* const target = reinterpret_cast<std::byte*>(row);
      if (is_packed(pool.k_dtype)) {
        unpack(data, pool.v.address(page, entry % page_size), target);
      } else {
        convert_row(data, target, dim_, scale);
      }
      if (highs_) {
        fill(row + dim_, highs_ - dim_, 0.f);
        convert_row(pool.v.address(page, entry % page_size, kv_head_), target + highs_ * sizeof(float), dim_, 1);
      }
    }
    return any;
  }

  // Calls `take(key, vector, products, weights)` for each vector of heads, and for at least `count` keys.
  template <class Take>
  PAGEFOLD_INLINE void for_each_product(int place, int count, Take take) const {
    for_each_group<kPanelVectors>({0, vectors_}, [&]<int Vectors>(int first) {
      constexpr int kKeys = kProductItems<Vectors>;
      static_assert(kScoreBlock % kKeys == 0);
      const Floats* const panel = queries_ + (place * vectors_ + first) * stride_;
      const Floats* const weights = weights_ + place * vectors_ + first;
      for (int key = 0; key < count; key += kKeys) {
        const auto finish = [&](int j, const Floats(&products)[kKeys]) PAGEFOLD_INLINE_LAMBDA {
          PAGEFOLD_UNROLL for (int i = 0; i < kKeys; ++i) take(key + i, first + j, products[i], weights[j]);
        };
        multiply<Fp32Arithmetic, kKeys, Vectors>({keys_ + key * stride_, stride_, 1}, panel, highs_ + dim_, finish);
      }
    });
  }

  // Writes the rows of the KV head's groups, from `row` on. A block's maximum may go on from an earlier call.
  void score_groups(int place, Range keys, int64_t row) const {
    const bool rectifies = call_.score == IndexScore::relu, pools = call_.score == IndexScore::max;
    for_each_product(place, keys.end - keys.begin,
                     [&](int key, int vector, Floats products, Floats weights) PAGEFOLD_INLINE_LAMBDA {
                       terms_[key * vectors_ + vector] = (rectifies ? max(Floats{}, products) : products) * weights;
                     });
    const int heads = heads_ / groups_, size = pools ? int(call_.block_size) : 1;
    for (int group = 0; group < groups_; ++group) {
      auto* out = reinterpret_cast<float*>(call_.scores.address(row + group, keys.begin / size));
      const float* terms = reinterpret_cast<const float*>(terms_) + group * heads;
      for (int key = keys.begin, member = key % size; key < keys.end; member = 0) {
        float score = member ? *out : pools ? -kInfinity : 0;
        for (; member < size && key < keys.end; ++member, ++key, terms += vectors_ * kLanes) {
          for (int head = 0; head < heads; ++head) {
            score = pools && terms[head] == terms[head] ? max(terms[head], score) : score + terms[head];  // NaN stays
          }
        }
        *out++ = score;
      }
    }
  }

  // The weighted ReLU where all lanes are of one group.
  void score_whole(int place, int count, std::byte* out) const {
    Floats sums[kScoreBlock] = {};  // by key, with the lanes still to be added up
    for_each_product(place, count, [&](int key, int, Floats products, Floats weights) PAGEFOLD_INLINE_LAMBDA {
      sums[key] = multiply_add(max(Floats{}, products), weights, sums[key]);  // NaN stays
    });
    float scores[kScoreBlock];
    for (int key = 0; key < count; key += 4) {
      write_totals(scores + key, {sums[key], sums[key + 1], sums[key + 2], sums[key + 3]});
    }
    __builtin_memcpy(out, scores, count * sizeof(float));
  }

  const EntryScores& call_;
  const int dim_, highs_, stride_;  // `highs_` is where those start in a row of `keys_`, or 0
  const int heads_, groups_, vectors_;  // of one KV head
  Floats* const queries_;
  Floats* const weights_;
  float* const keys_;
  Floats* const terms_;  // [key][vector]
  int kv_head_ = 0;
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
