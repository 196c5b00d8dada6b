// The C interface. Calls return a `Status`, and leave the reason for a failure in `pagefold_last_error`.
#include <cstdio>
#include <iterator>
#include <new>
#include <stdexcept>

#include "checks.h"
#include "indices/builders.h"
#include "interrupts.h"
#include "isa.h"
#include "jobs.h"
#include "repeated.h"
#include "rows.h"
#include "run.h"
#include "threads.h"

#define PAGEFOLD_EXPORT extern "C" [[gnu::visibility("default")]]

using namespace pagefold;

namespace {

enum Status : int { kOk, kBadValue, kOutOfMemory, kInternalError, kInterrupted };

thread_local char last_error[512];

Status fail(Status status, const char* reason) {
  std::snprintf(last_error, sizeof last_error, "%s", reason);
  return status;
}

template <class Call>
Status status_of(const Call& call) noexcept {
  try {
    call();
    return kOk;
  } catch (const Interrupted&) {
    return fail(kInterrupted, "the call was interrupted");
  } catch (const std::invalid_argument& error) {
    return fail(kBadValue, error.what());
  } catch (const std::bad_alloc&) {
    return fail(kOutOfMemory, "no memory is left for the CPU back end's scratch: free some, or use fewer threads");
  } catch (const std::exception& error) {
    return fail(kInternalError, error.what());
  }
}

template <class Call>
Status guarded(const Call& call) {
  Interrupts interrupts;
  return status_of(call);
}

}  // namespace

PAGEFOLD_EXPORT const char* pagefold_last_error() { return last_error; }

PAGEFOLD_EXPORT void pagefold_note_fork() { note_fork(); }

PAGEFOLD_EXPORT void pagefold_set_interpreter(const Interpreter* interpreter) { set_interpreter(*interpreter); }

// Null past the last instruction set.
PAGEFOLD_EXPORT const char* pagefold_isa_name(int isa) {
  return isa >= 0 && isa < std::ssize(instruction_sets()) ? instruction_sets()[isa].name : nullptr;
}

PAGEFOLD_EXPORT int pagefold_isa_supported(int isa) {
  return pagefold_isa_name(isa) && instruction_sets()[isa].kernels;
}

PAGEFOLD_EXPORT int pagefold_best_isa() { return best_isa(); }

// The most query rows per KV head that go to the narrow kernel, or 0 if the instruction set is not supported.
PAGEFOLD_EXPORT int pagefold_narrow_rows(int isa, int latent, int queries, int cache, int invariant) {
  if (!pagefold_isa_supported(isa)) return 0;
  return kernels_of(isa).most_narrow_rows(latent, Dtype{queries}, Dtype{cache}, invariant);
}

// Exports the statement `work` under `name`, and the size of its struct, to which a test holds Python's bytes.
#define PAGEFOLD_CALL(name, Call, work, ...)                             \
  PAGEFOLD_EXPORT int pagefold_##name##_bytes() { return sizeof(Call); } \
  PAGEFOLD_EXPORT int pagefold_##name(const Call* call __VA_OPT__(,) __VA_ARGS__) { return guarded([&] { work; }); }
#define PAGEFOLD_PLAIN_CALL(name, Call) PAGEFOLD_CALL(name, Call, name(*call))

PAGEFOLD_PLAIN_CALL(check_step, Step)
PAGEFOLD_CALL(check_reads, Reads, check_reads(*call, *cache), const Extent* cache)
PAGEFOLD_CALL(check_slots, Slots, check_slots(*call, *cache), const Extent* cache)
PAGEFOLD_CALL(check_read_slots, Slots, check_read_slots(*call, *cache), const Extent* cache)
PAGEFOLD_CALL(check_positions, Rotation, check_positions(*call, *slots), const Slots* slots)
PAGEFOLD_PLAIN_CALL(check_pairs, Pairs)
PAGEFOLD_CALL(check_source, Selection, check_source(*call, sizes[0], sizes[1]), const int64_t* sizes)
PAGEFOLD_CALL(fill, Planning, check_step(call->step); fill_rows(call->step, call->rows))
PAGEFOLD_CALL(attend, RepeatedAttention, attend(call->call()))
PAGEFOLD_CALL(check_blocks, Reads, check_blocks(*call, *blocks), const KeyBlocks* blocks)
PAGEFOLD_PLAIN_CALL(key_mass, KeyMass)
PAGEFOLD_CALL(attend_sparse, SparseAttention, attend_sparse(*call, sources), const Selection* sources)
PAGEFOLD_CALL(append, RepeatedAppend, append(call->call()))
PAGEFOLD_CALL(append_rotated, Rotation, append(rest->call(), call), const RepeatedAppend* rest)
PAGEFOLD_CALL(copy_slots, Copy, copy_slots(*call, parts), const SlotBytes* parts)
PAGEFOLD_PLAIN_CALL(read, Read)
PAGEFOLD_CALL(merge, Merge, merge(*call, parts), const Part* parts)
PAGEFOLD_PLAIN_CALL(list_pages, Pages)
PAGEFOLD_PLAIN_CALL(list_window_slots, WindowSlots)
PAGEFOLD_PLAIN_CALL(list_positions, NewPositions)
PAGEFOLD_PLAIN_CALL(list_slots, NewSlots)
PAGEFOLD_PLAIN_CALL(list_ancestors, Ancestors)
PAGEFOLD_PLAIN_CALL(copy_slices, Slices)
PAGEFOLD_PLAIN_CALL(describe_tokens, TokenFacts)
PAGEFOLD_PLAIN_CALL(list_slot_rows, SlotRows)
PAGEFOLD_PLAIN_CALL(list_workspace_rows, WorkspaceRows)
PAGEFOLD_PLAIN_CALL(count_seen_entries, SeenEntries)
PAGEFOLD_PLAIN_CALL(list_new_entries, NewEntries)
PAGEFOLD_PLAIN_CALL(pick_best_entries, BestEntries)
PAGEFOLD_PLAIN_CALL(score_entries, EntryScores)
PAGEFOLD_PLAIN_CALL(compress, Compression)
PAGEFOLD_PLAIN_CALL(list_jobs, JobList)
