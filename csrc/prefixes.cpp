#include "prefixes.h"

#include <algorithm>

#include "radix_tree.h"
#include "schedule.h"

namespace pagefold {
namespace {

// For each KV head. A request with more, unless they are of one token, has little to gain.
constexpr int64_t kMostSharingRows = 64;
// A token's partial takes them one after another, and loses a little with each.
constexpr int kMostLevels = 64;
// What a prefix costs besides its keys: as much as this many more, and a round of the threads.
constexpr int kPrefixCostInKeys = 64;
constexpr double kLevelCost = 1e7;

// What prefixes take of the way from the root to a node.
struct Path {
  int32_t keys, levels;
};

// For each node, with its own prefix if it has one. From the root down, a node gets one if that costs less than to
// leave its keys to those below it.
std::vector<Path> choose_paths(const Attention& call, const Kernels& kernels, const RadixTree& tree) {
  struct Sums {
    int64_t rows;
    double apart;
  };
  std::vector<Sums> before{{}};
  for (const RadixTree::Request& request : tree.requests) {
    const int64_t rows = request.tokens.size() * call.group();
    before.push_back({before.back().rows + rows, before.back().apart + cost_of_key(call, kernels, rows)});
  }

  struct Costs {  // of one key
    double together, below;
  };
  std::vector<Costs> costs;
  for (const RadixTree::Node& node : tree.nodes) {
    const Sums first = before[node.requests.begin], end = before[node.requests.end];
    const double together = cost_of_key(call, kernels, end.rows - first.rows), apart = end.apart - first.apart;
    costs.push_back({together, apart});
    if (node.parent >= 0) costs[node.parent].below -= std::max(apart - together, 0.0);
  }

  std::vector<Path> paths;
  for (const RadixTree::Node& node : tree.nodes) {
    const Path above = node.parent < 0 ? Path{} : paths[node.parent];
    const auto [together, below] = costs[paths.size()];
    const bool pays = (node.depth - above.keys) * (below - together) > kPrefixCostInKeys * together + kLevelCost;
    const bool is_taken = (pays || call.forced_splits) && above.levels < kMostLevels;
    paths.push_back(is_taken ? Path{node.depth, above.levels + 1} : above);
  }
  return paths;
}

}  // namespace

Prefixes find_prefixes(const Attention& call, const Kernels& kernels) {
  if (call.reads.tokens < 2 || !call.reads.page_table || call.blocks || call.invariant) return {};
  const int64_t page_size = (call.staged ? call.sources->pool : call.pool).extent.page_size;
  const RadixTree tree = find_radix_tree(call.reads, page_size, std::max<int64_t>(kMostSharingRows / call.group(), 1));
  if (tree.nodes.empty()) return {};
  const std::vector<Path> paths = choose_paths(call, kernels, tree);

  Prefixes prefixes;
  for (std::size_t index = 0; index < paths.size(); ++index) {
    const RadixTree::Node& node = tree.nodes[index];
    const Path above = node.parent < 0 ? Path{} : paths[node.parent];
    if (paths[index].levels == above.levels) continue;
    prefixes.shares.resize(call.reads.tokens);
    for (int32_t request = node.requests.begin; request < node.requests.end; ++request) {
      const Range tokens = tree.requests[request].tokens;
      for (int32_t token = tokens.begin; token < tokens.end; ++token) {
        prefixes.shares[token].keys = node.depth;
        if (above.levels) continue;
        prefixes.shares[token].place = int32_t(prefixes.tokens.size());
        prefixes.tokens.push_back(token);
      }
    }
    const Range places{prefixes.shares[tree.requests[node.requests.begin].tokens.begin].place,
                       prefixes.shares[tree.requests[node.requests.end - 1].tokens.end - 1].place + 1};
    if (std::ssize(prefixes.levels) == above.levels) prefixes.levels.emplace_back();
    prefixes.levels[above.levels].push_back({places, {above.keys, node.depth}});
  }
  return prefixes;
}

}  // namespace pagefold
