// Structs for the calls that every layer makes. Packing a field takes Python as long as a kernel takes over a key, so
// it packs a whole one once for all calls of the same layouts, and after that only what may differ between them.
#pragma once

#include <cstring>

#include "arguments.h"

namespace pagefold {

struct PoolAddresses {
  std::byte *k, *v, *k_scale, *v_scale, *k_token_scales, *v_token_scales;

  void move(Pool& pool) const {
    pool.k.data = k, pool.v.data = v, pool.k_scale.data = k_scale, pool.v_scale.data = v_scale;
    pool.k_token_scales.data = k_token_scales, pool.v_token_scales.data = v_token_scales;
  }
};

struct RepeatedAttention {
  std::byte first[offsetof(Attention, max_logits)];
  int64_t threads;
  const Row* rows;
  std::byte* page_table;
  PoolAddresses pool;
  std::byte *q, *out;
  float* lse;
  std::byte *ids, *bias;
  std::byte weights[sizeof first - offsetof(Attention, sink_logits)];  // the tensors of `Scoring`

  Attention call() const {
    Attention call{};
    std::memcpy(&call, first, sizeof first);
    call.threads.count = threads;
    call.reads.rows = rows, call.reads.page_table.data = page_table;
    pool.move(call.pool);
    call.q.data = q, call.out.data = out, call.lse = lse;
    call.blocks.ids.data = ids, call.bias.values.data = bias;
    std::memcpy(reinterpret_cast<std::byte*>(&call) + sizeof first - sizeof weights, weights, sizeof weights);
    return call;
  }
};

struct RepeatedAppend {
  Append first;
  int64_t isa, threads;
  PoolAddresses pool;
  std::byte *slots, *k, *v;

  Append call() const {
    Append call = first;
    call.isa = isa, call.threads.count = threads;
    pool.move(call.pool);
    call.slots.values.data = slots, call.k.data = k, call.v.data = v;
    return call;
  }
};

}  // namespace pagefold
