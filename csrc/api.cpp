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

PAGEFOLD_EXPORT int pagefold_check_step(const Step* step) {
  return guarded([&] { check_step(*step); });
}

PAGEFOLD_EXPORT int pagefold_check_reads(const Reads* reads, const Extent* cache) {
  return guarded([&] { check_reads(*reads, *cache); });
}

PAGEFOLD_EXPORT int pagefold_check_slots(const Slots* slots, const Extent* cache) {
  return guarded([&] { check_slots(*slots, *cache); });
}

PAGEFOLD_EXPORT int pagefold_check_source(const Selection* source, const int64_t* index_and_tokens) {
  return guarded([&] { check_source(*source, index_and_tokens[0], index_and_tokens[1]); });
}

PAGEFOLD_EXPORT int pagefold_fill(const Planning* call) {
  return guarded([&] { check_step(call->step), fill_rows(call->step, call->rows); });
}

PAGEFOLD_EXPORT int pagefold_attend(const RepeatedAttention* repeated) {
  return guarded([&] { attend(repeated->call()); });
}

PAGEFOLD_EXPORT int pagefold_attend_sparse(const SparseAttention* call, const Selection* sources) {
  return guarded([&] { attend_sparse(*call, sources); });
}

PAGEFOLD_EXPORT int pagefold_append(const RepeatedAppend* repeated) {
  return guarded([&] { append(repeated->call()); });
}

PAGEFOLD_EXPORT int pagefold_merge(const Merge* call, const Part* parts) {
  return guarded([&] { merge(*call, parts); });
}

PAGEFOLD_EXPORT int pagefold_list_pages(const Pages* call) {
  return guarded([&] { list_pages(*call); });
}

PAGEFOLD_EXPORT int pagefold_list_window_slots(const WindowSlots* call) {
  return guarded([&] { list_window_slots(*call); });
}

PAGEFOLD_EXPORT int pagefold_copy_slices(const Slices* call) {
  return guarded([&] { copy_slices(*call); });
}

PAGEFOLD_EXPORT int pagefold_describe_tokens(const TokenFacts* call) {
  return guarded([&] { describe_tokens(*call); });
}

PAGEFOLD_EXPORT int pagefold_list_slot_rows(const SlotRows* call) {
  return guarded([&] { list_slot_rows(*call); });
}

PAGEFOLD_EXPORT int pagefold_list_workspace_rows(const WorkspaceRows* call) {
  return guarded([&] { list_workspace_rows(*call); });
}

PAGEFOLD_EXPORT int pagefold_count_seen_entries(const SeenEntries* call) {
  return guarded([&] { count_seen_entries(*call); });
}

PAGEFOLD_EXPORT int pagefold_list_new_entries(const NewEntries* call) {
  return guarded([&] { list_new_entries(*call); });
}

PAGEFOLD_EXPORT int pagefold_pick_best_entries(const BestEntries* call) {
  return guarded([&] { pick_best_entries(*call); });
}

PAGEFOLD_EXPORT int pagefold_score_entries(const EntryScores* call) {
  return guarded([&] { score_entries(*call); });
}

PAGEFOLD_EXPORT int pagefold_compress(const Compression* call) {
  return guarded([&] { compress(*call); });
}

PAGEFOLD_EXPORT int pagefold_list_jobs(const JobList* list) {
  return guarded([&] { list_jobs(*list); });
}
