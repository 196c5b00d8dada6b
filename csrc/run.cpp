#include "run.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include "checks.h"
#include "cuts.h"
#include "interrupts.h"
#include "isa.h"
#include "mass.h"
#include "prefix_sums.h"
#include "schedule.h"
#include "scratch.h"
#include "sharing.h"
#include "sparse.h"
#include "threads.h"

namespace pagefold {
namespace {

// Memory for one call. Afterwards it stays with the calling thread, so callers share nothing and later calls touch no
// new pages. Meanwhile the thread has none, in case a signal handler makes a call.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes) : home_(kept()), block_(std::exchange(home_, {})) {
    if (bytes > block_.capacity) {
      block_ = {};
      block_ = {Memory(static_cast<std::byte*>(::operator new(bytes, kAlignment))), bytes};
    }
    open_scratch(data(), bytes, block_.capacity);
  }

  ~Scratch() { home_ = std::move(block_); }

  std::byte* data() const { return block_.memory.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kScratchAlignment};
  struct Release {
    void operator()(std::byte* memory) const { ::operator delete(memory, kAlignment); }
  };
  using Memory = std::unique_ptr<std::byte, Release>;
  struct Block {
    Memory memory;
    std::size_t capacity;
  };

  static Block& kept() {
    thread_local Block block{};
    return block;
  }

  Block& home_;
  Block block_;
};

// Tokens in ranges that are each worth a thread's while.
class TokenRanges {
 public:
  TokenRanges(const Threads& threads, int64_t tokens, int64_t elements_per_token)
      : threads_(threads),
        tokens_(tokens),
        length_(ceil_div(kElementsPerRange, std::max<int64_t>(elements_per_token, 1))),
        long_tokens_(elements_per_token > kElementsOfLongToken) {}

  int64_t workers() const { return std::clamp<int64_t>(tokens_ / length_, 1, threads_.count); }

  template <class Work>
  void for_each(const Work& work) const {
    const auto work_on_range = [&](int64_t range, int64_t worker) {
      work(range * length_, std::min((range + 1) * length_, tokens_), worker);
    };
    share_out(threads_, workers(), ceil_div(tokens_, length_), work_on_range, long_tokens_);
  }

 private:
  static constexpr int64_t kElementsPerRange = 64 * 1024, kElementsOfLongToken = 1 << 23;
  Threads threads_;
  int64_t tokens_, length_;
  bool long_tokens_;
};

// Attends to a task's keys leaf by leaf. `stack` holds the partials that wait for their siblings.
void attend_leaves(const Attention& call, const Kernels& kernels, const Task& task, std::byte* scratch, float* stack,
                   Interrupts& interrupts) {
  const KeyTree tree = tree_of(call, task.tile);
  if (tree.height(task.tile) == 0) return kernels.attend(call, task, scratch);
  const int64_t size = split_floats(call, task.tile);
  const auto attend = [&](const Tile& leaf) {
    interrupts.check();
    kernels.attend(call, {leaf, stack, task.selected, task.chosen}, scratch);
    return std::exchange(stack, stack + size);
  };
  const auto combine = [&](float* earlier, float* later) {
    kernels.combine(call, task.tile, earlier, stack = later);
    return earlier;
  };
  float* const partial = tree.combine_leaves(task.tile, attend, combine);
  if (!task.partial) return kernels.write_partial(call, task.tile, partial);
  std::copy_n(partial, size, task.partial);
}

// Climbs the tree from a finished split. Whoever comes second to a node combines its two sides, into the first partial
// of the earlier, so timing never changes a bit. True at the root.
//
// `waiting` is by seam, as `heights` is: 0, or 1 more than the far end of the side that came first.
bool combine_splits(const Attention& call, const Kernels& kernels, const Job& job, float* partials, const int* heights,
                    std::atomic<int>* waiting) {
  const int64_t size = split_floats(call, job.tile);
  for (Range own{job.split, job.split + 1}; heights[own.begin] != heights[own.end];) {
    const bool is_earlier = heights[own.end] < heights[own.begin];
    const int seam = is_earlier ? own.end : own.begin;
    const int far_end = waiting[seam].exchange(1 + (is_earlier ? own.begin : own.end)) - 1;
    if (far_end < 0) return false;
    (is_earlier ? own.end : own.begin) = far_end;
    kernels.combine(call, job.tile, partials + own.begin * size, partials + seam * size);
  }
  return true;
}

