// Prefill jobs: one warp claims them from the plan's queue, longest first, and posts them to the other warps.
#pragma once

#include "common/layer.cuh"
#include "common/lists.cuh"
#include "common/pipeline.cuh"
#include "common/segments.cuh"
#include "dense/halves.cuh"

struct Job {
  Tile tile;
  int begin, end;              // blocks; none in the job that says to stop
  int inner_begin, inner_end;  // blocks that need no mask and no bias
  int head, split, splits, slot;
  u32 run;         // `RunFlags`: a long split is posted as several jobs in a row, unless kInvariant
  int origin;      // of the tile's `Blocks`
  int rows;        // the live ones; in a prefix tile, those that may be
  const short* q;  // row 0
  short* out;
  float score_scale, value_scale;  // only beside codes

  DEVICE bool stops() const { return begin == end; }
  // Whether a producer says when to claim the next job. After a short decode job, that would be too late.
  DEVICE bool asks(Round round) const { return round != kDecodeRound || end - begin > 2; }
};

struct Mailbox {
  static constexpr int kJobs = 4;
  // A claim made long before its job can start would spoil the balance, and one made late would stall the producers.
  static constexpr int kLeadBlocks = 5;

  Job jobs[kJobs];
  Ring<kJobs> ring;
  Barrier wanted;  // for a scheduler with a warp of its own: a producer arrives kLeadBlocks before each job's end
  TicketRelay relay;
  static_assert(!kHalved || TicketRelay::kTickets > kJobs);

  DEVICE void init(int readers) {
    ring.init(1, readers);
    wanted.init(1);
    if constexpr (kHalved) relay.init();
  }

  // Calls `visit(job)` until the queue is empty.
  template <class Visit>
  DEVICE void for_each_job(Visit visit) {
    for (Cursor cursor(ring);; cursor.release()) {
      cursor.await();
      if (jobs[cursor.stage()].stops()) return;
      visit(jobs[cursor.stage()]);
    }
  }
};

// These two give job `index`, and its KV head.
DEVICE Split listed_split(const Layer& layer, const Queue& queue, int index, int& head) {
  Tile tile = layer.work->tiles()[index / queue.splits];
  const int number = index % queue.splits, splits = min(queue.splits, Blocks(tile, kPrefillKeys).count());
  head = tile.prefix;
  if (number < splits) return {tile, number, splits, index - number};
  tile.count = tile.hi = tile.inner_hi = 0;
  return {.tile = tile, .splits = 1};
}

DEVICE Split planned_split(const Layer& layer, Round round, const Queue& queue, int index, int& head) {
  const int splits = queue.jobs / kKvHeads, single_heads = kKvHeads - queue.interleaved_heads;
  const int late = index - single_heads * splits;
  head = late < 0 ? index / splits : single_heads + late % queue.interleaved_heads;
  const Split* queued = layer.work->queued(round, layer.planned_tokens, splits);
  Split split = queued[late < 0 ? index % splits : late / queue.interleaved_heads];
  if (layer.overruns(split.tile)) split = {.tile = layer.work->empty_tile, .splits = 1, .slot = split.slot};
  return split;
}

// `resumed` is the block at which the job before has left off, or 0.
DEVICE void describe_job(const Layer& layer, Round round, const Queue& queue, int index, int resumed, Job& job) {
  int head;
  const Split split =
      kLists ? listed_split(layer, queue, index, head) : planned_split(layer, round, queue, index, head);
  const Tile& tile = split.tile;
  job.tile = tile;
  job.head = head, job.split = split.number, job.splits = split.splits, job.slot = split.slot;
  const Blocks blocks(tile, kPrefillKeys);
  const int origin = job.origin = blocks.origin();
  job.inner_begin = ceil_div(tile.inner_lo - origin, kPrefillKeys);
  job.inner_end = (tile.inner_hi - origin) / kPrefillKeys;
  if constexpr (kBiased) {  // a prefix ends by its requests' last keys
    const int position = round == kPrefixRound ? tile.hi - kDecodeRows : layer.rows[tile.token].position;
    const int2 keys = layer.biased_keys(tile, position);
    if (kByDistance) job.inner_end = min(job.inner_end, max(keys.x - origin, 0) / kPrefillKeys);
    else job.inner_begin = max(job.inner_begin, ceil_div(keys.y - origin, kPrefillKeys));
  }
  job.rows = (round == kPrefixRound ? tile.count : layer.live_tokens(tile)) * kGroup;
  if constexpr (kCoded) job.score_scale = layer.score_scale(head), job.value_scale = layer.value_scale(head);
  const Query first_row(layer, tile, head, 0);
  job.q = first_row.q(layer), job.out = first_row.out(layer);
  if constexpr (kInvariant) {
    job.begin = SegmentTree(tile).begin_of(split.number, tile.splitting().span);
    job.end = SegmentTree(tile).begin_of(split.number + 1, tile.splitting().span);
    return;
  }
  const u32 count = blocks.count(), each = count / split.splits, longer = count % split.splits;
  const int first = split.number * each + min(split.number, longer), last = first + each + (split.number < longer);
  const int begin = job.begin = max(first, resumed), end = job.end = min(last, begin + kRunKeys / kPrefillKeys);
  job.run = run_flags(resumed > 0, end < last);
}

// For one warp, whose lanes all do the same.
class Scheduler {
 public:
  DEVICE Scheduler(const Layer& layer, Round round, const Queue& queue, Mailbox& mailbox)
      : layer_(layer), round_(round), queue_(queue), mailbox_(mailbox), cursor_(mailbox.ring) {}

  // These return false once they have posted the job that says to stop.
  DEVICE bool post_first(int role) {
    return post(round_ == kDecodeRound ? role : role >= queue_.first_free ? role - queue_.first_free : claim());
  }
  DEVICE bool post_next() { return post(resumed_ ? index_ : claim()); }
  DEVICE bool awaits_request() const { return asks_; }

 private:
  // Every processor claims until it fails once, so the number of claims is known and the counter wraps to 0.
  DEVICE int claim() {
    const int processors = round_ == kDecodeRound ? queue_.first_free : kProcessors;
    const int dealt = min(queue_.jobs, round_ == kDecodeRound ? processors : kProcessors - queue_.first_free);
    if (dealt == queue_.jobs) return dealt;
    const auto draw = [&] {
      return draw_ticket(&layer_.counters->queues[place_of(round_)].claimed, queue_.jobs - dealt + processors - 1);
    };
    // Halves widen their own columns, each at its own pace.
    return dealt + (round_ == kWideningRound ? draw() : mailbox_.relay.ticket(claims_++, draw));
  }

  DEVICE bool post(int index) {
    Barrier& posted = cursor_.acquire();
    Job& job = mailbox_.jobs[cursor_.stage()];
    const bool more = index < queue_.jobs;
    if (more) describe_job(layer_, round_, queue_, index, resumed_, job);
    else job.begin = job.end = job.rows = 0;
    if constexpr (!kInvariant) index_ = index, resumed_ = uniform(more && job.run & kPrecedesRun ? job.end : 0);
    if (round_ == kDecodeRound) asks_ = uniform(job.asks(round_));
    __syncwarp();
    posted.arrive_as_warp();
    cursor_.advance();
    return more;
  }

  const Layer& layer_;
  const Round round_;
  const Queue& queue_;
  Mailbox& mailbox_;
  Cursor<Mailbox::kJobs> cursor_;
  bool asks_ = true;
  u32 claims_ = 0;
  int index_ = 0, resumed_ = 0;  // of the last job, and where it is to go on
};
