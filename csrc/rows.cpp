#include "rows.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace pagefold {
namespace {

struct Reach {
  int64_t back, ahead;
};

struct Span {
  int64_t start, end;
};

struct Request {
  int64_t number, first_token, query_len, seq_len, first_key, key_offset;
  Rule rule;
  int64_t drafts = 0;         // see `tree_size`
  std::vector<Span> spans{};  // if the step has any: for each of the last positions, the union of those that hold it
};

Range range_or_empty(int64_t begin, int64_t end) {
  return begin < end ? Range{static_cast<int32_t>(begin), static_cast<int32_t>(end)} : Range{};
}

Rule rule_of(const Step& step, int64_t request) {
  Rule rule = step.rule;
  if (const View<1>& flags = step.causal) {
    if (flags.item_size == 1 ? *flags.address(request) != std::byte{0} : flags.integer(request) != 0) rule.ahead = 0;
  }
  if (step.sink_tokens) rule.sink_tokens = step.sink_tokens.integer(request);
  return rule;
}

// A position's greatest end is that of all spans that start by it, and its least start that of all that end after it.
void join_spans(const Step& step, Request& request) {
  const int64_t count = std::max(request.query_len, request.drafts), first = request.seq_len - count;
  std::vector<Span>& joined = request.spans;
  joined.assign(count, {kMaxLength, first});
  for (int64_t span = 0; span < step.span_count && count; ++span) {
    const int64_t start = step.spans.integer(request.number, span, 0);
    const int64_t end = step.spans.integer(request.number, span, 1);
    if (start == end || start >= request.seq_len || end <= first) continue;
    Span& opening = joined[std::max(start, first) - first];
    Span& closing = joined[std::min(end, request.seq_len) - 1 - first];
    opening.end = std::max(opening.end, end), closing.start = std::min(closing.start, start);
  }
  for (int64_t up = 1, down = count - 2; up < count; ++up, --down) {
    joined[up].end = std::max(joined[up].end, joined[up - 1].end);
    joined[down].start = std::min(joined[down].start, joined[down + 1].start);
  }
}

Reach reach_of(const Request& request, int64_t position) {
  const Rule& rule = request.rule;
  Reach reach{rule.back, rule.ahead};
  if (rule.chunk) {
    const int64_t offset = (position % rule.chunk + rule.chunk) % rule.chunk;
    reach = {std::min(reach.back, offset), std::min(reach.ahead, rule.chunk - 1 - offset)};
  }
  if (request.spans.empty()) return reach;
  const auto [start, end] = request.spans[position - request.seq_len + std::ssize(request.spans)];
  if (position >= end) return reach;
  return {std::max(reach.back, std::min(position - start, rule.span_back)),
          std::max(reach.ahead, std::min(end - 1 - position, rule.span_ahead))};
}

Row row_that_sees_nothing(const Request& request, int64_t index) {
  Row row{};
  row.request = static_cast<int32_t>(request.number);
  row.index = static_cast<int32_t>(index);
  row.query_len = static_cast<int32_t>(request.query_len);
  row.position = static_cast<int32_t>(request.seq_len - request.query_len + index);
  row.key_offset = static_cast<int32_t>(request.key_offset);
  row.tree_start = kMaxLength;
  return row;
}

void see_neighbours(const Request& request, Row& row) {
  const auto [back, ahead] = reach_of(request, row.position);
  row.keys = range_or_empty(std::max(row.position - back, request.first_key),
                            std::min(row.position + ahead + 1, request.seq_len));
}

void keep_range(const Step& step, int64_t token, Row& row) {
  row.keys = range_or_empty(std::max<int64_t>(row.keys.begin, step.token_ranges.integer(token, 0)),
                            std::min<int64_t>(row.keys.end, step.token_ranges.integer(token, 1)));
}

void see_ancestors(const Step& step, const Request& request, Row& row) {
  const int64_t tree_start = request.seq_len - request.drafts, first_word = step.tree_offsets.integer(request.number);
  const auto word_of = [&](int64_t index) { return std::uint64_t(step.tree.integer(first_word + index)); };
  const auto position_of = [&](int64_t index) { return tree_start + std::popcount(word_of(index)) - 1; };

  const int64_t own = request.drafts - request.query_len + row.index;
  const int64_t position = position_of(own), floor = position - reach_of(request, position).back;
  std::uint64_t word = word_of(own);
  for (int64_t other = 0; other < request.drafts; ++other) {
    const bool in_reach = position_of(other) >= floor || position_of(other) < request.rule.sink_tokens;
    if (!in_reach || tree_start + other < request.first_key) word &= ~(std::uint64_t{1} << other);
  }
  row.position = static_cast<int32_t>(position);
  row.keys = range_or_empty(std::max(std::min(floor, tree_start), request.first_key), request.seq_len);
  row.tree_start = static_cast<int32_t>(tree_start);
  row.tree_low = static_cast<std::uint32_t>(word);
  row.tree_high = static_cast<std::uint32_t>(word >> 32);
}

// Renumbers the keys of a row. The map keeps their order, so ranges stay ranges and unions stay whole.
void keep_shard(const Step& step, Row& row) {
  const auto local = [&](int64_t key) { return static_cast<int32_t>(local_key(step, key)); };
  row.sinks = range_or_empty(local(row.sinks.begin), local(row.sinks.end));
  row.keys = {local(row.keys.begin), local(row.keys.end)};
  if (row.keys.empty() && row.sinks.empty()) row.keys = {};
  if (row.tree_start == kMaxLength) return;
  std::uint64_t word = 0;
  for (auto left = std::uint64_t{row.tree_high} << 32 | row.tree_low; left; left &= left - 1) {
    const int64_t key = row.tree_start + std::countr_zero(left);
    if (local(key + 1) > local(key)) word |= std::uint64_t{1} << (local(key) - local(row.tree_start));
  }
  row.tree_start = local(row.tree_start);
  row.tree_low = static_cast<std::uint32_t>(word);
  row.tree_high = static_cast<std::uint32_t>(word >> 32);
}

void fill_request(const Step& step, const Request& request, Row* rows) {
  for (int64_t index = 0; index < request.query_len; ++index) {
    Row& row = rows[request.first_token + index] = row_that_sees_nothing(request, index);
    if (!request.seq_len) continue;
    request.drafts ? see_ancestors(step, request, row) : see_neighbours(request, row);
    if (step.token_ranges) keep_range(step, request.first_token + index, row);
    row.sinks = range_or_empty(request.first_key, std::min<int64_t>(request.rule.sink_tokens, row.keys.begin));
    if (step.shard.world > 1) keep_shard(step, row);
  }
}

void copy_seen_pages(const Step& step, const Request& request, const Row* rows) {
  int64_t* const own = step.own_table + request.number * step.own_width;
  const int64_t stride = step.page_table.strides[1];
  for (const Range keys : keys_seen(rows + request.first_token, request.query_len)) {
    if (keys.empty()) continue;
    const int64_t first = keys.begin / step.page_size, end = (keys.end - 1) / step.page_size + 1;
    const auto copy = [&](const auto* given) {
      if (stride == 1) std::copy(given + first, given + end, own + first);
      else for (int64_t column = first; column < end; ++column) own[column] = given[column * stride];
    };
    const void* const row = step.page_table.address(request.number);
    step.page_table.item_size == 4 ? copy(static_cast<const int32_t*>(row)) : copy(static_cast<const int64_t*>(row));
  }
}

}  // namespace

