// Compiled once for each instruction set, into the namespace that PAGEFOLD_ISA names.
#include "append.h"
#include "compressor.h"
#include "indexer.h"
#include "merge.h"
#include "narrow.h"
#include "wide.h"

namespace pagefold::PAGEFOLD_ISA {
namespace {

// Calls `visit<Arithmetic>()` with the fastest arithmetic that holds the queries and the keys exactly.
template <class Visit>
void with_arithmetic([[maybe_unused]] const Attention& call, Visit visit) {
#ifdef PAGEFOLD_BF16_DOT
  if (call.dtype == Dtype::bf16 && call.pool.dtype != Dtype::fp32) return visit.template operator()<Bf16Arithmetic>();
#endif
  visit.template operator()<Fp32Arithmetic>();
}

std::byte* take_staging(const Attention& call, const Tile& tile, Arena& arena) {
  const int keys = call.staged ? 2 * (tile.wide ? kWideBlock : kNarrowBlock) : 0;
  return arena.take<std::byte>(keys * staged_bytes(call.pool, tile));
}

std::size_t scratch_bytes(const Attention& call, const Tile& tile) {
  Arena arena(nullptr);
  take_staging(call, tile, arena);
  if (tile.wide) {
    with_arithmetic(call, [&]<class Arithmetic>() { WideScratch(call.pool, tile, Arithmetic::kDepth, arena); });
  } else {
    NarrowScratch(call.pool, tile, 1, arena);  // deeper operands take less
  }
  return arena.used();
}

void attend(const Attention& call, const Task& given, std::byte* scratch) {
  [[maybe_unused]] const FlushToZero flush;
  Arena arena(scratch);
  const Task task{given.tile, given.partial, take_staging(call, given.tile, arena)};
  with_arithmetic(call, [&]<class Arithmetic>() {
    if (task.tile.wide) return Wide<Arithmetic>(call, task, arena).run();
    // Each element serves too few rows here to repay converting it to anything but a float.
    if (call.pool.dtype == Dtype::bf16) return Narrow<Arithmetic>(call, task, arena).template run<Bf16>();
    with_cache_format(call.pool.dtype, [&]<class Format>() {
      Narrow<Fp32Arithmetic>(call, task, arena).run<Format>();
    });
  });
}

}  // namespace

extern const Kernels kernels{
    .lanes = kLanes,
    .narrow_rows = kLanes,  // measured: the wide kernel wins once its rows fill more than one vector
    .narrow_latent_rows = kRegisters == 32 ? 2 * kLanes : kLanes,  // measured likewise, on x86
    .panel_rows = kPanelRows,
    .narrow_block = kNarrowBlock,
    .wide_block = kWideBlock,
    .scratch_bytes = scratch_bytes,
    .attend = attend,
    .fold = fold,
    .append = append,
    .merge = merge,
    .score_scratch_bytes = score_scratch_bytes,
    .score_entries = score_entries,
    .compress = compress,
};

}  // namespace pagefold::PAGEFOLD_ISA
