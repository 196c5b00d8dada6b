// The radix tree of a step's page table, whatever the order of its requests. What counts as shared is Hopper's rule.
#pragma once

#include <vector>

#include "arguments.h"

namespace pagefold {

// Requests share at least this many keys from key 0 on, and whole blocks.
constexpr int32_t kShortestPrefix = 512, kPrefixBlock = 128;

struct RadixTree {
  struct Request {
    Range tokens;
    int32_t row;     // of the table
    int32_t reach;   // how many leading keys all its tokens see
    int32_t branch;  // while its node is divided: the first token of the first request that goes its way
  };

  // Two or more requests, with the same pages for their first `depth` keys and not for a block more.
  struct Node {
    Range requests;
    int32_t depth;
    int32_t parent;  // or -1
  };

  std::vector<Request> requests;  // those under any node are neighbours. No page's number bears on the order
  std::vector<Node> nodes;        // parents first
};

// Of the requests with up to `most_tokens` new tokens. It reads only entries that they see, in one pass, but for a
// sort by the next block wherever requests part.
RadixTree find_radix_tree(const Reads& reads, int64_t page_size, int64_t most_tokens);

}  // namespace pagefold
