// The producer: a warp, or two, copy blocks of K, or of V, into a ring.
#pragma once

#include "common/layer.cuh"
#include "common/pipeline.cuh"

// With kWholeBoxes, the consumer clears the values that it does not need.
template <class Buffer, bool kValues, bool kReadOnce, bool kWholeBoxes = !kValues>
class Producer {
 public:
  DEVICE Producer(const Layer& layer, Buffer& buffer, Ring<Buffer::kStages>& ring, u32 warp)
      : layer_(layer), buffer_(buffer), cursor_(ring), first_(warp * kKeys / Buffer::kProducers) {}

  // Blocks [begin, end) of a tile, for one KV head. `before_block(index)` is called ahead of each.
  template <class Callback>
  DEVICE void load(const Tile& tile, int begin, int end, int head, Callback before_block) {
    if constexpr (Buffer::kWidens) await_copies();  // of zeros, after the last block
    const Blocks blocks(tile, kKeys);
    const int source = tile.source;
    u32 entries[kPagesALane];
    look_up(blocks[begin], source, true, entries);
    for (int index = begin; index < end + Buffer::kWidens; ++index) {
      before_block(index);
      const u32 limit = kPageSize || kByBoxes ? layer_.pages : layer_.slots;
      int pages[kPagesALane];
      UNROLL for (int i = 0; i < kPagesALane; ++i) pages[i] = entries[i] < limit ? int(entries[i]) : -1;
      look_up(blocks[index + 1], source, index + 1 < end, entries);
      if (Buffer::kWidens && index == begin) {
        for_each_line(blocks[index], head, pages,
                      [&](int pass, const char* line, bool real) { copy_16_or_zero(own_codes(pass), line, real); });
        continue;
      }
      Barrier& full = cursor_.acquire();
      if constexpr (kByBoxes) copy_boxes(blocks[index], source, head, pages[0], full);
      else if constexpr (Buffer::kWidens) widen_and_copy_codes(blocks[index], head, pages, full);
      else copy_keys(blocks[index], head, pages, full);
      cursor_.advance();
      if constexpr (Buffer::kWidens && kReadOnce) prefetch_keys(blocks[index + 1], head, entries);
    }
  }

  // Before a block: waits as if the ring had one stage less.
  DEVICE void hold_back() const {
    Cursor next = cursor_;
    next.advance(), next.acquire();
  }

 private:
  static constexpr bool kByBoxes = Buffer::kByBoxes;
  static constexpr int kKeys = Buffer::kBoxes * kBoxKeys, kPagesALane = kByBoxes ? 1 : kKeys / 32 / Buffer::kProducers;

