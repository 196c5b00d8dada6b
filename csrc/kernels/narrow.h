// The kernel for a few query rows per KV head (decode), which memory bounds. Lanes run along the head dimension, so
// K and V go from the cache straight into registers. All KV heads of a block are taken in one pass over its pages.
#pragma once

#include "arithmetic.h"
#include "results.h"

namespace pagefold::PAGEFOLD_ISA {

constexpr int kNarrowBlock = 32;
constexpr int kNarrowRows = kLanes == 16 ? 8 : kLanes - 1;

// Scratch memory. A `row` here counts through the tile's rows at each of its KV heads in turn.
struct NarrowScratch {
  static constexpr int kPadding = 2 * kLanes;  // the widest step of any arithmetic

  NarrowScratch(const Pool& pool, const Tile& tile, Arena& arena)
      : rows(tile.kv_heads * tile.rows),
        query_stride(ceil_div(int(pool.key_dim), kLanes)),
        value_stride(round_up(int(pool.value_dim), kPadding) / kLanes),
        queries(arena.take<Floats>(rows * query_stride)),
        values(arena.take<Floats>(rows * value_stride)),
        weights(arena.take<Floats>(rows)),
        tops(arena.take<float>(rows)),
        factors(arena.take<float>(tile.kv_heads)),
        ahead(arena.take<const std::byte*>(2 * tile.kv_heads * kNarrowBlock)) {}

  int rows, query_stride, value_stride;
  Floats* queries;          // [row][query_stride] operands
  Floats* values;           // [row][value_stride] running sums
  Floats* weights;          // [row] running sums, whose lanes are added at the end
  float* tops;              // [row] the largest score so far
  float* factors;           // [KV head]
  const std::byte** ahead;  // [K, V][KV heads x kNarrowBlock] the next block's rows, in the order of their addresses
};

template <class Arithmetic, class Format>
class Narrow : NarrowScratch {
 public:
  Narrow(const Attention& call, const Task& task, Arena arena)
      : NarrowScratch(call.pool, task.tile, arena),
        call_(call),
        task_(task),
        tile_(task.tile),
        scorer_(call, first_token_of(call, tile_)),
        key_dim_(int(call.pool.key_dim)),
        value_dim_(int(call.pool.value_dim)) {}

  void run() {
    start();
    for_each_block<kNarrowBlock>(call_, tile_, [&](const KeyBlock& block, const KeyBlock& next) {
      const KeyBlock& wanted = next.keys.empty() ? block : next;
      list_rows(wanted.k, call_.pool.k, ahead);
      list_rows(wanted.v, call_.pool.v, ahead + tile_.kv_heads * kNarrowBlock);
      for (int kv_head = 0; kv_head < tile_.kv_heads; ++kv_head) {
        for_each_group<kGroupRows>(0, tile_.rows, [&]<int Rows>(int row) { attend<Rows>(block, kv_head, row); });
      }
    });
    for (int row = 0; row < rows; ++row) {
      const RowSums sums{values + row * value_stride, tops[row], total(weights[row])};
      finish_row(call_, task_, row / tile_.rows, row % tile_.rows, sums);
    }
  }

 private:
  using KeyBlock = Block<kNarrowBlock>;
  static constexpr int kDepth = Arithmetic::kDepth, kChunk = kLanes * kDepth;
  static constexpr int kGroupRows = kRegisters / 8;  // times four keys, or four vectors of values: half the registers
  static constexpr int kScoreVectors = kNarrowBlock / kLanes;

  // One row's scores for a block, and then in their place its weights, as operands.
  struct BlockRow {
    Floats scores[kScoreVectors];
    float decay;  // of the sums from earlier blocks
  };

