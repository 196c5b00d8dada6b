#include "schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <utility>

#include "cuts.h"
#include "rows.h"
#include "sharing.h"

namespace pagefold {
namespace {

// This cost takes about 10 us, which repays waking a thread.
constexpr double kLeastCostPerWorker = 1.5e6;
// What loading a key costs, and a row of the narrow kernel, in rows of the wide one.
constexpr double kLoad = 8, kNarrowRow = 2;
// The last tasks are so short that each worker would have this many, and so they keep the others waiting little. Wide
// ones are longer, since their partials are large.
constexpr int kWideTasksPerWorker = 4, kNarrowTasksPerWorker = 16;
// Earlier tasks are longer, but short enough for a thread that takes this many times as long as the others.
constexpr double kSlowestWorker = 2;
// A wide split pays for each key to unpack it, and for each row to combine its partial. Measured with AMX: the sum is
// least with about this many keys for each row, or a few times as many. Keys count only up to a limit, so that
// scratch memory does not go on growing with them.
constexpr int64_t kKeysPerSplitRow = 4, kMostCountedKeys = 2048;
// A wide tile's queries and running results stay in L2. More rows would spread the cost of packing K and V further.
constexpr int64_t kWideTileFloats = 128 * 1024, kMostWideRows = 512;
// Likewise for a narrow tile, over all of its KV heads, and L1.
constexpr int64_t kNarrowTileFloats = 16 * 1024;
// In a head-major page each KV head is read as streams of its own. Measured on Zen 5: a tile does best with the heads
// that make up about this much of a key.
constexpr int64_t kHeadMajorKeyBytes = 512;

int blocks_in(Range keys, int block) { return keys.empty() ? 0 : ceil_div(keys.end, block) - keys.begin / block; }

int blocks_in(const Tile& tile, int block) {
  return blocks_in(tile.ranges[0], block) + blocks_in(tile.ranges[1], block);
}

// As many rows as fit the cache, or fewer if `threads` would otherwise go without a task. Splits make several tasks of
// a tile if all its rows see many `keys`.
int64_t wide_tile_rows(const Attention& call, const Kernels& kernels, int64_t threads, int64_t keys = 0) {
  const int64_t usual = std::min(kWideTileFloats / (call.pool.key_dim + call.pool.value_dim), kMostWideRows);
  const int64_t fitting = usual * kernels.wide_limits(call, kMostWideRows).size;
  const int64_t unsplit_rows = call.reads.tokens * call.heads / (threads * kWideTasksPerWorker);
  const auto split_rows = std::uint64_t(std::sqrt(unsplit_rows * std::min(keys, kMostCountedKeys) / kKeysPerSplitRow));
  const int64_t fair_rows = std::max<int64_t>(unsplit_rows, std::bit_floor(split_rows));
  const int64_t panels = std::min(fitting, threads > 1 ? fair_rows : fitting) / kernels.panel_rows;
  return std::max<int64_t>(panels, 2) * kernels.panel_rows;
}

int64_t narrow_tile_heads(const Pool& pool, int64_t rows) {
  int64_t heads = kNarrowTileFloats / rows / (pool.key_dim + pool.value_dim);
  const bool head_major = pool.k.strides[2] > pool.k.strides[1];
  if (head_major) heads = std::min(heads, kHeadMajorKeyBytes / pool.keys().row_bytes());
  return std::max<int64_t>(heads, 1);
}

bool is_wide(const Attention& call, const Kernels& kernels, int64_t rows) {
  return rows > kernels.most_narrow_rows(call.pool.latent, call.dtype, call.pool.k_dtype, call.invariant);
}

double cost_of_wide_rows(const Attention& call, const Kernels& kernels, int64_t rows, double extra_rows = 0) {
  return (extra_rows + double(round_up<int64_t>(rows, kernels.lanes))) / kernels.wide_limits(call, rows).speedup;
}

// The tokens of a tile with blocks. Several are never split, so threads must have enough tiles without that. And they
// number their keys together, which would tie a token's bits to its neighbours.
int64_t most_choosers(const Attention& call, int64_t tile_rows) {
  const int64_t fair = call.reads.tokens * call.pool.kv_heads / (call.threads.count * kWideTasksPerWorker);
  const int64_t fitting = std::min<int64_t>(tile_rows / call.group(), kMaxChoosers);
  return call.invariant ? 1 : std::max<int64_t>(call.threads.count > 1 ? std::min(fitting, fair) : fitting, 1);
}

// The cost of a job with blocks, should none of its tokens share a load.
double cost_apart(const Attention& call, const Kernels& kernels, const Tile& tile) {
  const Range keys{0, int32_t(std::min(key_count(tile), most_chosen_keys(call.blocks)))};
  return double(tile.rows / call.group()) * cost_of(call, kernels, part_of(call, kernels, tile, {0, 1}, keys));
}

// Adds the jobs of `tile`'s rows and keys at all KV heads.
void add_heads(const Attention& call, const Kernels& kernels, Tile tile, std::vector<Job>& jobs) {
  const Pool& pool = call.pool;
  tile.wide = is_wide(call, kernels, tile.rows);
  int64_t heads = tile.wide ? kernels.wide_limits(call, tile.rows).most_heads : narrow_tile_heads(pool, tile.rows);
  if (call.blocks && (call.blocks.lists > 1 || tile.rows > call.group())) heads = 1;
  for (int64_t head = 0; head < pool.kv_heads; head += heads) {
    tile.first_kv_head = int(head), tile.kv_heads = int(std::min(heads, pool.kv_heads - head));
    jobs.push_back({tile, call.blocks ? cost_apart(call, kernels, tile) : cost_of(call, kernels, tile), -1, 0});
  }
}

std::vector<Job> whole_tiles(const Attention& call, const Kernels& kernels, const Prefixes& prefixes) {
  const int64_t group = call.group();
  std::vector<Job> jobs;
  for (int64_t token = 0; token < call.reads.tokens; token += call.reads.rows[token].query_len) {
    const int64_t end_row = std::min(token + call.reads.rows[token].query_len, call.reads.tokens) * group;
    const int64_t common = call.blocks ? 0 : call.reads.rows[token].keys.size() - prefixes.share_of(token).keys;
    const int64_t fitting = wide_tile_rows(call, kernels, call.threads.count, common);
    const int64_t tile_rows = call.blocks ? most_choosers(call, fitting) * group : fitting;
    for (int64_t row = token * group; row < end_row; row += tile_rows) {
      const int64_t rows = std::min(tile_rows, end_row - row), first = row / group, last = (row + rows - 1) / group;
      auto [sinks, keys] = keys_seen(call.reads.rows + first, last + 1 - first);
      keys.begin += prefixes.share_of(token).keys;
      if (call.blocks) {
        const int64_t seen = sinks.size() + keys.size(), each = std::min(seen, most_chosen_keys(call.blocks));
        sinks = {}, keys = {0, int32_t(std::min(seen, each * (last + 1 - first)))};
      }
      add_heads(call, kernels, {row, int(rows), 0, 0, {sinks, keys}, false}, jobs);
    }
  }
  return jobs;
}

std::vector<Job> prefix_tiles(const Attention& call, const Kernels& kernels, const std::vector<Prefix>& level,
                              const int32_t* tokens) {
  std::vector<Job> jobs;
  for (const auto [places, keys] : level) {
    const int64_t tile_rows = wide_tile_rows(call, kernels, call.threads.count, keys.size());
    for (int64_t row = places.begin * call.group(), end = places.end * call.group(); row < end; row += tile_rows) {
      add_heads(call, kernels, {row, int(std::min(tile_rows, end - row)), 0, 0, {{}, keys}, false, tokens}, jobs);
    }
  }
  return jobs;
}

// The tile with only the keys of its blocks `first` to `end`, which are counted through both ranges.
Tile split_of(Tile tile, int block, int64_t first, int64_t end) {
  for (Range& keys : tile.ranges) {
    const int64_t blocks = blocks_in(keys, block), base = keys.begin / block;
    const auto key_at = [&](int64_t index) { return int32_t((base + std::clamp<int64_t>(index, 0, blocks)) * block); };
    keys = keys.within({key_at(first), key_at(end)});
    first -= blocks;
    end -= blocks;
  }
  return tile;
}

// How long a tile's splits should be. They get shorter as the work runs out.
struct Pace {
  double left;  // the cost of the stage from this tile on
  double total;
  int workers;

