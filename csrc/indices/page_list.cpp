#include "builders.h"
#include "checks.h"
#include "errors.h"
#include "gather.h"

namespace pagefold {
namespace {

void store(const View<1>& out, int64_t index, int64_t value) {
  *reinterpret_cast<int32_t*>(out.address(index)) = static_cast<int32_t>(value);
}

// The first page that the request's first query sees outside the shared prefix.
int64_t first_needed_page(const PageList& call, int64_t request, int64_t seq_len) {
  if (!seq_len) return 0;
  const Step& step = call.step;
  const int64_t query_len = step.query_offsets.integer(request + 1) - step.query_offsets.integer(request);
  const int64_t cached = std::max<int64_t>(seq_len - std::max<int64_t>(query_len, 1), 0);
  if (call.shared_prefix > cached) {
    refuse("shared_prefix=", call.shared_prefix, " but request ", request, " has ", cached,
           " keys before its first query: end the prefix before every query");
  }
  return std::max(cached - step.rule.back, call.shared_prefix) / step.page_size;
}

}  // namespace

void list_pages(const PageList& call) {
  const Step& step = call.step;
  check_step(step);

  // A request beyond the windowed ones also lists pages that it does not see, whose entries may be anything.
  std::vector<Run> listed(step.requests), needed(step.requests);
  int64_t total = 0;
  for (int64_t request = 0; request < step.requests; ++request) {
    const int64_t seq_len = step.seq_lens.integer(request), end = (seq_len + step.page_size - 1) / step.page_size;
    const int64_t first_needed = first_needed_page(call, request, seq_len);
    const int64_t first = request < call.windowed_requests || call.shared_prefix ? first_needed : 0;
    needed[request] = {request, first_needed, end - first_needed, 0};
    listed[request] = {request, first, end - first, total * call.indices.strides[0]};
    total += end - first;
  }
  if (total > kMaxIndex) refuse("seq_lens come to ", total, " pages: list at most ", kMaxIndex, " at a time");
  if (total > call.index_capacity) {
    refuse("out.indices has ", call.index_capacity, " elements but the batch lists ", total,
           " pages: make the first list with the largest table, or leave out unset");
  }
  check_page_runs(call.threads, call.page_table, needed, kMaxIndex);

  gather(call.threads, {call.page_table}, listed, call.indices);
  store(call.indptr, 0, 0);
  for (int64_t request = 0, offset = 0; request < call.request_capacity; ++request) {
    const Run run = request < step.requests ? listed[request] : Run{};
    const int64_t kv_len = run.count ? step.seq_lens.integer(request) - run.first * step.page_size : 0;
    store(call.indptr, request + 1, offset += run.count);
    store(call.last_page_len, request, run.count ? kv_len - (run.count - 1) * step.page_size : 0);
    store(call.kv_lens, request, kv_len);
  }
}

}  // namespace pagefold
