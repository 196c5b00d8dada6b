// The producer: a warp, or two, copy blocks of K, or of V, into a ring.
#pragma once

#include "common/layer.cuh"
#include "common/lists.cuh"
#include "common/pipeline.cuh"

// With kWholeBoxes, values that are not needed come too, and whoever reads them first clears them.
// With kFindsWidened, blocks that the widening round has stored come from there.
template <class Buffer, bool kReadOnce, bool kWholeBoxes, bool kFindsWidened>
class Producer {
 public:
  DEVICE Producer(const Layer& layer, Buffer& buffer, KeyRing<Buffer>& ring, u32 warp)
      : layer_(layer), buffer_(buffer), ring_(ring), cursor_(ring), first_(warp * kOwnKeys) {}

  // Blocks [begin, end) of a tile, for one KV head. `before_block(index)` is called ahead of each.
  template <class Callback>
  DEVICE void load(const Tile& tile, int begin, int end, int head, Callback before_block) {
    const Blocks blocks(tile, kKeys);
    const int source = tile.source;
    alone_ = kFindsBoxes ? uniform(tile.alone) : tile.alone;
    Unit entries[kPagesALane];
    look_up(blocks[begin], tile, source, true, entries);
    const auto start = [&](int index, bool is_widened = false) {
      before_block(index);
      int pages[kPagesALane];
      UNROLL for (int i = 0; i < kPagesALane; ++i) pages[i] = page_of(entries[i]);
      if constexpr (kLists) needed_ = entries[0].needed;
      look_up(blocks[index + 1], tile, source, index + 1 < end, entries);
      Barrier& full = cursor_.acquire();
      Barrier& landed = Buffer::kWidens ? ring_.landed[cursor_.stage()] : full;
      if constexpr (Buffer::kBlockScales || Buffer::kTokenScales)
        if (Buffer::kTokenScales || !is_widened)
          copy_scales(blocks[index], source, head, pages, is_widened ? full : landed);
      if (is_widened) copy_widened(tile.widened().box + blocks[index].first / kBoxKeys, head, landed, full);
      else if constexpr (kCopiesBoxes) copy_boxes(blocks[index], source, head, pages[0], landed);
      else copy_keys(blocks[index], head, pages, landed);
      cursor_.advance();
    };
    if constexpr (Buffer::kWidens || Buffer::kInSlabs || kFindsBoxes)
      begin = uniform(begin), end = uniform(end), head = uniform(head);
    if constexpr (kFindsWidened && Buffer::kInSlabs) {
      const int widened_end = uniform(min(end, (tile.widened().end - blocks.origin()) / kKeys));
      for (; begin < widened_end && tile.widened().end; ++begin) start(begin, true);
    }
    if constexpr (!Buffer::kWidens) {
      for (int index = begin; index < end; ++index) start(index);
    } else {
      // If there is a stage for it, the next block is on its way while one is widened.
      for (int index = begin, widened = begin; widened < end;) {
        if (index == widened || (index < end && index == widened + 1 && cursor_.is_free())) {
          start(index++);
          continue;
        }
        const Cursor oldest = cursor_.before(index - widened++);
        ring_.landed[oldest.stage()].wait(oldest.lap());
        if (kCopiesBoxes && reads_once()) prefetch_boxes(blocks[index], source, head, page_of(entries[0]));
        widen_in_place(oldest.stage(), blocks[widened - 1], head);
      }
    }
  }

  // Before a block: waits as if the ring had one stage less.
  DEVICE void hold_back() const {
    Cursor next = cursor_;
    next.advance(), next.acquire();
  }

 private:
  static constexpr int kKeys = Buffer::kBoxes * kBoxKeys, kOwnKeys = kKeys / Buffer::kProducers;
  static constexpr int kPagesALane = kCopiesBoxes ? 1 : kOwnKeys / 32;
  static constexpr bool kValues = Buffer::kOfValues;
  // Of a key in the cache.
  static constexpr Coding kCoding = Buffer::kCoding;
  static constexpr int kRowBytes = Buffer::kRowBytes, kPanels = ceil_div(kRowBytes, 128);
  static constexpr int kGrowth = Buffer::kGrowth, kPanelBytes = kGrowth * Buffer::kPanelBytes;

