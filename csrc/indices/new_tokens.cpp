// The positions, slots and tree words of a step's new tokens. Results are new tensors, so values are checked as they
// are written.
#include <bit>

#include "builders.h"
#include "checks.h"
#include "rows.h"
#include "tokens.h"

namespace pagefold {
namespace {

constexpr int64_t kChildOfCache = -1, kNoTree = -2;

void fill(const Vector& out, int64_t value) {
  for (int64_t token = 0; token < out.size; ++token) out.store(token, value);
}

// The bits of a request's token `index` and of its ancestors.
std::uint64_t ancestors_of(const Vector& parents, int64_t first, int64_t count, int64_t index) {
  std::uint64_t word = 0;
  for (int64_t node = index; node != kChildOfCache;) {
    word |= std::uint64_t{1} << node;
    const int64_t parent = parents[first + node];
    if (parent < kChildOfCache || parent >= count) {
      refuse(parents.name(), "[", first + node, "] is ", parent, " in a tree of ", count,
             " tokens: name one of them, counted from the request's first, or pass -1 for a child of the cached keys");
    }
    if (parent >= 0 && word >> parent & 1) {
      refuse(parents.name(), "[", first + node, "] is ", parent, ", which closes a cycle: let each path end at -1");
    }
    node = parent;
  }
  return word;
}

}  // namespace

void list_positions(const NewPositions& call) {
  const Tokens tokens(call.query_offsets, call.seq_lens, {}, call.out.size);
  Step step{};
  step.query_offsets = call.query_offsets.view(), step.seq_lens = call.seq_lens.view();
  step.tree = call.tree.view(), step.tree_offsets = call.tree_offsets.view(), step.tree_tokens = call.tree.size;
  fill(call.out, 0);
  for (int64_t request = 0; request < call.seq_lens.size; ++request) {
    const int64_t length = tokens.seq_len(request), count = tokens.query_len(request);
    if (!length || !count) continue;
    if (call.tree) check_tree(step, request);
    const int64_t drafts = tree_size(step, request), end = call.query_offsets[request + 1];
    for (int64_t back = std::min(count, length); back > 0; --back) {
      const std::uint64_t word = drafts ? call.tree[call.tree_offsets[request + 1] - back] : 0;
      call.out.store(end - back, drafts ? length - drafts + std::popcount(word) - 1 : length - back);
    }
  }
}

void list_slots(const NewSlots& call) {
  const Tokens tokens(call.query_offsets, call.seq_lens, {}, call.out.size);
  fill(call.out, -1);
  for (int64_t request = 0, end_row = 0; request < call.seq_lens.size; ++request) {
    const int64_t length = tokens.seq_len(request), end = call.query_offsets[request + 1];
    if (!call.table && (end_row += length) > kMaxIndex) {
      refuse(call.seq_lens.name(), "[", request, "] is ", length, ", which brings a ragged batch to ", end_row,
             " keys: pass at most ", kMaxIndex, " at a time");
    }
    for (int64_t key = std::max<int64_t>(length - tokens.query_len(request), 0); key < length; ++key) {
      if (!call.table) {
        call.out.store(end - length + key, end_row - length + key);
      } else if (const int64_t column = key / call.page_size; column % call.world == call.rank) {
        const int64_t page = page_at(call.table, request, column / call.world, kMaxIndex);
        call.out.store(end - length + key, page * call.page_size + key % call.page_size);
      }
    }
  }
}

void list_ancestors(const Ancestors& call) {
  Vector requests{};  // of which only the count is read
  requests.size = call.query_offsets.size - 1;
  const Tokens tokens(call.query_offsets, requests, {}, call.out.size);
  const Vector& parents = call.parents;
  fill(call.out, 0);
  for (int64_t request = 0; request < requests.size; ++request) {
    const int64_t first = call.query_offsets[request], count = tokens.query_len(request);
    const bool is_tree = count && parents[first] != kNoTree;
    if (is_tree && count > kMaxTreeTokens) {
      refuse(parents.name(), "[", first, "] is ", parents[first], " but request ", request, " has ", count,
             " tokens: pass at most ", kMaxTreeTokens, " in a tree, or -2 throughout a request that is none");
    }
    for (int64_t index = 0; index < count; ++index) {
      if ((parents[first + index] != kNoTree) != is_tree) {
        refuse(parents.name(), "[", first + index, "] is ", parents[first + index], " but request ", request,
               " begins with ", parents[first], ": pass -2 for all of a request's tokens, or for none");
      }
      if (is_tree) call.out.store(first + index, int64_t(ancestors_of(parents, first, count, index)));
    }
  }
}

}  // namespace pagefold