std::size_t list_bytes(const Schedule& schedule) {
  return round_up(schedule.list_ranges * sizeof(Range), kScratchAlignment);
}

// A worker's scratch memory: its kernel's, its stack, its result, and its lists.
std::size_t result_at(const Schedule& schedule) {
  return schedule.scratch_bytes + schedule.stack_floats * sizeof(float);
}

std::size_t lists_at(const Schedule& schedule) { return result_at(schedule) + schedule.result_floats * sizeof(float); }
std::size_t bytes_of_worker(const Schedule& schedule) { return lists_at(schedule) + list_bytes(schedule); }

std::size_t bytes_of(const Schedule& schedule) {
  return schedule.workers * bytes_of_worker(schedule) + schedule.partial_floats * sizeof(float);
}

void run_schedule(const Attention& call, const Kernels& kernels, const Schedule& schedule, const PrefixSums& sums,
                  std::byte* scratch) {
  const std::size_t worker_bytes = bytes_of_worker(schedule);
  float* const all_partials = reinterpret_cast<float*>(scratch + schedule.workers * worker_bytes);
  std::vector<std::atomic<int>> waiting(schedule.seams.size());
  Interrupts& interrupts = Interrupts::current();

  const auto run_job = [&](const Job& job, int64_t worker) {
    std::byte* const own = scratch + worker * worker_bytes;
    const auto attend = [&](float* partial) {
      SelectedKeys selected = call.selects ? first_selected(call, job.tile, interrupts) : SelectedKeys{};
      float* const stack = reinterpret_cast<float*>(own + schedule.scratch_bytes);
      if (!call.blocks) return attend_leaves(call, kernels, {job.tile, partial, &selected}, own, stack, interrupts);
      Range* const lists = reinterpret_cast<Range*>(own + lists_at(schedule));
      Sharing(call, kernels, job.tile, {0, kMaxLength}, lists).for_each_tile([&](const Tile& tile, ChosenKeys& chosen) {
        interrupts.check();
        attend_leaves(call, kernels, {tile, partial, nullptr, &chosen}, own, stack, interrupts);
      });
    };
    if (job.split_tile < 0) {
      if (!meets_prefixes(call, sums.prefixes, job.tile)) return attend(nullptr);
      float* const result = reinterpret_cast<float*>(own + result_at(schedule));
      attend(result);
      return sums.finish(job.tile, result);
    }

    const SplitTile& split_tile = schedule.split_tiles[job.split_tile];
    float* const partials = all_partials + split_tile.first_float;
    attend(partials + job.split * split_floats(call, job.tile));
    const int64_t seam = split_tile.first_seam;
    if (combine_splits(call, kernels, job, partials, &schedule.seams[seam], &waiting[seam])) {
      sums.finish(split_tile.tile, partials);
    }
  };
  // One round of the threads for all stages: each round waits for every thread, which on busy cores takes milliseconds.
  Progress progress;
  const auto run_in_turn = [&](int64_t index, int64_t worker) {
    progress.wait_for(schedule.jobs[index].after, interrupts);
    run_job(schedule.jobs[index], worker);
    if (index < schedule.jobs.back().after) progress.advance();
  };
  share_out(call.threads, schedule.workers, std::ssize(schedule.jobs), run_in_turn, schedule.long_jobs);
}

void run_tiles(const Attention& call) {
  const Kernels& kernels = kernels_of(call.isa);
  const Prefixes prefixes = find_prefixes(call, kernels);
  const Schedule schedule = make_schedule(call, kernels, prefixes);
  const std::size_t sums_bytes = PrefixSums::bytes(call, prefixes);
  const Scratch scratch(sums_bytes + bytes_of(schedule));
  const PrefixSums sums{call, kernels, prefixes, reinterpret_cast<float*>(scratch.data())};
  run_schedule(call, kernels, schedule, sums, scratch.data() + sums_bytes);
}

// A task's sums go on in `totals` after this many tiles, since a float loses a little with each term.
constexpr int64_t kMassRunTiles = 256;