  DEVICE const Side& side() const { return kValues ? layer_.values : layer_.keys; }
  DEVICE bool reads_once() const { return kReadOnce || alone_; }
  DEVICE u64 policy() const { return reads_once() ? l2_policy<true>() : l2_policy<false>(); }
  // -1 where nothing is to be copied. With kLists, a "page" is the slot of a box or a key, counted through all pages.
  DEVICE int page_of(Unit entry) const {
    if constexpr (kLists) {
      const int key = kCopiesBoxes ? 0 : own_key() % kListUnit;
      return (kCopiesBoxes ? entry.needed : entry.needed >> key & 1) ? int(entry.slot) + key : -1;
    }
    return entry.slot < u32(kPageSize || kCopiesBoxes ? layer_.pages : layer_.slots) ? int(entry.slot) : -1;
  }
  DEVICE static int page_in(int page) { return kLists ? u32(page) / max(kPageSize, 1) : page; }
  DEVICE static int slot_in(int page, int source, int key) {
    return kLists ? u32(page) % max(kPageSize, 1) + (kCopiesBoxes ? u32(key) % kBoxKeys : 0) : slot_of(source, key);
  }
  // For a whole warp: whether the tile needs `key`, of the warp's box `box`.
  DEVICE bool needs(const Block& block, int box, int key) const {
    if constexpr (kLists) return !kCopiesBoxes || __shfl_sync(kWholeWarp, needed_, box) >> u32(key) % kBoxKeys & 1;
    return block.lo <= key && key < block.hi;
  }
  DEVICE static int own_key() { return lane_id() % 8 * 4 + lane_id() / 8; }  // of each 32, if keys come one by one

  // The page of the lane's box, or those of its keys; too large where no key is needed. A ragged cache is one page of
  // boxes, or a page for each key. Without kLists, that is all of an entry.
  DEVICE void look_up(const Block& block, const Tile& tile, int source, bool wanted,
                      Unit (&entries)[kPagesALane]) const {
    UNROLL for (int i = 0; i < kPagesALane; ++i) {
      const int offset = kCopiesBoxes ? lane_id() * kBoxKeys : 32 * i + own_key();
      const int key = block.first + first_ + offset;
      const bool early = kInvariant && key + kBoxKeys <= block.lo;
      const bool needed = wanted && key < block.hi && (kCopiesBoxes ? offset < kOwnKeys && !early : block.lo <= key);
      if constexpr (kLists) entries[i] = load_unit_if(unit_of(tile, block.first, u32(first_ + offset) % kKeys), needed);
      else if constexpr (kPageSize > 0) entries[i].slot = layer_.table.page(source, key, needed);
      else entries[i].slot = !needed ? ~0u : kCopiesBoxes ? 0 : u32(source) + key;
    }
  }

  // A lane for each box. Slots that the tile does not need may hold NaN, and so may a box that nothing is copied to. In
  // K the mask replaces their scores, but in V a weight of zero would not cancel them, so they become zeros. A tensor
  // map could bring those, and single rows, but takes microseconds over either.
  DEVICE void copy_boxes(const Block& block, int source, int head, int page, Barrier& landed) {
    const int offset = first_ + lane_id() * kBoxKeys, key = block.first + offset, slot = slot_in(page, source, key);
    const u32 target = buffer_.at(cursor_.stage()) + offset / kBoxKeys * Buffer::kBoxBytes;
    const bool all_needed = kLists ? needed_ == bits_below(kBoxKeys) : block.lo <= key && key + kBoxKeys <= block.hi;
    // A map of whole boxes cannot see the end of a ragged cache.
    const bool within = kPageSize || !Buffer::kWhole || slot + kBoxKeys <= layer_.slots;
    const bool whole = page >= 0 && (all_needed || kWholeBoxes) && within;
    if (whole)
      side().template for_each_copy<kCoding, Buffer::kDim>(
          slot, head, page_in(page), [&](int panel, int odd, const TensorMap& map, Corner at) {
            copy_box(target + Buffer::landing(panel, odd), map, at, landed, policy());
          });
    const u32 wholes = __ballot_sync(kWholeWarp, whole);
    if (const u32 rest = ~wholes & bits_below(kOwnKeys / kBoxKeys); rest && !(kWholeBoxes && kPageSize)) {
#pragma unroll 1
      for (u32 left = rest; left; left &= left - 1) {
        const int box = __ffs(left) - 1, own_page = __shfl_sync(kWholeWarp, page, box);
        if (own_page >= 0) copy_rows(block, source, head, box, own_page);
        else if (!kWholeBoxes) clear_box(box);
      }
      await_copies();
      fence_async_proxy();
      __syncwarp();
    }
    landed.expect_as_warp(__popc(wholes) * kBoxKeys * (kRowBytes + 16 * kSkewed * kPanels));
  }

