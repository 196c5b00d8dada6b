#include <functional>
#include <numeric>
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

// The span that each token of a request takes: the last that holds it. Spans come in any order and may overlap, so
// they claim positions from the last to the first, and each skips what is claimed already.
class Images {
 public:
  explicit Images(const TokenFacts& call) : call_(call) {}

  // `following` bounds how many of the request's later tokens will be asked for.
  void see(const Token& token, int64_t following, Facts& facts) {
    if (token.request != request_) share_out(token, std::min(token.seq_len - token.position, following + 1));
    const int32_t span = holders_[token.position - first_position_];
    if (span < 0) return;
    const int64_t start = call_.span_starts[span], last = call_.span_ends[span];
    if (is_cut(token, span)) {
      refuse(call_.span_starts.name(), " gives request ", token.request, " the span [", start, ", ", last,
             "] but its new tokens are [", token.cached, ", ", token.seq_len - 1, "]: prefill an image in one step");
    }
    facts.left = static_cast<int32_t>(std::min(token.position - start, call_.span_reach - 1));
    facts.right = static_cast<int32_t>(std::min(last - token.position, call_.span_reach));
  }

 private:
  bool is_cut(const Token& token, int64_t span) const {
    return call_.span_starts[span] < token.cached || call_.span_ends[span] >= token.seq_len;
  }

  // For `count` positions from the token's. A span that the step cuts claims first, so that no other hides it.
  void share_out(const Token& token, int64_t count) {
    const int64_t first = count_at(call_.span_offsets, token.request);
    const int64_t end = count_at(call_.span_offsets, token.request + 1);
    if (end < first) refuse(call_.span_offsets.name(), "[", token.request + 1, "] is ", end, ": pass a running sum");
    request_ = token.request, first_position_ = token.position;
    holders_.assign(count, -1);
    next_.resize(count + 1);
    std::iota(next_.begin(), next_.end(), 0);
    for (int64_t span = first; span < end; ++span) {
      count_at(call_.span_starts, span), count_at(call_.span_ends, span);
      if (is_cut(token, span)) claim(span);
    }
    for (int64_t span = end - 1; span >= first; --span) claim(span);
  }

  void claim(int64_t span) {
    const int64_t begin = std::max<int64_t>(call_.span_starts[span] - first_position_, 0);
    const int64_t end = std::min<int64_t>(call_.span_ends[span] + 1 - first_position_, std::ssize(holders_));
    if (begin >= end || !call_.span_reach) return;
    for (int32_t place = unclaimed(int32_t(begin)); place < end; place = unclaimed(place + 1)) {
      holders_[place] = static_cast<int32_t>(span);
      next_[place] = place + 1;
    }
  }

  // The first such place from `place` on. Each search halves the path that it follows.
  int32_t unclaimed(int32_t place) {
    while (next_[place] != place) place = next_[place] = next_[next_[place]];
    return place;
  }

  const TokenFacts& call_;
  int64_t request_ = -1, first_position_ = 0;
  std::vector<int32_t> holders_, next_;
};

[[gnu::noinline]] void see_images(const TokenFacts& call, const Tokens& tokens, std::vector<Facts>& all) {
  Images images(call);
  for (int64_t index = std::max(call.first_token, call.first_prefill_token); index < call.end_token; ++index) {
    Facts& facts = all[index - call.first_token];
    if (const auto token = tokens.locate(index, facts.request)) images.see(*token, call.end_token - 1 - index, facts);
  }
}

// Positions fit 32 bits, whose division is the quicker.
int64_t entry_slot(const TokenFacts& call, const Token& token) {
  const std::uint32_t ratio = call.ratio, page_size = call.page_size, interleave = call.interleave;
  auto position = static_cast<std::uint32_t>(token.position);
  const std::uint32_t past_entry = ratio & (ratio - 1) ? (position + 1) % ratio : (position + 1) & (ratio - 1);
  if (token.position < 0 || past_entry) return -1;
  if (call.ranks > 1) position = position / (interleave * call.ranks) * interleave + position % interleave;
  const std::uint32_t entry = position / ratio;
  return page_at(call.entry_table, token.request, entry / page_size, kMaxIndex) * page_size + entry % page_size;
}

void check_slots_fit_int32(const TokenFacts& call, const std::vector<Facts>& all) {
  for (const Facts& facts : all) {
    if (facts.entry_slot <= kMaxIndex) continue;
    refuse(call.out_entry_slots.name(), " is int32 but ", call.entry_table.name(), " gives slot ", facts.entry_slot,
           ": pass an int64 tensor");
  }
}

// Another step's copies would split the batch in the wrong place, or plan too small a workspace.
[[gnu::noinline]] void check_host_copies(const TokenFacts& call) {
  const auto check = [](const Vector& copy, const Vector& original, int64_t first, const auto& is_stale) {
    for (int64_t index = first; index < copy.size; ++index) {
      if (!is_stale(copy[index], original[index])) continue;
      refuse(copy.name(), "[", index, "] is ", copy[index], " but ", original.name(), "[", index, "] is ",
             original[index], ": pass this step's copy, or None");
    }
  };
  check(call.host_offsets, call.query_offsets, 0, std::not_equal_to{});
  check(call.host_lens, call.seq_lens, call.first_prefill, std::less{});
}

int64_t covered_keys(const TokenFacts& call, const Tokens& tokens, int64_t request) {
  const int64_t query_len = tokens.query_len(request), cached = tokens.seq_len(request) - query_len;
  return query_len + std::clamp<int64_t>(cached - count_at(call.first_key, request), 0, call.window - 1);
}

}  // namespace

void describe_tokens(const TokenFacts& call) {
  check_host_copies(call);
  const Tokens tokens(call.query_offsets, call.seq_lens, call.requests, call.own_slots.size);
  std::vector<Facts> all(call.end_token - call.first_token);
  const bool only_images = !call.out_requests && !call.out_entry_slots;
  for (int64_t index = call.first_token, near = 0; index < call.end_token && !only_images; ++index) {
    const auto token = tokens.locate(index, near);
    if (!token) continue;
    Facts& facts = all[index - call.first_token];
    near = facts.request = static_cast<int32_t>(token->request);
    if (call.out_entry_slots && is_valid(call, index)) facts.entry_slot = entry_slot(call, *token);
  }
  if (call.out_left) see_images(call, tokens, all);
  if (call.out_entry_slots.item_size == 4) check_slots_fit_int32(call, all);
  std::vector<int64_t> covered(call.out_covered.size);
  for (int64_t index = 0; index < std::ssize(covered); ++index) {
    covered[index] = covered_keys(call, tokens, call.first_prefill + index);
  }

  const auto write = [&](const Vector out, int64_t first, const auto& value_of) {
    for (int64_t index = first; out && index < call.end_token; ++index) {
      out.store(index, value_of(all[index - call.first_token], index));
    }
  };
  const int64_t first = call.first_token, first_in_spans = std::max(first, call.first_prefill_token);
  write(call.out_requests, first, [](const Facts& facts, int64_t) { return facts.request; });
  write(call.out_valid, first, [&](const Facts&, int64_t index) { return is_valid(call, index); });
  write(call.out_left, first_in_spans, [](const Facts& facts, int64_t) { return facts.left; });
  write(call.out_right, first_in_spans, [](const Facts& facts, int64_t) { return facts.right; });
  write(call.out_entry_slots, first, [](const Facts& facts, int64_t) { return facts.entry_slot; });
  for (int64_t index = 0; index < std::ssize(covered); ++index) call.out_covered.store(index, covered[index]);
}

}  // namespace pagefold