// `totals` is [KV head][key] of the task, if its request has more jobs than a run.
void add_masses(const Attention& call, const Kernels& kernels, const MassTask& task, std::byte* scratch, Range* lists,
                double* totals, Interrupts& interrupts) {
  const auto for_each_key = [&](const auto& visit) {
    double* total = totals;
    for (int64_t head = task.kv_heads.begin; head < task.kv_heads.end; ++head) {
      float* const mass = reinterpret_cast<float*>(call.mass.address(task.request, head));
      for (int32_t key = task.keys.begin; key < task.keys.end; ++key) visit(mass[key], *total++);
    }
  };
  int64_t tiles = 0;
  for (const Job& job : task.jobs) {
    Tile tile = job.tile;
    const Range heads = task.kv_heads.within({tile.first_kv_head, tile.first_kv_head + tile.kv_heads});
    tile.first_kv_head = heads.begin, tile.kv_heads = heads.size();
    for (Range& keys : tile.ranges) keys = call.blocks ? keys : keys.within(task.keys);
    if (heads.empty() || !key_count(tile)) continue;
    if (tiles && tiles % kMassRunTiles == 0) {
      const bool is_first = tiles == kMassRunTiles;
      for_each_key([&](float& mass, double& total) { total = std::exchange(mass, 0.f) + (is_first ? 0 : total); });
    }
    ++tiles;
    interrupts.check();
    if (call.blocks) {
      Sharing(call, kernels, tile, task.keys, lists).for_each_tile([&](const Tile& own, ChosenKeys& chosen) {
        if (key_count(own)) kernels.attend(call, {own, nullptr, nullptr, &chosen}, scratch);
      });
    } else {
      kernels.attend(call, {tile, nullptr}, scratch);
    }
  }
  if (tiles > kMassRunTiles) for_each_key([](float& mass, double total) { mass = float(total + mass); });
}

void run_masses(Attention call, const KeyMass& given) {
  const Kernels& kernels = kernels_of(call.isa);
  const Threads threads = call.threads;
  call.threads.count = 1, call.forced_splits = call.invariant = 0, call.mass = given.mass;
  call.pool.value_dim = 0, call.pool.v_dtype = Dtype::bf16, call.pool.v_token_scales = {};
  const Schedule schedule = make_schedule(call, kernels);
  const std::vector<MassTask> tasks = mass_tasks(call, schedule.jobs, given.requests, int32_t(given.width));
  double cost = 0;
  for (const Job& job : schedule.jobs) cost += job.cost;
  std::size_t totals = 0;
  for (const MassTask& task : tasks) {
    const bool has_runs = std::ssize(task.jobs) > kMassRunTiles;
    if (has_runs) totals = std::max(totals, std::size_t(task.kv_heads.size()) * task.keys.size());
  }
  const int64_t workers = std::min<int64_t>(workers_for(cost, threads), std::ssize(tasks));
  const std::size_t totals_at = schedule.scratch_bytes + list_bytes(schedule);
  const std::size_t worker_bytes = totals_at + round_up(totals * sizeof(double), kScratchAlignment);
  const Scratch scratch(workers * worker_bytes);
  Interrupts& interrupts = Interrupts::current();

  float* const mass = reinterpret_cast<float*>(given.mass.data);
  TokenRanges(threads, given.requests * call.pool.kv_heads * given.width, 1)
      .for_each([&](int64_t first, int64_t end, int64_t) { std::fill(mass + first, mass + end, 0.f); });
  const auto run_task = [&](int64_t index, int64_t worker) {
    std::byte* const own = scratch.data() + worker * worker_bytes;
    Range* const lists = reinterpret_cast<Range*>(own + schedule.scratch_bytes);
    add_masses(call, kernels, tasks[index], own, lists, reinterpret_cast<double*>(own + totals_at), interrupts);
  };
  share_out(threads, workers, std::ssize(tasks), run_task, cost > kCostOfLongJob);
}

// Checks a call over a plan, and gives `run` the same with the pool that kernels are to read.
template <class Run>
void run_planned(const Attention& call, const Run& run) {
  check_reads(call.reads, call.pool.extent);
  if (call.blocks) check_blocks(call.reads, call.blocks);
  if (!is_packed(call.pool.k_dtype)) return run(call);
  Selection source{};
  source.pool = call.pool;
  Attention staged = call;
  staged.sources = &source, staged.source_count = 1;
  choose_pool(staged);
  run(staged);
}

}  // namespace

void attend(const Attention& call) { run_planned(call, run_tiles); }

void key_mass(const KeyMass& given) {
  Attention call{};
  std::memcpy(&call, given.attention, sizeof given.attention);
  run_planned(call, [&](const Attention& checked) { run_masses(checked, given); });
}