  // A lane for each panel of a box. Nothing has to land, but that barrier must keep up with the ring.
  DEVICE void copy_widened(int first_box, int head, Barrier& landed, Barrier& full) {
    constexpr int kOwnBoxes = kOwnKeys / kBoxKeys, kBytes = kOwnBoxes * Buffer::kPanels * kPartBytes;
    const int box = first_ / kBoxKeys + lane_id() % kOwnBoxes, panel = lane_id() / kOwnBoxes;
    if (panel < Buffer::kPanels)
      copy_bulk<kPartBytes>(buffer_.at(cursor_.stage()) + Buffer::part(box, panel),
                            layer_.widened(first_box + box, head, kValues) + panel * kPartBytes, full);
    if constexpr (!Buffer::kWidens) return __syncwarp(), arrive_for_keys(full, kBytes);
    if constexpr (!kCopiesBoxes) __syncwarp(), landed.arrive();
    landed.arrive_as_warp();
    if constexpr (!kCopiesBoxes && Buffer::kTokenScales) full.hold_for_copies();
    __syncwarp();
    full.expect_as_warp(kBytes);
  }

  DEVICE void clear_box(int box) const {
    const u32 first = own_keys(cursor_.stage()) + box * Buffer::kBoxBytes + 16 * opaque_lane();
    UNROLL for (int part = 0; part < 4 * kPanels; ++part)  // of four rows
      store_16(first + part / 4 * kPanelBytes + part / 2 % 2 * Buffer::kGroupBytes + part % 2 * 512, {}, {});
  }

  // One of the warp's boxes by plain copies, four keys a pass.
  DEVICE void copy_rows(const Block& block, int source, int head, int box, int page) const {
    const int lane = opaque_lane();
    const char* origin = add_product(own_piece(head, lane), page_in(page), side().page_stride);
#pragma unroll 1
    for (int pass = 0; pass < kBoxKeys / 4; ++pass) {
      const int row = box * kBoxKeys + 4 * pass + lane / 8, key = block.first + first_ + row;
      copy_key(own_keys(cursor_.stage()) + Buffer::offset(row, lane % 8),
               add_product(origin, slot_in(page, source, key), side().slot_stride), lane, needs(block, box, key));
    }
  }

  // Eight lanes copy a key, each a piece of every panel.
  DEVICE const char* own_piece(int head, int lane) const {
    return opaque(side().address + head * side().head_stride + lane % 8 * 16);
  }
  DEVICE static void copy_key(u32 target, const char* piece, int lane, bool real) {
    UNROLL for (int at = 0; at < kRowBytes; at += 128) {
      const bool wanted = real && (kRowBytes % 128 == 0 || at + lane % 8 * 16 < kRowBytes);
      const u32 panel = target + at / 128 * kPanelBytes;
      if constexpr (kReadOnce && !kCopiesBoxes) stream_or_zero<16>(panel, piece + at, wanted);
      else copy_16_or_zero(panel, piece + at, wanted);
    }
  }

  // A lane for each key. Those that are not needed get zeros.
  DEVICE void copy_scales(const Block& block, int source, int head, const int (&pages)[kPagesALane], Barrier& landed) {
    const int lane = opaque_lane(), stage = cursor_.stage();
    UNROLL for (int pass = 0; pass < kOwnKeys / 32; ++pass) {
      const int row = first_ + 32 * pass + (kCopiesBoxes ? lane : lane % 8 * 4 + lane / 8), key = block.first + row;
      const int page =
          kCopiesBoxes ? __shfl_sync(kWholeWarp, pages[0], 2 * pass + lane / 16) : pages[pass % kPagesALane];
      const bool is_needed = needs(block, 2 * pass + lane / 16, key), needed = page >= 0 && is_needed;
      const auto copy = [&](u32 target, const Side& from, int offset, int bytes = 4) {
        const char* line = from.scales + head * from.scales_head_stride;
        line = add_product(line, slot_in(page, source, key), from.scales_slot_stride);
        if constexpr (kPageSize > 0) line = add_product(line, page_in(page), from.scales_page_stride);
        if (bytes >= 4) copy_small_or_zero<4>(target + offset, line + offset, needed);
        else copy_part_of_4(target + offset, line + offset, needed ? bytes : 0);
      };
      UNROLL for (int offset = 0; offset < Buffer::kBlockScales; offset += 4)
        copy(buffer_.block_scales(stage, row), side(), offset, kCoding.block_scale_bytes(Buffer::kDim) - offset);
      if constexpr (!kValues && kKeyCoding.per_token)
        copy(buffer_.token_scales(stage, cursor_.lap(), false, row), layer_.keys, 0);
      if constexpr (!kValues && kValueCoding.per_token)
        copy(buffer_.token_scales(stage, cursor_.lap(), true, row), layer_.values, 0);
    }
    if constexpr (kCopiesBoxes) landed.hold_for_copies(), __syncwarp();
  }

