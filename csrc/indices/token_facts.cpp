#include <vector>

#include "builders.h"
#include "tokens.h"

namespace pagefold {
namespace {

struct Facts {
  int32_t request = 0, left = 0, right = 0;
  int64_t entry_slot = -1;
};

bool is_valid(const TokenFacts& call, int64_t token) {
  return token < call.own_slots.size && call.own_slots[token] >= 0;
}

void see_spans(const TokenFacts& call, const Token& token, Facts& facts) {
  const int64_t first = count_at(call.span_offsets, token.request);
  const int64_t end = count_at(call.span_offsets, token.request + 1);
  if (end < first) refuse(call.span_offsets.name(), "[", token.request + 1, "] is ", end, ": pass a running sum");
  for (int64_t span = first; span < end; ++span) {
    const int64_t start = count_at(call.span_starts, span), last = count_at(call.span_ends, span);
    if (token.position < start || token.position > last || !call.span_reach) continue;
    if (start < token.cached || last >= token.seq_len) {
      refuse(call.span_starts.name(), " gives request ", token.request, " the span [", start, ", ", last,
             "] but its new tokens are [", token.cached, ", ", token.seq_len - 1, "]: prefill an image in one step");
    }
    facts.left = static_cast<int32_t>(std::min(token.position - start, call.span_reach - 1));
    facts.right = static_cast<int32_t>(std::min(last - token.position, call.span_reach));
  }
}

// Positions fit 32 bits, whose division is the quicker.
int64_t entry_slot(const TokenFacts& call, const Token& token) {
  const std::uint32_t ratio = call.ratio, page_size = call.page_size, interleave = call.interleave;
  auto position = static_cast<std::uint32_t>(token.position);
  if (token.position < 0 || (position + 1) % ratio) return -1;
  if (call.ranks > 1) position = position / (interleave * call.ranks) * interleave + position % interleave;
  const std::uint32_t entry = position / ratio;
  return page_at(call.entry_table, token.request, entry / page_size, kMaxIndex) * page_size + entry % page_size;
}

int64_t covered_keys(const TokenFacts& call, const Tokens& tokens, int64_t request) {
  const int64_t query_len = tokens.query_len(request), cached = tokens.seq_len(request) - query_len;
  return query_len + std::clamp<int64_t>(cached - count_at(call.first_key, request), 0, call.window - 1);
}

}  // namespace

void describe_tokens(const TokenFacts& call) {
  const Tokens tokens(call.query_offsets, call.seq_lens, call.requests, call.own_slots.size);
  std::vector<Facts> all(call.end_token - call.first_token);
  int64_t near = 0;
  for (int64_t index = call.first_token; index < call.end_token; ++index) {
    const auto token = tokens.locate(index, near);
    if (!token) continue;
    Facts& facts = all[index - call.first_token];
    near = facts.request = static_cast<int32_t>(token->request);
    if (call.out_left && index >= call.first_span_token) see_spans(call, *token, facts);
    if (call.out_entry_slots && is_valid(call, index)) facts.entry_slot = entry_slot(call, *token);
  }
  std::vector<int64_t> covered(call.out_covered.size);
  for (int64_t index = 0; index < std::ssize(covered); ++index) {
    covered[index] = covered_keys(call, tokens, call.first_request + index);
  }

  const auto write = [&](const Vector out, int64_t first, const auto& value_of) {
    for (int64_t index = first; out && index < call.end_token; ++index) {
      out.store(index, value_of(all[index - call.first_token], index));
    }
  };
  const int64_t first = call.first_token, first_in_spans = std::max(first, call.first_span_token);
  write(call.out_requests, first, [](const Facts& facts, int64_t) { return facts.request; });
  write(call.out_valid, first, [&](const Facts&, int64_t index) { return is_valid(call, index); });
  write(call.out_left, first_in_spans, [](const Facts& facts, int64_t) { return facts.left; });
  write(call.out_right, first_in_spans, [](const Facts& facts, int64_t) { return facts.right; });
  write(call.out_entry_slots, first, [](const Facts& facts, int64_t) { return facts.entry_slot; });
  for (int64_t index = 0; index < std::ssize(covered); ++index) call.out_covered.store(index, covered[index]);
}

}  // namespace pagefold