void attend_sparse(const SparseAttention& given, const Selection* sources) {
  for (int64_t index = 0; index < given.source_count; ++index) check_source(sources[index], index, given.tokens);
  Attention call{};
  call.isa = given.isa, call.threads = given.threads, call.forced_splits = given.forced_splits;
  call.dtype = given.dtype, call.heads = given.heads, call.reads.tokens = given.tokens;
  call.q = given.q, call.out = given.out, call.lse = given.lse, call.max_logits = given.max_logits;
  call.scale = given.scale, call.sink_logits = given.sink_logits;
  call.sources = sources, call.source_count = given.source_count, call.selects = 1;
  const std::vector<Row> rows = selected_rows(call, Interrupts::current());
  call.reads.rows = rows.data();
  choose_pool(call);
  run_tiles(call);
}

void append(const Append& call, const Rotation* rotation) {
  const Kernels& kernels = kernels_of(call.isa);
  const Pool& pool = call.pool;
  check_slots(call.slots, pool.extent);
  if (rotation) check_positions(*rotation, call.slots);
  const int64_t of_q = rotation ? rotation->q_heads * rotation->dim : 0;
  const TokenRanges ranges(call.threads, call.slots.tokens, pool.kv_heads * (pool.key_dim + pool.value_dim) + of_q);
  ranges.for_each([&](int64_t first, int64_t end, int64_t) { kernels.append(call, rotation, first, end); });
}

void read(const Read& call) {
  const Kernels& kernels = kernels_of(call.isa);
  const Pool& pool = call.pool;
  check_read_slots(call.slots, pool.extent);
  const TokenRanges ranges(call.threads, call.slots.tokens, pool.kv_heads * (pool.key_dim + pool.value_dim));
  ranges.for_each([&](int64_t first, int64_t end, int64_t) { kernels.read(call, first, end); });
}

void merge(const Merge& call, const Part* parts) {
  const Kernels& kernels = kernels_of(call.isa);
  const TokenRanges ranges(call.threads, call.tokens, call.part_count * call.heads * call.value_dim);
  const std::size_t worker_bytes = round_up<std::size_t>(call.part_count * sizeof(float), kScratchAlignment);
  const Scratch scratch(ranges.workers() * worker_bytes);
  ranges.for_each([&](int64_t first, int64_t end, int64_t worker) {
    std::byte* const own = scratch.data() + worker * worker_bytes;
    open_scratch(own, call.part_count * sizeof(float), worker_bytes);
    kernels.merge(call, parts, first, end, reinterpret_cast<float*>(own));
  });
}

void score_entries(const EntryScores& call) {
  // Enough for a task to repay laying out its queries.
  const int32_t task_columns = round_up(16 * kScoreBlock, call.score == IndexScore::max ? int32_t(call.block_size) : 1);
  const Kernels& kernels = kernels_of(call.isa);
  const auto columns_of = [&](int32_t token) {
    return call.counts[token] <= call.unscored ? 0 : call.within ? int32_t(call.columns) : call.counts[token];
  };
  std::vector<ScoreTask> tasks;
  for (int32_t first = 0, end; first < call.tokens; first = end) {
    int32_t columns = columns_of(first);
    const int64_t limit = std::min<int64_t>(first + (columns && !call.within ? kScoreTokens : 1), call.tokens);
    for (end = first + 1; end < limit && call.requests[end] == call.requests[first]; ++end) {
      columns = std::max(columns, columns_of(end));
    }
    for (int32_t column = 0; column < columns; column += task_columns) {
      for (int32_t kv_head = 0; kv_head < call.pool.kv_heads; ++kv_head) {
        tasks.push_back({{first, end}, {column, std::min(column + task_columns, columns)}, kv_head});
      }
    }
  }
  const int64_t workers = std::min<int64_t>(std::ssize(tasks), call.threads.count);
  const std::size_t worker_bytes = kernels.score_scratch_bytes(call);
  const Scratch scratch(workers * worker_bytes);
  share_out(call.threads, workers, std::ssize(tasks), [&](int64_t task, int64_t worker) {
    kernels.score_entries(call, tasks[task], scratch.data() + worker * worker_bytes);
  });
}

void compress(const Compression& call) {
  const Kernels& kernels = kernels_of(call.isa);
  const TokenRanges ranges(call.threads, call.rows, call.ratio * call.state.kv_heads * call.state.key_dim);
  Interrupts& interrupts = Interrupts::current();
  ranges.for_each([&](int64_t first, int64_t end, int64_t) {
    for (int64_t row = first; row < end; ++row) kernels.compress(call, row, interrupts);
  });
}

}  // namespace pagefold