  // A stage holds codes for only part of its time, which is too little to wait for memory.
  DEVICE void prefetch_boxes(const Block& block, int source, int head, int page) const {
    const int slot = slot_in(page, source, block.first + first_ + lane_id() * kBoxKeys);
    const auto bring = [&](int, int, const TensorMap& map, Corner at) { prefetch_box(map, at, policy()); };
    if (page >= 0) side().template for_each_copy<kCoding, Buffer::kDim>(slot, head, page_in(page), bring);
    __syncwarp();
  }

  // Copies those of the warp's boxes whose keys are all needed, and lie in consecutive slots. Returns a bit for each.
  DEVICE u32 copy_found_boxes(int head, const int (&pages)[kPagesALane], Barrier& landed) const {
    const int lane = opaque_lane(), first_lane = lane & 4;  // of a box, by `own_key`
    u32 found = 0;
    UNROLL for (int i = 0; i < kPagesALane; ++i) {
      const u32 slot = __shfl_sync(kWholeWarp, pages[i], first_lane) + lane % 4 * 4 + lane / 8;
      const u32 strays = __ballot_sync(kWholeWarp, pages[i] < 0 || pages[i] != slot);
      found |= (!(strays & 0x0f0f0f0f) | !(strays & 0xf0f0f0f0) << 1) << 2 * i;
    }
    if (!found) return 0;
    UNROLL for (int box = 0; box < 2 * kPagesALane; ++box) {
      const int page = __shfl_sync(kWholeWarp, pages[box / 2], box % 2 * 4);
      const u32 target = own_keys(cursor_.stage()) + box * Buffer::kBoxBytes;
      if (found >> box & 1 && elected())
        side().template for_each_copy<kCoding, Buffer::kDim>(
            0, head, page, [&](int panel, int, const TensorMap& map, Corner at) {
              copy_box(target + Buffer::landing(panel, 0), map, at, landed, policy());
            });
      __syncwarp();
    }
    return found;
  }

  // By plain copies, four keys a pass. The eight lanes that copy a key also hold its page.
  DEVICE void copy_keys(const Block& block, int head, const int (&pages)[kPagesALane], Barrier& landed) {
    const u32 found = kFindsBoxes ? copy_found_boxes(head, pages, landed) : 0;
    const int found_bytes = __popc(found) * kBoxKeys * kRowBytes;
    if (found == bits_below(2 * kPagesALane)) return arrive_for_keys(landed, found_bytes);
    const int lane = opaque_lane();
    const char* origin = own_piece(head, lane);
    const u32 page_stride = kPageSize ? side().page_stride : side().slot_stride;
    const u32 first_target = own_keys(cursor_.stage()) + Buffer::offset(lane / 8, lane % 8);
    UNROLL for (int pass = 0; pass < 8 * kPagesALane; ++pass) {
      if (found >> pass / 4 & 1) continue;
      const int page = __shfl_sync(kWholeWarp, pages[pass / 8], pass % 8, 8);
      const u32 slot = u32(kLists ? page : block.first + first_ + 4 * pass + lane / 8) % max(kPageSize, 1);
      const char* line = add_product(origin + u64{slot} * u32(side().slot_stride), page_in(page), page_stride);
      const u32 target = (first_target ^ pass % 2 * swizzled(4, 0)) + pass / 2 * Buffer::kGroupBytes;
      copy_key(target, line, lane, page != -1);
      // Beside prefill's products, an unbroken burst of copies stalls the tensor cores. Elsewhere pauses cost more.
      if constexpr (kLists && !kReadOnce && !Buffer::kWidens) pace_copies<7>();
    }
    arrive_for_keys(landed, found_bytes);
  }

  // Where keys come one by one. The lanes' arrivals are asynchronous, and can overtake an earlier expectation of bytes.
  // So that is an arrival of its own, without which the phase cannot end.
  DEVICE static void arrive_for_keys(Barrier& done, int bytes_by_tma) {
    done.expect_as_warp(bytes_by_tma);
    arrive_after_copies(done);
  }

  DEVICE u32 own_keys(int stage) const { return buffer_.at(stage) + first_ / 8 * Buffer::kGroupBytes; }

  DEVICE void widen_in_place(int stage, const Block& block, int head) {
    widen_panels<0>(stage, block, head);
    if constexpr (kPanels > 1) widen_panels<kGrowth>(stage, block, head);
    fence_async_proxy();
    __syncwarp();
    ring_.full[stage].arrive_as_warp();
  }

