// The page loader: a warp, or two, copy blocks of K, or of V, into a ring.
#pragma once

#include "layer.cuh"
#include "pipeline.cuh"

// K or V in shared memory: stages of [group of 8 keys][panel][key][128 bytes], swizzled.
template <int kDim, int kBoxes_, int kStages_>
struct Stages {
  static constexpr int kBoxes = kBoxes_, kStages = kStages_;
  static constexpr int kPanels = kDim * kKvBytes / 128;
  static constexpr int kPanelBytes = 8 * 128, kGroupBytes = kPanels * kPanelBytes,
                       kBoxBytes = kBoxKeys / 8 * kGroupBytes;
  static constexpr int kBytes = kBoxes * kBoxBytes;

  alignas(1024) char bytes[kStages][kBytes];

  DEVICE u32 at(int stage) const { return shared_address(bytes) + stage * kBytes; }
  // Of a 16-byte piece of a key, within a stage.
  DEVICE static u32 offset(u32 key, u32 piece) {
    return key / 8 * kGroupBytes + piece / 8 * kPanelBytes + swizzled(key % 8, piece % 8);
  }
};

// The warps that load K, and V. One keeps only about 6 KB of plain copies in flight.
constexpr int kSideWarps = kCopiesBoxes ? 1 : 2;
constexpr int kLoaderArrivals = kCopiesBoxes ? 1 : 32 * kSideWarps;

template <class Buffer, bool kValues, bool kReadOnce>
class Loader {
 public:
  DEVICE Loader(const Layer& layer, const Table& table, Buffer& buffer, Ring<Buffer::kStages>& ring, u32 warp)
      : layer_(layer), table_(table), buffer_(buffer), cursor_(ring), first_(warp * kKeys / kSideWarps) {}

  // Blocks [begin, end) of a tile, for one KV head. `before_block(index)` is called ahead of each.
  template <class Callback>
  DEVICE void load(const Tile& tile, int begin, int end, int head, Callback before_block) {
    const Blocks blocks(tile, kKeys);
    const int source = tile.source;
    u64 entries[kPagesALane];
    look_up(blocks[begin], source, true, entries);
    for (int index = begin; index < end; ++index) {
      before_block(index);
      int pages[kPagesALane];
      UNROLL for (int i = 0; i < kPagesALane; ++i) pages[i] = entries[i] < layer_.pages ? int(entries[i]) : -1;
      look_up(blocks[index + 1], source, index + 1 < end, entries);
      Barrier& full = cursor_.acquire();
      if constexpr (kCopiesBoxes) copy_boxes(blocks[index], source, head, pages[0], full);
      else copy_keys(blocks[index], head, pages, full);
      cursor_.advance();
    }
  }

 private:
  static constexpr int kKeys = Buffer::kBoxes * kBoxKeys, kPagesALane = kCopiesBoxes ? 1 : kKeys / 32 / kSideWarps;

  // The page of the lane's box, or those of its keys; -1 where no key is needed. A ragged cache is one page.
  DEVICE void look_up(const Block& block, int request, bool wanted, u64 (&entries)[kPagesALane]) const {
    UNROLL for (int i = 0; i < kPagesALane; ++i) {
      const int offset = kCopiesBoxes ? lane_id() * kBoxKeys : first_ + 32 * i + lane_id() % 8 * 4 + lane_id() / 8,
                key = block.first + offset;
      const bool needed = wanted && key < block.hi && (kCopiesBoxes ? offset < kKeys : block.lo <= key);
      entries[i] = kPageSize ? table_.page(request, key, needed) : needed ? 0 : ~0u;
    }
  }

  // A lane for each box. Page -1 lies outside the tensor maps: nothing is read, and zeros arrive.
  DEVICE void copy_boxes(const Block& block, int source, int head, int page, Barrier& full) {
    if (lane_id() == 0) full.arrive_expecting(Buffer::kBytes);
    __syncwarp();
    const Side& side = kValues ? layer_.values : layer_.keys;
    const int key = block.first + lane_id() * kBoxKeys, panel = side.first_panel(head);
    const u32 target = buffer_.at(cursor_.stage()) + lane_id() * Buffer::kBoxBytes;
    const int slot = slot_of(source, key);
    // Slots that the tile does not need may hold NaN. In K the mask replaces their scores, but in V a weight of zero
    // would not cancel them, so such a box comes row by row with zeros in their place. So does one that would pass the
    // end of a ragged cache, which the map of boxes cannot see.
    const bool all_needed = block.lo <= key && key + kBoxKeys <= block.hi;
    const bool whole = page < 0 || ((all_needed || !kValues) && (kPageSize || slot + kBoxKeys <= layer_.slots));
    if (lane_id() < Buffer::kBoxes && whole)
      copy_box(target, side.boxes, slot, panel, page, full, l2_policy<kReadOnce>());
    if (lane_id() < Buffer::kBoxes && !whole) {
#pragma unroll 1
      for (int index = 0; index < kBoxKeys * Buffer::kPanels; ++index) {
        const int row = index / Buffer::kPanels, column = index % Buffer::kPanels;
        const bool needed = block.lo <= key + row && key + row < block.hi;
        copy_box(target + row / 8 * Buffer::kGroupBytes + column * Buffer::kPanelBytes + row % 8 * 128, side.rows,
                 slot + row, panel + column, needed ? page : -1, full, l2_policy<kReadOnce>());
      }
    }
    __syncwarp();
  }

  // By plain copies, four keys at a time. The eight lanes that copy a key also hold its page.
  DEVICE void copy_keys(const Block& block, int head, const int (&pages)[kPagesALane], Barrier& full) {
    const Side& side = kValues ? layer_.values : layer_.keys;
    const int lane = opaque_lane();
    const char* origin = opaque(side.address + head * side.head_stride + lane % 8 * 16);
    const u32 target = buffer_.at(cursor_.stage()) + first_ / 8 * Buffer::kGroupBytes + swizzled(lane / 8, lane % 8);
    const u32 targets[2] = {target, target ^ swizzled(4, 0)};
    UNROLL for (int step = 0; step < 8 * kPagesALane; ++step) {
      const int page = __shfl_sync(kWholeWarp, pages[step / 8], step % 8, 8);
      const u32 slot = u32(block.first + first_ + 4 * step + lane / 8) % max(kPageSize, 1);
      const char* source = origin + u64{u32(page)} * u32(side.page_stride) + u64{slot} * u32(side.slot_stride);
      UNROLL for (int panel = 0; panel < Buffer::kPanels; ++panel)
        copy_16_or_zero(targets[step % 2] + step / 2 * Buffer::kGroupBytes + panel * Buffer::kPanelBytes,
                        source + 128 * panel, page >= 0);
    }
    arrive_after_copies(full);
  }

  const Layer& layer_;
  const Table& table_;
  Buffer& buffer_;
  Cursor<Buffer::kStages> cursor_;
  const int first_;  // this warp's first key of a block
};

// For the `keys` or the `values` of a kernel's buffers, and its rings of the same names.
template <bool kValues, bool kReadOnce, class Buffers, class Rings>
DEVICE auto loader_of(const Layer& layer, const Table& table, Buffers& buffers, Rings& rings, u32 warp) {
  if constexpr (kValues)
    return Loader<decltype(buffers.values), true, kReadOnce>(layer, table, buffers.values, rings.values, warp);
  else return Loader<decltype(buffers.keys), false, kReadOnce>(layer, table, buffers.keys, rings.keys, warp);
}