  double next_cost(const Tile& tile) const {
    if (workers == 1) return total;
    const int tasks = workers * (tile.wide ? kWideTasksPerWorker : kNarrowTasksPerWorker);
    return std::max({left / (kSlowestWorker * workers), total / tasks, kLeastCostPerWorker});
  }
};

// How many, if they were all as long as the first.
int64_t wanted_splits(const Attention& call, const Job& job, const Pace& pace) {
  if (call.blocks && job.tile.rows > call.group()) return 1;
  return call.forced_splits ? call.forced_splits : std::llround(job.cost / pace.next_cost(job.tile));
}

// The longest `split_keys` that cuts the tile of an invariant plan into about `splits` or more.
int64_t split_keys_for(const Tile& tile, int64_t splits) {
  int64_t split_keys = kSegmentKeys;
  while (2 * split_keys * splits <= key_count(tile)) split_keys *= 2;
  return split_keys;
}

std::vector<Tile> splits_of(const Attention& call, const Kernels& kernels, const Job& job, Pace pace, int64_t wanted) {
  const Tile& tile = job.tile;
  std::vector<Tile> splits;
  if (call.invariant) {
    const auto keep = [&](const Tile& split) { return splits.push_back(split), 0; };
    KeyTree{split_keys_for(tile, wanted)}.combine_leaves(tile, keep, std::plus{});
    return splits;
  }
  const int block = tile.wide ? kernels.wide_limits(call, tile.rows).block : kernels.narrow_block;
  const int64_t blocks = blocks_in(tile, block);
  for (int64_t first = 0; first < blocks;) {
    const int64_t own = std::max<int64_t>((blocks - first) / wanted, 1);
    splits.push_back(split_of(tile, block, first, first + own));
    first += own;
    pace.left -= job.cost * double(own) / double(blocks);
    const double rest = job.cost * double(blocks - first) / double(blocks);
    wanted = call.forced_splits ? wanted - 1 : std::max<int64_t>(std::llround(rest / pace.next_cost(tile)), 1);
  }
  return splits;
}

// In an invariant plan, a split's place in the tree follows from its keys.
void add_seams(const Attention& call, const std::vector<Tile>& splits, int64_t split_keys, std::vector<int>& seams) {
  const auto leaf = [&](std::size_t split) -> std::uint64_t {
    return call.invariant ? splits[split].ranges[0].joined(splits[split].ranges[1]).begin / split_keys : split;
  };
  seams.push_back(Schedule::kEdge);
  for (std::size_t split = 1; split < splits.size(); ++split) {
    seams.push_back(int(std::bit_width(leaf(split - 1) ^ leaf(split))));
  }
  seams.push_back(Schedule::kEdge);
}

// Of each worker's scratch memory.
void make_room(const Attention& call, const Kernels& kernels, const Prefixes& prefixes, const Tile& whole,
               Schedule& schedule) {
  const auto hold = [&](const Tile& tile) {
    schedule.scratch_bytes = std::max(schedule.scratch_bytes, kernels.scratch_bytes(call, tile));
    if (const int height = tree_of(call, tile).height(tile)) {
      schedule.stack_floats = std::max(schedule.stack_floats, (height + 1) * split_floats(call, tile));
    }
  };
  hold(whole);
  if (meets_prefixes(call, prefixes, whole)) {
    schedule.result_floats = std::max(schedule.result_floats, split_floats(call, whole));
  }
  if (!call.blocks) return;
  const int tokens = int(whole.rows / call.group());
  schedule.list_ranges = std::max(schedule.list_ranges, list_room(call.blocks, tokens));
  for (int some = 1; some < tokens; ++some) hold(part_of(call, kernels, whole, {0, some}, whole.ranges[1]));
}

// `jobs` are of whole tiles.
void add_stage(const Attention& call, const Kernels& kernels, const Prefixes& prefixes, std::vector<Job> jobs,
               Schedule& schedule) {
  double total_cost = 0;
  for (const Job& job : jobs) {
    total_cost += job.cost;
    make_room(call, kernels, prefixes, job.tile, schedule);
  }
  const int workers = workers_for(total_cost, call.threads);
  const auto put_longest_first = [&] {
    if (workers > 1) std::ranges::stable_sort(jobs, std::greater{}, &Job::cost);
  };

  put_longest_first();
  int64_t partial_floats = 0;
  double left = total_cost;
  for (std::size_t index = 0, tiles = jobs.size(); index < tiles; ++index) {
    const Tile tile = jobs[index].tile;
    const Pace pace{std::exchange(left, left - jobs[index].cost), total_cost, workers};
    const int64_t wanted = wanted_splits(call, jobs[index], pace);
    if (wanted < 2) continue;
    const std::vector<Tile> cut = splits_of(call, kernels, jobs[index], pace, wanted);
    const int splits = int(cut.size());
    if (splits < 2) continue;
    for (int split = 0; split < splits; ++split) {
      const Tile& own = cut[split];
      const Job job{own, cost_of(call, kernels, own), int(schedule.split_tiles.size()), split};
      if (split == 0) {
        jobs[index] = job;
      } else {
        jobs.push_back(job);
      }
    }
    schedule.split_tiles.push_back({tile, partial_floats, std::ssize(schedule.seams)});
    add_seams(call, cut, split_keys_for(tile, wanted), schedule.seams);
    partial_floats += splits * split_floats(call, tile);
  }
  if (partial_floats) put_longest_first();

  schedule.partial_floats = std::max(schedule.partial_floats, partial_floats);
  schedule.workers = std::max(schedule.workers, int(std::min<std::size_t>(workers, jobs.size())));
  for (Job& job : jobs) job.after = std::ssize(schedule.jobs), schedule.long_jobs |= job.cost > kCostOfLongJob;
  if (schedule.jobs.empty()) return jobs.swap(schedule.jobs);
  schedule.jobs.insert(schedule.jobs.end(), jobs.begin(), jobs.end());
}

}  // namespace

double cost_of(const Attention& call, const Kernels& kernels, const Tile& tile) {
  constexpr int kQueryAndResult = 16;  // in keys of the wide kernel
  const double rows = kLoad + (tile.wide ? cost_of_wide_rows(call, kernels, tile.rows) : kNarrowRow * tile.rows);
  const double keys = kQueryAndResult + key_count(tile);
  return rows * keys * tile.kv_heads * static_cast<double>(call.pool.key_dim + call.pool.value_dim);
}

// Unlike `cost_of`, this sets few rows in one kernel against few in the other. Measured on Zen 5: unpacking then tells,
// and so does that a latent's loads hide behind its products.
double cost_of_key(const Attention& call, const Kernels& kernels, int64_t rows) {
  constexpr double kUnpacking = 24, kLatentRow = 1.5;
  const auto of_tile = [&](int64_t own) -> double {
    if (own == 0) return 0;
    if (is_wide(call, kernels, own)) return kLoad + cost_of_wide_rows(call, kernels, own, kUnpacking);
    return call.pool.latent ? std::max(kLoad, kLatentRow * own) : kLoad + kNarrowRow * own;
  };
  const int64_t tile_rows = wide_tile_rows(call, kernels, 1);
  const double cost = double(rows / tile_rows) * of_tile(tile_rows) + of_tile(rows % tile_rows);
  return cost * call.pool.kv_heads * static_cast<double>(call.pool.key_dim + call.pool.value_dim);
}

int workers_for(double cost, const Threads& threads) {
  return int(std::clamp(cost / kLeastCostPerWorker, 1.0, double(threads.count)));
}

Tile part_of(const Attention& call, const Kernels& kernels, const Tile& whole, Range tokens, Range keys) {
  const int64_t first_row = whole.first_row + tokens.begin * call.group(), rows = tokens.size() * call.group();
  return {first_row, int(rows), whole.first_kv_head, whole.kv_heads, {{}, keys}, is_wide(call, kernels, rows)};
}

Schedule make_schedule(const Attention& call, const Kernels& kernels, const Prefixes& prefixes) {
  Schedule schedule{};
  for (const std::vector<Prefix>& level : prefixes.levels) {
    add_stage(call, kernels, prefixes, prefix_tiles(call, kernels, level, prefixes.tokens.data()), schedule);
  }
  add_stage(call, kernels, prefixes, whole_tiles(call, kernels, prefixes), schedule);
  return schedule;
}

}  // namespace pagefold