  // One panel of codes, of which each 64 become a panel of operands, from kFirst on. A pass reads some groups of keys.
  template <int kFirst>
  DEVICE void widen_panels(int stage, const Block& block, int head) {
    constexpr int kCount = clamped(Buffer::kPanels - kFirst, 1, kGrowth), kGroups = 4 / kCount;
    const u32 lane = opaque_lane(), own = own_keys(stage);
    const u32 target = own + swizzled(lane % 8, lane / 8 * 2);
    const u32 source = own + (kSkewed        ? side().skew(head, lane % 2) + lane / 8 * 16
                              : kGrowth == 2 ? swizzled(lane % 8, lane / 8)
                                             : swizzled(lane % 8, lane / 16) + (lane & 8));
    const u32 scales = buffer_.block_scales(stage, first_ + lane % 8) + lane / 8;
#pragma unroll 1
    for (u32 first = 0; first < kOwnKeys / 8 * Buffer::kGroupBytes; first += kGroups * Buffer::kGroupBytes) {
      uint4 codes[kGroups][kCount];
      const auto for_each_panel = [&](auto visit) {
        UNROLL for (int group = 0; group < kGroups; ++group)
          UNROLL for (int panel = 0; panel < kCount; ++panel) visit(codes[group][panel], group, kFirst + panel);
      };
      for_each_panel([&](uint4& own_codes, int group, int panel) {
        const u32 keys = first + group * Buffer::kGroupBytes;
        const u32 at = (source ^ panel % kGrowth * 128 / kGrowth) + keys + panel / kGrowth * kPanelBytes;
        if constexpr (kSkewed) {
          const u32 row = Buffer::skewed_row(panel / 2, lane % 8) + group % 2 * 4 * Buffer::copied_bytes(panel / 2);
          const u32 words = source + first + group / 2 * Buffer::kBoxBytes + row + panel % 2 * 64;
          const int key = block.first + first_ + keys / 128 + lane % 8;
          const bool needed = !kValues || (block.lo <= key && key < block.hi);
          UNROLL for (int i = 0; i < 4; ++i) (&own_codes.x)[i] = needed ? load_shared<u32>(words + 4 * i) : 0;
        } else if constexpr (kCoding.is_nvfp4()) {  // a lane's 16 codes, and their scale
          const uint2 codes = load_shared<uint2>(at);
          const u32 scale = load_shared<unsigned char>(scales + keys / 128 * Buffer::kBlockScales + 4 * panel);
          own_codes = {codes.x, codes.y, scale};
        } else {
          own_codes = load_16(at);
        }
      });
      __syncwarp();
      for_each_panel([&](uint4 own_codes, int group, int panel) {
        const u32 keys = first + group * Buffer::kGroupBytes + panel * Buffer::kPanelBytes;
        UNROLL for (int half = 0; half < 2; ++half) {
          const u32 at = (target ^ 16 * half) + keys;
          if constexpr (kCoding.is_nvfp4()) {
            const uint4 wide = widen_nibbles_in_order((&own_codes.x)[half], widen<Format::e4m3>(own_codes.z * 0x101).x);
            store_16(at, {wide.x, wide.y}, {wide.z, wide.w});
          } else {
            const auto wide = [&](int i) {
              return widen_bytes<kCoding.codes, kValues ? kValueOperands : kKeyOperands>((&own_codes.x)[2 * half + i]);
            };
            store_16(at, wide(0), wide(1));
          }
        }
      });
    }
  }

  const Layer& layer_;
  Buffer& buffer_;
  KeyRing<Buffer>& ring_;
  Cursor<Buffer::kStages> cursor_;
  const int first_;  // this warp's first key of a block
  u32 needed_;       // with kLists, of the lane's box
  bool alone_;       // no other tile reads these keys
};

// For the `keys` or the `values` of a kernel's buffers, and its rings of the same names.
template <bool kValues, bool kReadOnce, bool kWholeBoxes, bool kFindsWidened = false, class Buffers, class Rings>
DEVICE auto producer_of(const Layer& layer, Buffers& buffers, Rings& rings, u32 warp) {
  const auto of = [&]<class Buffer>(Buffer& buffer, KeyRing<Buffer>& ring) {
    return Producer<Buffer, kReadOnce, kWholeBoxes || !kValues, kFindsWidened>(layer, buffer, ring, warp);
  };
  if constexpr (kValues) return of(buffers.values, rings.values);
  else return of(buffers.keys, rings.keys);
}
