// Bad index values: see faults.py, and `Schedule` in schedule.py for a plan's demands.
#pragma once

#include "common/records.cuh"

DEVICE void report(u64* fault_word, int code, int index) {
  *static_cast<volatile u64*>(fault_word) = u64{u32(max(index, 0))} << 32 | code;
}

DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

// What a plan asks of a call that has `capacity` pages, or rows of a ragged cache, and `tokens` rows of q.
struct Demands {
  const int* words;
  const Row* rows;
  int planned_tokens, tokens;
  u32 capacity;

  // For a whole warp, in one trip to memory: false if no token has a fault.
  DEVICE bool may_fail() const {
    static_assert(kSummaryWords == 4 * 32);
    const uint4 own = reinterpret_cast<const uint4*>(words)[lane_id()];
    const int cut = cut_request();
    return __any_sync(kWholeWarp, (max(max(own.x, own.y), max(own.z, own.w)) > capacity) | (cut >= 0));
  }

  // The fault of a token's request, which this reports, or 0.
  DEVICE int judge(int token, bool paged, u64* fault_word) const {
    const int request = rows[token].request, demand = words[kSummaryWords + 1 + request], cut = cut_request();
    const bool outside = demand > 0 && u32(rows[token].key_offset) + demand > capacity;
    const int fault = demand < 0 ? -demand : !outside ? 0 : paged ? Fault::kPageTable : Fault::kRagged;
    if (fault) report(fault_word, fault, request);
    else if (cut >= 0 && token == 0) report(fault_word, Fault::kQRows, cut);
    return fault ? fault : cut >= 0 && request == cut ? Fault::kQRows : 0;
  }

 private:
  // The first request with a token that q lacks, or -1.
  DEVICE int cut_request() const { return tokens < planned_tokens ? rows[tokens].request : -1; }
};
