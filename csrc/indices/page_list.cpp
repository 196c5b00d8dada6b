#include "builders.h"
#include "checks.h"
#include "errors.h"
#include "gather.h"

namespace pagefold {
namespace {

// The batch as the planner's checks take it.
Step step_of(const Pages& call) {
  Step step{};
  step.tokens = kMaxLength;
  step.page_size = call.page_size;
  step.requests = call.seq_lens.size;
  step.table_width = call.table.columns();
  step.query_offsets = call.query_offsets.view();
  step.seq_lens = call.seq_lens.view();
  step.shard = {0, 1};
  return step;
}

// The first page that the request's first query sees outside the shared prefix.
int64_t first_needed_page(const Pages& call, int64_t request, int64_t seq_len) {
  if (!seq_len) return 0;
  const int64_t query_len = call.query_offsets[request + 1] - call.query_offsets[request];
  const int64_t cached = std::max<int64_t>(seq_len - std::max<int64_t>(query_len, 1), 0);
  if (call.shared_prefix > cached) {
    refuse("shared_prefix=", call.shared_prefix, " but request ", request, " has ", cached,
           " keys before its first query: end the prefix before every query");
  }
  return std::max(cached - call.back, call.shared_prefix) / call.page_size;
}

}  // namespace

void list_pages(const Pages& call) {
  const Step step = step_of(call);
  check_step(step);

  // A request beyond the windowed ones also lists pages that it does not see, whose entries may be anything.
  std::vector<Slice> listed(step.requests), needed(step.requests);
  int64_t total = 0;
  for (int64_t request = 0; request < step.requests; ++request) {
    const int64_t seq_len = step.seq_lens.integer(request), end = (seq_len + step.page_size - 1) / step.page_size;
    const int64_t first_needed = first_needed_page(call, request, seq_len);
    const int64_t first = request < call.windowed_requests || call.shared_prefix ? first_needed : 0;
    needed[request] = {request, first_needed, end - first_needed, 0};
    listed[request] = {request, first, end - first, total * call.indices.stride};
    total += end - first;
  }
  if (total > kMaxIndex) refuse("seq_lens come to ", total, " pages: list at most ", kMaxIndex, " at a time");
  if (total > call.indices.size) {
    refuse("out.indices has ", call.indices.size, " elements but the batch lists ", total,
           " pages: make the first list with the largest table, or leave out unset");
  }
  check_page_slices(call.threads, call.table.view(), needed, kMaxIndex);

  gather(call.threads, {call.table.view()}, listed, call.indices.view());
  call.indptr.store(0, 0);
  for (int64_t request = 0, offset = 0; request < call.kv_lens.size; ++request) {
    const Slice slice = request < step.requests ? listed[request] : Slice{};
    const int64_t kv_len = slice.count ? step.seq_lens.integer(request) - slice.first * step.page_size : 0;
    call.indptr.store(request + 1, offset += slice.count);
    call.last_page_len.store(request, slice.count ? kv_len - (slice.count - 1) * step.page_size : 0);
    call.kv_lens.store(request, kv_len);
  }
}

}  // namespace pagefold
