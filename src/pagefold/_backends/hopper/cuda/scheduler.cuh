// Prefill jobs: one warp claims them from the plan's queue, longest first, and posts them to the other warps.
#pragma once

#include "layer.cuh"
#include "pipeline.cuh"

struct Job {
  Tile tile;
  int begin, end;              // blocks; none in the job that says to stop
  int inner_begin, inner_end;  // blocks that need no mask
  int head, part, parts, slot;

  DEVICE bool stops() const { return begin == end; }
};

struct Mailbox {
  static constexpr int kJobs = 4;
  // A claim made long before its job can start would spoil the balance, and one made late would stall the loaders.
  static constexpr int kLeadBlocks = 3;

  Job jobs[kJobs];
  Ring<kJobs> ring;
  Barrier wanted;  // the key loader arrives once a job, kLeadBlocks before its end

  DEVICE void init(int readers) {
    ring.init(1, readers);
    wanted.init(1);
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

DEVICE Job describe_job(const Layer& layer, int round, const Queue& queue, int index) {
  const int parts = queue.jobs / kKvHeads, single_heads = kKvHeads - queue.interleaved_heads;
  const int late = index - single_heads * parts;
  const int head = late < 0 ? index / parts : single_heads + late % queue.interleaved_heads;
  const Part part =
      layer.work->parts(round, layer.planned_tokens)[late < 0 ? index % parts : late / queue.interleaved_heads];
  const Tile& tile = part.tile;
  const Blocks blocks(tile, kPrefillKeys);
  const int each = blocks.count() / part.parts, longer = blocks.count() % part.parts;
  const int begin = part.part * each + min(part.part, longer);
  return {tile,
          begin,
          begin + each + (part.part < longer),
          ceil_div(tile.inner_lo - blocks.origin(), kPrefillKeys),
          (tile.inner_hi - blocks.origin()) / kPrefillKeys,
          head,
          part.part,
          part.parts,
          part.slot};
}

// For one thread.
DEVICE void post_jobs(const Layer& layer, int round, int role, const Queue& queue, Mailbox& mailbox) {
  const int dealt = min(queue.jobs, kProcessors - queue.first_free);
  // Every processor claims until it fails once, so the number of claims is known and the counter wraps to 0.
  const auto claim = [&] {
    if (dealt == queue.jobs) return dealt;
    return dealt + int(atomicInc(&layer.work->queues[round].claimed, queue.jobs - dealt + kProcessors - 1));
  };
  Cursor cursor(mailbox.ring);
  int index = role >= queue.first_free ? role - queue.first_free : claim();
  for (u32 parity = 0;; parity ^= 1) {
    Barrier& posted = cursor.acquire();
    mailbox.jobs[cursor.stage()] = index < queue.jobs ? describe_job(layer, round, queue, index) : Job{};
    posted.arrive();
    if (index >= queue.jobs) return;
    cursor.advance();
    mailbox.wanted.wait(parity);
    index = claim();
  }
}