  void start() {
    fill(values, rows * value_stride, Floats{});
    fill(weights, rows, Floats{});
    fill(tops, rows, kNoScore);
    for (int kv_head = 0; kv_head < tile_.kv_heads; ++kv_head) {
      factors[kv_head] = scorer_.factor(tile_.first_kv_head + kv_head);
    }
    plain_ = {0, kMaxLength};
    for (int row = 0; row < rows; ++row) {
      const auto [token, head] = query_at(call_, tile_, row / tile_.rows, row % tile_.rows);
      plain_ = plain_.within(scorer_.plain_keys(call_.reads.rows[token]));
      const std::byte* const query = call_.q.address(token, head);
      with_float_format(call_.dtype, [&]<class QueryFormat>() {
        for_each_chunk<kChunk>(key_dim_, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
          queries[row * query_stride + column / kChunk] = Arithmetic::template load_along<QueryFormat>(query, column, left);
        });
      });
    }
  }

  // Products read a block head by head, which in the usual layout hops through its pages. So each load is paired with
  // a prefetch from this list, and memory sees one sequential stream.
  void list_rows(const std::byte* const* first_head, const View<4>& side, const std::byte** list) const {
    const int heads = tile_.kv_heads;
    const int64_t head_bytes = side.strides[2] * side.item_size;
    const bool heads_inner = side.strides[2] < side.strides[1];
    const int key_step = heads_inner ? heads : 1, head_step = heads_inner ? 1 : kNarrowBlock;
    for (int key = 0; key < kNarrowBlock; ++key) {
      for (int head = 0; head < heads; ++head) list[key * key_step + head * head_step] = first_head[key] + head * head_bytes;
    }
  }

  template <int Rows>
  [[gnu::noinline]] void attend(const KeyBlock& block, int kv_head, int row) {
    BlockRow block_rows[Rows];
    score(block, kv_head, row, block_rows);
    for (int i = 0; i < Rows; ++i) weigh(block, kv_head, row + i, block_rows[i]);
    int column = 0;
    for (; column + 4 * kLanes <= value_dim_; column += 4 * kLanes) {
      add_values<4>(block, kv_head, row, block_rows, column, kChunk);
    }
    for (; column + kChunk <= value_dim_; column += kChunk) {
      add_values<kDepth>(block, kv_head, row, block_rows, column, kChunk);
    }
    if (column < value_dim_) add_values<kDepth>(block, kv_head, row, block_rows, column, value_dim_ - column);
  }