  // The page of the lane's box, or those of its keys; too large where no key is needed. A ragged cache is one page of
  // boxes, or a page for each key.
  DEVICE void look_up(const Block& block, int source, bool wanted, u32 (&entries)[kPagesALane]) const {
    UNROLL for (int i = 0; i < kPagesALane; ++i) {
      const int offset = kByBoxes ? lane_id() * kBoxKeys : first_ + 32 * i + lane_id() % 8 * 4 + lane_id() / 8;
      const int key = block.first + offset;
      const bool early = kInvariant && key + kBoxKeys <= block.lo;
      const bool needed = wanted && key < block.hi && (kByBoxes ? offset < kKeys && !early : block.lo <= key);
      if constexpr (kPageSize > 0) entries[i] = layer_.table.page(source, key, needed);
      else entries[i] = !needed ? ~0u : kByBoxes ? 0 : u32(source) + key;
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
    const bool whole = page < 0 || ((all_needed || kWholeBoxes) && (kPageSize || slot + kBoxKeys <= layer_.slots));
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

  // For plain copies, four keys a pass: calls `visit(pass, line, real)` with the lane's piece of the first 128 bytes of
  // key `4 pass + lane / 8`. The eight lanes that copy a key also hold its page.
  template <class Visit>
  DEVICE void for_each_line(const Block& block, int head, const int (&pages)[kPagesALane], Visit visit) const {
    const Side& side = kValues ? layer_.values : layer_.keys;
    const int lane = opaque_lane();
    const char* origin = opaque(side.address + head * side.head_stride + lane % 8 * 16);
    const u32 page_stride = kPageSize ? side.page_stride : side.slot_stride;
    UNROLL for (int pass = 0; pass < 8 * kPagesALane; ++pass) {
      const int page = __shfl_sync(kWholeWarp, pages[pass / 8], pass % 8, 8);
      const u32 slot = u32(block.first + first_ + 4 * pass + lane / 8) % max(kPageSize, 1);
      visit(pass, add_product(origin + u64{slot} * u32(side.slot_stride), page, page_stride), page != -1);
    }
  }

  // Of a piece of the lane's key of pass 0, and of that piece in a later pass.
  DEVICE u32 target_of(int lane, int piece) const {
    return buffer_.at(cursor_.stage()) + first_ / 8 * Buffer::kGroupBytes + Buffer::offset(lane / 8, piece);
  }
  DEVICE static u32 at_pass(u32 target, int pass) {
    return (target ^ pass % 2 * swizzled(4, 0)) + pass / 2 * Buffer::kGroupBytes;
  }

  DEVICE void copy_keys(const Block& block, int head, const int (&pages)[kPagesALane], Barrier& full) {
    const int lane = opaque_lane();
    const u32 target = target_of(lane, lane % 8);
    for_each_line(block, head, pages, [&](int pass, const char* line, bool real) {
      UNROLL for (int panel = 0; panel < Buffer::kPanels; ++panel)
        copy_16_or_zero(at_pass(target, pass) + panel * Buffer::kPanelBytes, line + 128 * panel, real);
      // Beside prefill's products, an unbroken burst of copies stalls the tensor cores.
      if constexpr (!kReadOnce) pace_copies<7>();
    });
    arrive_after_copies(full);
  }

  // There is room for only one block of codes on their way, which is too few to keep memory busy.
  DEVICE void prefetch_keys(const Block& block, int head, const u32 (&entries)[kPagesALane]) const {
    const Side& side = kValues ? layer_.values : layer_.keys;
    const int lane = opaque_lane();
    UNROLL for (int i = 0; i < kPagesALane; ++i) {
      const u32 slot = u32(block.first + first_ + 32 * i + lane % 8 * 4 + lane / 8) % max(kPageSize, 1);
      const char* line = side.address + head * side.head_stride + u64{slot} * u32(side.slot_stride);
      if (entries[i] < (kPageSize ? layer_.pages : layer_.slots))
        prefetch(add_product(line, entries[i], kPageSize ? side.page_stride : side.slot_stride));
    }
    __syncwarp();
  }

  // A lane widens the codes that it copied itself.
  DEVICE u32 own_codes(int pass) const {
    return buffer_.at(Buffer::kStages) + (first_ + 4 * pass) * 128 + lane_id() * 16;
  }

  // Fills a stage from the codes of the block before, and puts those of `block` in their place.
  DEVICE void widen_and_copy_codes(const Block& block, int head, const int (&pages)[kPagesALane], Barrier& full) {
    static_assert(!Buffer::kWidens || Buffer::kPanels == 2);
    const int lane = opaque_lane(), half = (lane >> 2 ^ lane >> 3) & 1;  // the order that avoids bank conflicts
    const u32 target = target_of(lane, lane % 8 * 2 + half);
    const auto read = [&](int pass, int other) { return load_8(own_codes(pass) + 8 * (half ^ other)); };
    await_copies();
    uint2 next[2] = {read(0, 0), read(0, 1)};
    for_each_line(block, head, pages, [&](int pass, const char* line, bool real) {
      const uint2 codes[2] = {next[0], next[1]};
      if (pass + 1 < 8 * kPagesALane) next[0] = read(pass + 1, 0), next[1] = read(pass + 1, 1);
      UNROLL for (int other = 0; other < 2; ++other)
        store_16(at_pass(target ^ 16 * other, pass), widen<kKvFormat>(codes[other].x),
                 widen<kKvFormat>(codes[other].y));
      copy_16_or_zero(own_codes(pass), line, real);
    });
    fence_async_proxy();
    full.arrive();
  }

  const Layer& layer_;
  Buffer& buffer_;
  Cursor<Buffer::kStages> cursor_;
  const int first_;  // this warp's first key of a block
};

// For the `keys` or the `values` of a kernel's buffers, and its rings of the same names.
template <bool kValues, bool kReadOnce, bool kWholeBoxes = false, class Buffers, class Rings>
DEVICE auto producer_of(const Layer& layer, Buffers& buffers, Rings& rings, u32 warp) {
  if constexpr (kValues)
    return Producer<decltype(buffers.values), true, kReadOnce, kWholeBoxes>(layer, buffers.values, rings.values, warp);
  else return Producer<decltype(buffers.keys), false, kReadOnce>(layer, buffers.keys, rings.keys, warp);
}
