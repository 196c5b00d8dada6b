// Where a token stands in its request.
#pragma once

#include <algorithm>
#include <optional>

#include "errors.h"
#include "views.h"

namespace pagefold {

struct Token {
  int64_t request, position, cached, seq_len;
};

// Checks each value as it reads it.
class Tokens {
 public:
  // Without `requests` the offsets are searched. They are then checked whole: they start at 0 unless `rebased`, and
  // hold at most `room` tokens.
  Tokens(const Vector& offsets, const Vector& seq_lens, const Vector& requests, int64_t room = 0, bool rebased = false)
      : offsets_(offsets), seq_lens_(seq_lens), requests_(requests), count_(std::min(seq_lens.size, offsets.size - 1)) {
    if (requests) return;
    base_ = offsets[0];
    if (base_ < 0 || (base_ && !rebased)) refuse(offsets.name(), "[0] is ", base_, ": start the offsets at 0");
    for (int64_t request = 0; request < count_; ++request) query_len(request);
    if (end() > room) refuse(offsets.name(), " holds ", end(), " tokens but the call has ", room, ": pass them all");
  }

  int64_t end() const { return offsets_[count_] - base_; }

  int64_t query_len(int64_t request) const {
    const int64_t start = offsets_[request], stop = offsets_[request + 1];
    if (start < 0 || stop < start || stop > kMaxLength) {
      refuse(offsets_.name(), "[", request + 1, "] is ", stop, ", after ", start,
             ": pass the running sum of the query lengths");
    }
    return stop - start;
  }

  int64_t seq_len(int64_t request) const {
    const int64_t length = seq_lens_[request];
    if (length < 0 || length > kMaxLength) {
      refuse(seq_lens_.name(), "[", request, "] is ", length, ": pass a length from 0 to ", kMaxLength);
    }
    return length;
  }

  // Nothing for a token past the last request. `near` is a request to try before searching.
  PAGEFOLD_INLINE std::optional<Token> locate(int64_t token, int64_t near = 0) const {
    int64_t request = near;
    if (requests_) {
      request = requests_[token];
      if (request < 0 || request >= count_ || !holds(request, token)) {
        if (token >= end()) return {};
        refuse(requests_.name(), "[", token, "] is ", request, ": name the request that ", offsets_.name(),
               " gives the token");
      }
    } else if (token >= end()) {
      return {};
    } else if (!holds(request, token)) {
      request = search(token);
    }
    const int64_t length = seq_len(request), cached = length - query_len(request);
    return Token{request, cached + token + base_ - offsets_[request], cached, length};
  }

 private:
  bool holds(int64_t request, int64_t token) const {
    return offsets_[request] <= token + base_ && token + base_ < offsets_[request + 1];
  }

  int64_t search(int64_t token) const {
    int64_t low = 0;
    for (int64_t high = count_; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (offsets_[middle] <= token + base_ ? low : high) = middle;
    }
    return low;
  }

  Vector offsets_, seq_lens_, requests_;
  int64_t count_, base_ = 0;
};

// 0 if the vector is none.
inline int64_t count_at(const Vector& counts, int64_t index) {
  if (!counts) return 0;
  if (index >= counts.size) refuse(counts.name(), " has ", counts.size, " entries: pass at least ", index + 1);
  const int64_t count = counts[index];
  if (count < 0 || count > kMaxLength) refuse(counts.name(), "[", index, "] is ", count, ": pass 0 to ", kMaxLength);
  return count;
}

// The page in a column of a request's row, which must be from 0 to `last_page`.
inline int64_t page_at(const Matrix& table, int64_t request, int64_t column, int64_t last_page) {
  if (request >= table.rows || column >= table.columns()) {
    refuse(table.name(), " has shape [", table.rows, ", ", table.columns(), "] but entry [", request, ", ", column,
           "] is needed: pass a table that covers every request's length");
  }
  const int64_t page = table.row(request)[column];
  if (page < 0 || page > last_page) {
    refuse(table.name(), "[", request, ", ", column, "] is ", page, ": name a page from 0 to ", last_page,
           " wherever a key is seen");
  }
  return page;
}

}  // namespace pagefold
