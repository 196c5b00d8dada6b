#include "sharing.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "schedule.h"

namespace pagefold {
namespace {

// Calls `visit(keys)` for ranges that cover what a token has chosen and sees `within`. They may overlap.
template <class Visit>
void for_each_chosen(const Attention& call, int64_t token, int64_t kv_head, Range within, const Visit& visit) {
  const KeyBlocks& blocks = call.blocks;
  const Row& row = call.reads.rows[token];
  const Row* const new_tokens = &row - row.index;
  const Range seen[] = {row.sinks.within(within), row.keys.within({0, row.tree_start}).within(within)};
  std::uint64_t unchosen = std::uint64_t{row.tree_high} << 32 | row.tree_low;  // of the draft keys that it sees
  const auto choose = [&](int64_t begin, int64_t end) {
    const Range positions{int32_t(begin), int32_t(std::min<int64_t>(end, kMaxLength))};
    for (const Range keys : seen) {
      if (!keys.within(positions).empty()) visit(keys.within(positions));
    }
    for (auto left = end > row.tree_start ? unchosen : 0; left; left &= left - 1) {
      const int index = std::countr_zero(left);
      if (new_tokens[index].position < begin || new_tokens[index].position >= end) continue;
      unchosen ^= std::uint64_t{1} << index;
      const Range key = within.within({row.tree_start + index, row.tree_start + index + 1});
      if (!key.empty()) visit(key);
    }
  };
  const int64_t last_id = (kMaxLength - 1) / blocks.size, next = row.position + 1;
  for (int64_t column = 0; column < blocks.width; ++column) {
    const int64_t id = blocks.ids.integer(token, kv_head, column);
    if (id >= 0 && id <= last_id) choose(id * blocks.size, (id + 1) * blocks.size);
  }
  if (blocks.tail && next > 0) choose(next / blocks.size * blocks.size, next);
}

// Writes a list of `ChosenKeys`, and returns its end.
Range* list_keys(const Attention& call, int64_t token, int64_t kv_head, Range within, Range* list) {
  Range *found = list, *end = list;
  for_each_chosen(call, token, kv_head, within, [&](Range keys) { *found++ = keys; });
  std::ranges::sort(list, found, {}, &Range::begin);
  for (const Range* keys = list; keys < found; ++keys) {
    if (end > list && keys->begin <= end[-1].end) {
      end[-1] = end[-1].joined(*keys);
    } else {
      *end++ = *keys;
    }
  }
  *end++ = ChosenKeys::kListEnd;
  return end;
}

}  // namespace

bool sees_chosen_keys(const Attention& call, int64_t token, int64_t kv_head) {
  bool any = false;
  for_each_chosen(call, token, kv_head, {0, kMaxLength}, [&](Range) { any = true; });
  return any;
}

Sharing::Sharing(const Attention& call, const Kernels& kernels, const Tile& whole, Range within, Range* room)
    : call_(call), kernels_(kernels), whole_(whole), tokens_(int(whole.rows / call.group())) {
  for (int token = 0; token < tokens_; ++token) {
    lists_[token] = room;
    room = list_keys(call, whole.first_row / call.group() + token, whole.first_kv_head, within, room);
  }
  share({0, tokens_});
}

ChosenKeys Sharing::walk_of(Range tokens) const {
  ChosenKeys walk{tokens.size(), {}};
  std::copy(lists_ + tokens.begin, lists_ + tokens.end, walk.lists);
  return walk;
}

Tile Sharing::tile_of(Range tokens, Range keys) const { return part_of(call_, kernels_, whole_, tokens, keys); }

// Keeps the tokens together if that beats the best for each half of them. Returns the cost.
double Sharing::share(Range tokens) {
  const int32_t middle = (tokens.begin + tokens.end) / 2;
  const double apart = tokens.size() == 1 ? std::numeric_limits<double>::infinity()
                                          : share({tokens.begin, middle}) + share({middle, tokens.end});
  const double fixed = cost_of(call_, kernels_, tile_of(tokens, {}));
  const double per_key = cost_of(call_, kernels_, tile_of(tokens, {0, 1})) - fixed;
  ChosenKeys walk = walk_of(tokens);
  for (int32_t keys = 0; fixed + keys * per_key < apart;) {
    const int32_t more = walk.take(kMaxLength).keys.size();
    keys += more;
    if (more) continue;
    shares_[tokens.begin] = {tokens.end, keys};
    return fixed + keys * per_key;
  }
  return apart;
}

}  // namespace pagefold
