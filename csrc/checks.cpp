#include "checks.h"

#include <limits>

#include "errors.h"
#include "rows.h"
#include "selected.h"

namespace pagefold {
namespace {

constexpr int64_t kMaxRaggedKeys = std::numeric_limits<int32_t>::max();

void check_offsets(const Step& step) {
  int64_t previous = step.query_offsets.integer(0);
  if (previous != 0) refuse("query_offsets[0] is ", previous, ": start the offsets at 0");
  for (int64_t index = 1; index <= step.requests; ++index) {
    const int64_t offset = step.query_offsets.integer(index);
    if (offset < previous) {
      refuse("query_offsets[", index, "] is ", offset, ", below the ", previous,
             " before it: pass the running sum of the query lengths");
    }
    previous = offset;
  }
  if (previous > step.tokens) {
    refuse("query_offsets[", step.requests, "] is ", previous, " but the plan holds ", step.tokens,
           " tokens: plan with a q that has a row for every token");
  }
}

void check_key_offsets(const Step& step) {
  for (int64_t index = 0, previous = 0; index <= step.requests; ++index) {
    const int64_t offset = step.key_offsets.integer(index);
    if (offset < previous || offset > kMaxRaggedKeys) {
      refuse("key_offsets[", index, "] is ", offset, ": pass ", previous, " to ", kMaxRaggedKeys);
    }
    previous = offset;
  }
}

void check_lengths(const Step& step) {
  int64_t total = 0;
  for (int64_t request = 0; request < step.requests; ++request) {
    const int64_t length = key_count(step, request);
    if (length < 0 || length > kMaxLength) {
      refuse("seq_lens[", request, "] is ", length, ": pass a length from 0 to ", kMaxLength);
    }
    const int64_t held = local_key(step, length);
    if (step.page_size && held && (held - 1) / step.page_size >= step.table_width) {
      refuse("seq_lens[", request, "] is ", length, " but page_table has ", step.table_width, " columns for pages of ",
             step.page_size, step.shard.world > 1 ? ", too few for its shard" : "",
             ": widen the table, or correct the length");
    }
    total += length;
    if (!step.page_size && total > kMaxRaggedKeys) {
      refuse("seq_lens[", request, "] is ", length, ", which brings a ragged batch to ", total, " keys: pass at most ",
             kMaxRaggedKeys, " at a time");
    }
  }
}

void check_first_key(const Step& step, int64_t request) {
  const int64_t key = step.first_key.integer(request);
  if (key < 0) refuse("first_key[", request, "] is ", key, ": pass at least 0, which hides no key");
}

void check_sink_tokens(const Step& step, int64_t request) {
  const int64_t count = step.sink_tokens.integer(request);
  if (count < 0) refuse("sink_tokens[", request, "] is ", count, ": pass at least 0, which keeps no key");
}

void check_spans(const Step& step, int64_t request) {
  for (int64_t span = 0; span < step.span_count; ++span) {
    const int64_t start = step.spans.integer(request, span, 0), end = step.spans.integer(request, span, 1);
    if (start > end || (start < 0 && start != end)) {
      refuse("spans[", request, ", ", span, "] is (", start, ", ", end,
             "): pass 0 <= start <= end, or start == end for padding");
    }
  }
}

void check_pages(const Reads& reads, int64_t request, Range keys, Extent cache) {
  const int64_t first = keys.begin / cache.page_size, last = (keys.end - 1) / cache.page_size;
  // Other threads wait for this check, which is long with pages of 1. So a plan's own table is tried in vectors first.
  if (reads.page_table.item_size == 8 && reads.page_table.strides[1] == 1) {
    const auto* const pages = reinterpret_cast<const std::uint64_t*>(reads.page_table.address(request));
    std::uint64_t signs = 0;
    for (int64_t column = first; column <= last; ++column) signs |= pages[column] | (cache.pages - 1 - pages[column]);
    if (signs >> 63 == 0) return;
  }
  for (int64_t column = first; column <= last; ++column) {
    const int64_t page = reads.page_table.integer(request, column);
    if (page < 0 || page >= cache.pages) {
      refuse("page_table[", request, ", ", column, "] is ", page, " but the cache has ", cache.pages,
             " pages: name one of them wherever a key is seen");
    }
  }
}

void check_ragged(const Row& row, Range keys, Extent cache) {
  const int64_t end = int64_t{row.key_offset} + keys.end;
  if (end > cache.page_size) {
    refuse("seq_lens[", row.request, "] takes the keys up to row ", end, " but the ragged cache has ", cache.page_size,
           " rows: correct the lengths, or pass the whole cache");
  }
}

}  // namespace

void check_tree(const Step& step, int64_t request) {
  const int64_t query_len = step.query_offsets.integer(request + 1) - step.query_offsets.integer(request);
  const int64_t length = step.seq_lens.integer(request);
  if (!length || !query_len) return;
  const int64_t first = step.tree_offsets.integer(request), end = step.tree_offsets.integer(request + 1);
  if (first < 0 || end < first || end > kMaxLength) {
    refuse("tree_offsets[", request + 1, "] is ", end, ", after ", first, ": pass the running sum of the trees' sizes");
  }
  if (end > step.tree_tokens) {
    refuse("tree has ", step.tree_tokens, " words but those of request ", request, " end at ", end,
           ": pass a word for every token");
  }
  const int64_t count = tree_size(step, request);
  for (int64_t token = first; token < end && !count; ++token) {
    if (const int64_t word = step.tree.integer(token)) {
      refuse("tree[", token, "] is ", word, " but request ", request,
             " begins with 0: pass 0 throughout an ordinary request, or set each token's own bit");
    }
  }
  if (count > kMaxTreeTokens) {
    refuse("tree gives request ", request, " a tree of ", count, " tokens: pass at most ", kMaxTreeTokens,
           ", or 0 throughout an ordinary request");
  }
  if (count > length) {
    refuse("tree gives request ", request, " a tree of ", count, " tokens but seq_lens[", request, "] is ", length,
           ": count them in seq_lens");
  }
  if (count && count < query_len) {
    refuse("tree_offsets gives request ", request, " a tree of ", count, " tokens but it has ", query_len,
           " new ones: count the earlier levels and the new tokens");
  }
  for (int64_t index = 0; index < count; ++index) {
    const int64_t word = step.tree.integer(first + index);
    const auto bits = static_cast<std::uint64_t>(word);
    if (!(bits >> index & 1)) {
      refuse("tree[", first + index, "] is ", word, ": set bit ", index, ", since a token sees itself");
    }
    if (bits >> (count - 1) > 1) {
      refuse("tree[", first + index, "] is ", word, " but request ", request, " has a tree of ", count,
             " tokens: clear the bits from ", count, " on");
    }
  }
}

void check_step(const Step& step) {
  check_offsets(step);
  if (step.key_offsets) check_key_offsets(step);
  check_lengths(step);
  for (int64_t request = 0; request < step.requests; ++request) {
    if (step.first_key) check_first_key(step, request);
    if (step.spans) check_spans(step, request);
    if (step.tree) check_tree(step, request);
    if (step.sink_tokens) check_sink_tokens(step, request);
  }
}

void check_reads(const Reads& reads, Extent cache) {
  int64_t token = 0;
  for (; token < reads.planned_tokens && reads.rows[token].request >= 0; token += reads.rows[token].query_len) {
    const Row& row = reads.rows[token];
    for (const Range keys : keys_seen(reads.rows + token, row.query_len)) {
      if (keys.empty()) continue;
      reads.page_table ? check_pages(reads, row.request, keys, cache) : check_ragged(row, keys, cache);
    }
  }
  if (token > reads.tokens) {
    refuse("q has ", reads.tokens, " rows but the plan's query_offsets end at ", token, ": pass a row for every token");
  }
}

void check_blocks(const Reads& reads, const KeyBlocks& blocks) {
  for (int64_t token = 0; token < reads.tokens && reads.rows[token].request >= 0; ++token) {
    for (int64_t list = 0; list < blocks.lists; ++list) {
      for (int64_t column = 0; column < blocks.width; ++column) {
        if (const int64_t id = blocks.ids.integer(token, list, column); id < -1) {
          refuse("blocks.ids[", token, ", ", list, ", ", column, "] is ", id,
                 ": name a block, or pass -1 to skip the column");
        }
      }
    }
  }
}

// `skipping` says what a slot of -1 is for.
static void check_slots(const Slots& slots, Extent cache, const char* skipping) {
  const int64_t capacity = cache.pages * cache.page_size;
  for (int64_t token = 0; token < slots.tokens; ++token) {
    const int64_t slot = slots.values.integer(token);
    if (slot < -1 || slot >= capacity) {
      refuse("slots[", token, "] is ", slot, " but the cache has ", capacity,
             " slots: name one of them, or pass -1 ", skipping);
    }
  }
}

void check_slots(const Slots& slots, Extent cache) { check_slots(slots, cache, "to write nothing"); }
void check_read_slots(const Slots& slots, Extent cache) { check_slots(slots, cache, "for zeros"); }

void check_positions(const Rotation& rotation, const Slots& slots) {
  for (int64_t token = 0; token < slots.tokens; ++token) {
    const int64_t position = rotation.positions.integer(token);
    if ((position < 0 || position >= rotation.max_position) && (rotation.q || slots.values.integer(token) != -1)) {
      refuse("rotary.positions[", token, "] is ", position, " but cos_sin has ", rotation.max_position,
             " rows: name one of them, such as 0 for padding");
    }
  }
}

void check_pairs(const Pairs& pairs) {
  for (int64_t index = 0; index < pairs.count; ++index) {
    const int64_t source = pairs.source.integer(index), target = pairs.target.integer(index);
    if (source == -1 || target == -1) continue;
    const auto check = [&](const char* name, int64_t slot) {
      if (slot >= 0 && slot < pairs.capacity) return;
      refuse(name, "[", index, "] is ", slot, " but the smallest cache has ", pairs.capacity,
             " slots: name one of them, or pass -1 to skip the pair");
    };
    check("source", source), check("target", target);
  }
}

void check_source(const Selection& source, int64_t index, int64_t tokens) {
  const Extent cache = source.pool.extent;
  if (source.planned) return check_reads(source.reads, cache);
  const int64_t capacity = cache.pages * cache.page_size;
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t length = column_count(source, token);
    if (length < 0 || length > source.width) {
      refuse("selections[", index, "].lens[", token, "] is ", length, " but slots has ", source.width,
             " columns: pass a length from 0 to that");
    }
    for (int64_t column = 0; column < length && !source.lenient; ++column) {
      const int64_t slot = source.slots.integer(token, column);
      if (slot < -1 || slot >= capacity) {
        refuse("selections[", index, "].slots[", token, ", ", column, "] is ", slot, " but the cache has ", capacity,
               " slots: name one of them, or pass -1 to skip the column");
      }
    }
  }
}

}  // namespace pagefold
