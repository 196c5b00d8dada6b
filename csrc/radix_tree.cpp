#include "radix_tree.h"

#include <algorithm>
#include <compare>
#include <cstring>
#include <span>
#include <utility>

namespace pagefold {
namespace {

using Request = RadixTree::Request;

int32_t reach_of(std::span<const Row> tokens) {
  int32_t reach = kMaxLength;
  for (const Row& row : tokens) reach = row.keys.begin ? 0 : std::min({reach, row.keys.end, row.tree_start});
  return reach;
}

// The columns of the table that hold some keys.
class Columns {
 public:
  Columns(const View<2>& table, int64_t page_size, Range keys)
      : table_(table), first_(keys.begin / page_size), last_((keys.end - 1) / page_size), end_key_(keys.end) {}

  // A request that does not see all of these keys is equal only to itself, and comes last.
  std::strong_ordering compare(const Request& a, const Request& b) const {
    const auto stop = [&](const Request& request) { return request.reach < end_key_ ? request.row : -1; };
    if (stop(a) >= 0 || stop(b) >= 0) return stop(a) <=> stop(b);
    if (table_.strides[1] == 1) {  // any order serves to bring equals together
      const std::size_t bytes = (last_ + 1 - first_) * table_.item_size;
      return std::memcmp(table_.address(a.row, first_), table_.address(b.row, first_), bytes) <=> 0;
    }
    for (int64_t column = first_; column <= last_; ++column) {
      if (const auto order = table_.integer(a.row, column) <=> table_.integer(b.row, column); order != 0) return order;
    }
    return std::strong_ordering::equal;
  }

  bool all_agree(std::span<const Request> requests) const {
    return std::ranges::all_of(requests.subspan(1), [&](const Request& own) { return compare(requests[0], own) == 0; });
  }

  // Makes neighbours of the requests that agree, and gives them one `branch`.
  void group(std::span<Request> requests) const {
    std::ranges::sort(requests, [&](const Request& a, const Request& b) {
      const auto order = compare(a, b);
      return order != 0 ? order < 0 : a.row < b.row;
    });
    const Request* before = nullptr;
    for (Request& own : requests) {
      own.branch = before && compare(*before, own) == 0 ? before->branch : own.tokens.begin;
      before = &own;
    }
    std::ranges::sort(requests, {}, [](const Request& own) { return std::pair(own.branch, own.row); });
  }

 private:
  const View<2>& table_;
  int64_t first_, last_;
  int32_t end_key_;
};

}  // namespace

RadixTree find_radix_tree(const Reads& reads, int64_t page_size, int64_t most_tokens) {
  RadixTree tree;
  for (int32_t token = 0; token < reads.tokens && reads.rows[token].request >= 0;) {
    const Row& row = reads.rows[token];
    const Range tokens{token, token + row.query_len};
    const int32_t reach = row.query_len <= most_tokens ? reach_of({&row, std::size_t(row.query_len)}) : 0;
    if (reach >= kShortestPrefix) tree.requests.push_back({tokens, row.request, reach, 0});
    token = tokens.end;
  }
  const auto requests_in = [&](Range range) { return std::span(tree.requests).subspan(range.begin, range.size()); };
  const auto columns_of = [&](Range keys) { return Columns(reads.page_table, page_size, keys); };

  const auto add_children = [&](int32_t parent, Range under, Range next_keys) {
    columns_of(next_keys).group(requests_in(under));
    for (Range own{under.begin, under.begin}; own.end < under.end;) {
      own = {own.end, own.end + 1};
      while (own.end < under.end && tree.requests[own.end].branch == tree.requests[own.begin].branch) ++own.end;
      if (own.size() < 2) continue;
      int32_t depth = next_keys.end;
      while (columns_of({depth, depth + kPrefixBlock}).all_agree(requests_in(own))) depth += kPrefixBlock;
      tree.nodes.push_back({own, depth, parent});
    }
  };
  if (tree.requests.size() > 1) add_children(-1, {0, int32_t(tree.requests.size())}, {0, kShortestPrefix});
  for (int32_t index = 0; index < std::ssize(tree.nodes); ++index) {
    const RadixTree::Node node = tree.nodes[index];
    add_children(index, node.requests, {node.depth, node.depth + kPrefixBlock});
  }
  return tree;
}

}  // namespace pagefold