  template <int Rows>
  PAGEFOLD_INLINE void score(const KeyBlock& block, int kv_head, int row, BlockRow (&block_rows)[Rows]) const {
    const Floats* const query = queries + (kv_head * tile_.rows + row) * query_stride;
    const int64_t head_offset = kv_head * call_.pool.k.strides[2] * kItemSize<Format>;
    const std::byte* const* const wanted = ahead + kv_head * kNarrowBlock;
    const Range places = block.places(block.keys, 4);
    if (places.size() < kNarrowBlock) __builtin_memset(block_rows, 0, sizeof block_rows);

    for (int place = places.begin; place < places.end; place += 4) {
      Floats sums[Rows][4] = {};
      for_each_chunk<kChunk>(key_dim_, [&](int column, int left) PAGEFOLD_INLINE_LAMBDA {
        PAGEFOLD_UNROLL for (int j = 0; j < 4; ++j) {
          prefetch(wanted[place + j] + column * kItemSize<Format>);
          const Floats key = Arithmetic::template load_along<Format>(block.k[place + j] + head_offset, column, left);
          PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
            sums[i][j] = Arithmetic::dot(sums[i][j], query[i * query_stride + unsigned(column) / kChunk], key);
          }
        }
      });
      PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
        write_totals(reinterpret_cast<float*>(block_rows[i].scores) + place, sums[i]);
      }
    }
  }

  PAGEFOLD_INLINE void weigh(const KeyBlock& block, int kv_head, int row, BlockRow& block_row) {
    Floats scores[kScoreVectors];
    PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) scores[i] = block_row.scores[i] * factors[kv_head];
    if (block.keys.within(plain_).size() < kNarrowBlock) {
      PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) block_row.scores[i] = scores[i];
      adjust(block, query_at(call_, tile_, kv_head, row), block_row);
      PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) scores[i] = block_row.scores[i];
    }

    const int index = kv_head * tile_.rows + row;
    Floats top = splat(tops[index]), block_top = top, decay = splat(1.f);
    PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) block_top = max(scores[i], block_top);
    if (any_greater(block_top, top)) {  // rare after the first few blocks
      tops[index] = largest(block_top);
      decay = exp2(top - tops[index]);
      top = splat(tops[index]);
    }

    Floats weight{};
    PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors; ++i) weight += scores[i] = exp2(scores[i] - top);
    PAGEFOLD_UNROLL for (int i = 0; i < kScoreVectors / kDepth; ++i) {
      block_row.scores[i] = Arithmetic::pack_along(scores + i * kDepth);
    }
    weights[index] = multiply_add(weights[index], decay, weight);
    block_row.decay = decay[0];
  }

  [[gnu::noinline]] void adjust(const KeyBlock& block, Query query, BlockRow& block_row) const {
    const Row& row = call_.reads.rows[query.token];
    const float slope = scorer_.slope(query.head);
    const RowLanes lanes = RowLanes::of([&](int) -> const Row& { return row; }, [&](int) { return slope; });
    for (int i = 0; i < kScoreVectors; ++i) {
      const Ints keys = lane_numbers() + block.base + i * kLanes;
      block_row.scores[i] = scorer_.adjust(block_row.scores[i], lanes, keys, block.keys);
    }
  }

  // Adds the block's weighted values to `Vectors` vectors of each row's sums, from `column` on.
  template <int Vectors, int Rows>
  PAGEFOLD_INLINE void add_values(const KeyBlock& block, int kv_head, int row, const BlockRow (&block_rows)[Rows],
                                  int column, int left) {
    const int64_t head_offset = kv_head * call_.pool.v.strides[2] * kItemSize<Format>;
    const std::byte* const* const wanted = ahead + (tile_.kv_heads + kv_head) * kNarrowBlock;
    const Range places = block.places(block.keys, kDepth);
    Floats sums[Rows][Vectors] = {};
    for (int step = places.begin / kDepth; step < places.end / kDepth; ++step) {
      Floats operands[Vectors];
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; j += kDepth) {
        Arithmetic::template load_across<Format>(block.v + step * kDepth, head_offset, column + j * kLanes, left, operands + j);
      }
      PAGEFOLD_UNROLL for (int j = 0; j < kDepth; ++j) {
        PAGEFOLD_UNROLL for (int line = 0; line < Vectors * kLanes * kItemSize<Format>; line += 64) {
          prefetch(wanted[step * kDepth + j] + column * kItemSize<Format> + line);
        }
      }
      PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
        const Floats weight = splat(reinterpret_cast<const float*>(block_rows[i].scores)[step]);
        PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = Arithmetic::dot(sums[i][j], weight, operands[j]);
      }
    }
    // A block is summed by itself first, so that rounding errors grow with the blocks and not with the keys.
    Floats* const running = values + (kv_head * tile_.rows + row) * value_stride + column / kLanes;
    const int stride = value_stride;
    PAGEFOLD_UNROLL for (int i = 0; i < Rows; ++i) {
      const Floats decay = splat(block_rows[i].decay);
      PAGEFOLD_UNROLL for (int j = 0; j < Vectors; ++j) {
        running[i * stride + j] = multiply_add(running[i * stride + j], decay, sums[i][j]);
      }
    }
  }

  const Attention& call_;
  const Task& task_;
  const Tile& tile_;
  const Scorer scorer_;
  const int key_dim_, value_dim_;
  Range plain_;  // keys that are plain for every row
};

}  // namespace pagefold::PAGEFOLD_ISA
