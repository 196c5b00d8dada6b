// The page loader: one warp turns blocks of keys into copies of boxes, one lane for each.
#pragma once

#include "layer.cuh"
#include "pipeline.cuh"

// K or V in shared memory: stages of [panel][box][key][128 bytes], swizzled.
template <int kDim, int kBoxes_, int kStages_>
struct Stages {
  static constexpr int kBoxes = kBoxes_, kStages = kStages_;
  static constexpr int kPanels = kDim * kKvBytes / 128;
  static constexpr int kPanelBytes = kBoxes * kBoxKeys * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;

  alignas(1024) char bytes[kStages][kBytes];

  DEVICE u32 at(int stage) const { return shared_address(bytes) + stage * kBytes; }
};

template <class Buffer, bool kValues, bool kReadOnce>
class Loader {
  static_assert(Buffer::kBoxes * Buffer::kPanels <= 32);

 public:
  DEVICE Loader(const Layer& layer, const Table& table, Buffer& buffer, Ring<Buffer::kStages>& ring)
      : layer_(layer), table_(table), buffer_(buffer), cursor_(ring) {}

  // Blocks [begin, end) of a tile, for one KV head. `before_block(index)` is called ahead of each.
  template <class Callback>
  DEVICE void load(const Tile& tile, int begin, int end, int head, Callback before_block) {
    const int box = lane_id() / Buffer::kPanels, panel = lane_id() % Buffer::kPanels, offset = box * kBoxKeys;
    const Blocks blocks(tile, Buffer::kBoxes * kBoxKeys);
    const int source = tile.source;

    i64 next_page = page_of(blocks[begin], offset, source, box < Buffer::kBoxes);
    for (int index = begin; index < end; ++index) {
      before_block(index);
      const Block block = blocks[index];
      const int key = block.first + offset;
      // A page that does not exist, like -1, lies outside the tensor map: nothing is read, and zeros arrive.
      const int page = next_page == int(next_page) ? int(next_page) : -1;
      next_page = page_of(blocks[index + 1], offset, source, box < Buffer::kBoxes && index + 1 < end);

      Barrier& full = cursor_.acquire();
#ifdef NOLOAD
      if (index > begin + 3) { if (lane_id() == 0) full.arrive(); __syncwarp(); cursor_.advance(); continue; }
#endif
      if (lane_id() == 0) full.arrive_expecting(Buffer::kBytes);
      __syncwarp();
      const u32 target = buffer_.at(cursor_.stage()) + panel * Buffer::kPanelBytes + box * kBoxKeys * 128;
      const int slot = kPageSize ? u32(key) % max(kPageSize, 1) : int(min(u32(source) + key, 0x7fffffffu - kBoxKeys));
      const int column = panel * 128 / kKvBytes;
      const bool whole = !kValues || page < 0 || (block.lo <= key && key + kBoxKeys <= block.hi);
      if (box < Buffer::kBoxes && whole)
        copy_box(target, kValues ? layer_.values : layer_.keys, {column, slot, head, page}, full, l2_policy<kReadOnce>());
      // Slots that the tile does not need may hold NaN. In K the mask replaces their scores, but in V a weight of zero
      // would not cancel them, so such a box comes row by row with zeros in their place.
      if (box < Buffer::kBoxes && !whole) {
#pragma unroll 1
        for (int row = 0; row < kBoxKeys; ++row) {
          const bool needed = block.lo <= key + row && key + row < block.hi;
          copy_box(target + row * 128, layer_.value_rows, {column, slot + row, head, needed ? page : -1}, full,
                   l2_policy<kReadOnce>());
        }
      }
      __syncwarp();
      cursor_.advance();
    }
  }

 private:
  // The page of the box at `offset` in a block, or -1 if it holds no needed key. A ragged cache is one page.
  DEVICE i64 page_of(const Block& block, int offset, int request, bool wanted) const {
    const int key = block.first + offset;
    if (!wanted || key >= block.hi) return -1;
    if constexpr (kPageSize == 0) return 0;
    const char* entry = table_.entry(request, key);
    return table_.entry_bytes == 8 ? __ldg(reinterpret_cast<const i64*>(entry)) : __ldg(reinterpret_cast<const int*>(entry));
  }

  const Layer& layer_;
  const Table table_;
  Buffer& buffer_;
  Cursor<Buffer::kStages> cursor_;
};
