// Compiled once for each instruction set, into the namespace that PAGEFOLD_ISA names.
#include "append.h"
#include "compressor.h"
#include "decode.h"
#include "indexer.h"
#include "merge.h"
#include "narrow.h"
#include "wide.h"

#ifdef PAGEFOLD_AMX
#include "amx_few.h"
#include "amx_many.h"
#endif

namespace pagefold::PAGEFOLD_ISA {
namespace {

// Calls `visit<Arithmetic>()` with the fastest arithmetic that holds the queries and the keys exactly.
// In an invariant plan both kernels must multiply alike, and so as the narrow one does.
template <class Visit>
void with_narrow_arithmetic([[maybe_unused]] const Attention& call, Visit visit) {
  // Where there is AMX, vectors multiply floats faster than pairs.
#if defined(PAGEFOLD_BF16_DOT) && !defined(PAGEFOLD_AMX)
  const auto makes_pairs = [](Dtype side) {
    return with_band_format(side, []<class Format>() { return kMakesPairs<Format>; });
  };
  if (call.dtype == Dtype::bf16 && makes_pairs(call.pool.k_dtype) && makes_pairs(call.pool.v_dtype)) {
    return visit.template operator()<Bf16Arithmetic>();
  }
#endif
  visit.template operator()<Fp32Arithmetic>();
}

bool is_wide_in_pairs(Dtype queries, Dtype cache, bool invariant) {
  return queries == Dtype::bf16 && cache != Dtype::fp32 && !invariant;
}

// Calls `visit<Kernel>()` with the kernel for wide tiles.
template <class Visit>
void with_wide_kernel(const Attention& call, [[maybe_unused]] int64_t rows, Visit visit) {
  if (is_wide_in_pairs(call.dtype, call.pool.k_dtype, call.invariant)) {
#if defined(PAGEFOLD_AMX)
    if (2 * rows <= call.pool.value_dim || call.mass) return visit.template operator()<AmxFew>();
    return visit.template operator()<AmxMany>();
#elif defined(PAGEFOLD_BF16_DOT)
    return visit.template operator()<Wide<Bf16Arithmetic>>();
#endif
  }
  with_narrow_arithmetic(call, [&]<class Arithmetic>() { visit.template operator()<Wide<Arithmetic>>(); });
}

WideLimits wide_limits(const Attention& call, int64_t rows) {
  WideLimits limits{};
  with_wide_kernel(call, rows, [&]<class Kernel>() { limits = Kernel::limits(call, rows); });
  return limits;
}

// Measured on x86: the wide kernel wins once its rows fill more than one vector, or two with a latent cache that is
// quick to widen. With AMX it wins as soon as the narrow one needs two passes over the keys.
int most_narrow_rows(bool latent, [[maybe_unused]] Dtype queries, Dtype cache, [[maybe_unused]] bool invariant) {
#ifdef PAGEFOLD_AMX
  if (is_wide_in_pairs(queries, cache, invariant)) return kShortRows;
#endif
  return latent && cache != Dtype::e4m3 && cache != Dtype::e5m2 && kRegisters == 32 ? 2 * kLanes : kLanes;
}

std::byte* take_staging(const Attention& call, const Tile& tile, Arena& arena) {
  const bool stages = call.staged || stages_nvfp4(call.pool, tile);
  const int keys = stages ? 2 * (tile.wide ? wide_limits(call, tile.rows).block : kNarrowBlock) : 0;
  return arena.take<std::byte>(keys * staged_bytes(call.pool, tile));
}

std::size_t scratch_bytes(const Attention& call, const Tile& tile) {
  Arena arena(nullptr);
  take_staging(call, tile, arena);
  if (tile.wide) {
    with_wide_kernel(call, tile.rows, [&]<class Kernel>() { Kernel::take_scratch(call, tile, arena); });
  } else {
    NarrowScratch(call.pool, tile, 1, arena);  // deeper operands take less
  }
  return arena.used();
}

void attend(const Attention& call, const Task& given, std::byte* scratch) {
  [[maybe_unused]] const FlushToZero flush;
  Arena arena(scratch);
  const Task task{given.tile, given.partial, given.selected, given.chosen, take_staging(call, given.tile, arena)};
  if (task.tile.wide) {
    return with_wide_kernel(call, task.tile.rows, [&]<class Kernel>() { Kernel(call, task, arena).run(); });
  }
  with_narrow_arithmetic(call, [&]<class Arithmetic>() { Narrow<Arithmetic>(call, task, arena).run(); });
}

}  // namespace

extern const Kernels kernels{
    .lanes = kLanes,
    .panel_rows = kPanelRows,
    .narrow_block = kNarrowBlock,
    .wide_limits = wide_limits,
    .most_narrow_rows = most_narrow_rows,
    .scratch_bytes = scratch_bytes,
    .attend = attend,
    .combine = combine,
    .write_partial = write_partial,
    .append = append,
    .read = read_tokens,
    .merge = merge,
    .score_scratch_bytes = score_scratch_bytes,
    .score_entries = score_entries,
    .compress = compress,
};

}  // namespace pagefold::PAGEFOLD_ISA