int64_t local_key(const Step& step, int64_t key) {
  const auto [rank, world] = step.shard;
  if (world == 1) return key;
  const int64_t page = key / step.page_size, holder = page % world;
  return (page / world + (holder > rank)) * step.page_size + (holder == rank ? key % step.page_size : 0);
}

int64_t key_count(const Step& step, int64_t request) {
  const int64_t length = step.seq_lens.integer(request);
  if (!step.key_offsets) return length;
  return std::min(length, step.key_offsets.integer(request + 1) - step.key_offsets.integer(request));
}

int64_t tree_size(const Step& step, int64_t request) {
  if (!step.tree) return 0;
  const int64_t first = step.tree_offsets.integer(request), end = step.tree_offsets.integer(request + 1);
  return first < end && step.tree.integer(first) ? end - first : 0;
}

void fill_rows(const Step& step, Row* rows) {
  int64_t token = 0, key_offset = 0;
  for (int64_t number = 0; number < step.requests; ++number) {
    const int64_t end = step.query_offsets.integer(number + 1), seq_len = key_count(step, number);
    if (step.key_offsets) key_offset = step.key_offsets.integer(number);
    const int64_t first_key = step.first_key ? step.first_key.integer(number) : 0;
    Request request{number, token, end - token, seq_len, first_key, key_offset, rule_of(step, number)};
    if (seq_len && end > token) request.drafts = tree_size(step, number);
    if (step.span_count) join_spans(step, request);
    fill_request(step, request, rows);
    if (step.own_table) copy_seen_pages(step, request, rows);
    token = end;
    if (!step.page_size) key_offset += seq_len;
  }
  fill_request(step, {-1, token, step.tokens - token, 0, 0, 0, {}}, rows);
}

std::array<Range, 2> keys_seen(const Row* rows, int64_t count) {
  Range sinks{}, keys{};
  for (const Row* row = rows; row < rows + count; ++row) {
    sinks = sinks.joined(row->sinks);
    keys = keys.joined(row->keys);
  }
  if (sinks.end >= keys.begin) return {Range{}, keys.joined(sinks)};
  return {sinks, keys};
}

}  // namespace pagefold
