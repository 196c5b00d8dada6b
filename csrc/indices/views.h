// The `Vector` and `Matrix` of `_contract/index_calls.py`: index tensors that know their sizes and their names.
#pragma once

#include <limits>
#include <string>

#include "arguments.h"

namespace pagefold {

constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

// None if `item_size` is 0, and bool if it is 1.
struct Vector {
  std::byte* data;
  int64_t item_size, stride, size, label;

  explicit operator bool() const { return item_size != 0; }

  int64_t operator[](int64_t index) const {
    if (item_size == 4) return reinterpret_cast<const int32_t*>(data)[index * stride];
    if (item_size == 8) return reinterpret_cast<const int64_t*>(data)[index * stride];
    return static_cast<int64_t>(data[index * stride]);
  }

  void store(int64_t index, int64_t value) const {
    if (item_size == 4) reinterpret_cast<int32_t*>(data)[index * stride] = static_cast<int32_t>(value);
    if (item_size == 8) reinterpret_cast<int64_t*>(data)[index * stride] = value;
    if (item_size == 1) data[index * stride] = static_cast<std::byte>(value);
  }

  bool is_plain() const { return item_size == 4 && stride == 1; }
  int32_t* plain() const { return reinterpret_cast<int32_t*>(data); }
  View<1> view() const { return {data, item_size, {stride}}; }

  // For messages. The caller puts its own name for the tensor in its place.
  std::string name() const { return '{' + std::to_string(label) + '}'; }
};

struct Matrix {
  Vector first;
  int64_t row_stride, rows;

  explicit operator bool() const { return bool(first); }
  int64_t columns() const { return first.size; }

  Vector row(int64_t index) const {
    return {first.data + index * row_stride * first.item_size, first.item_size, first.stride, first.size, first.label};
  }

  View<2> view() const { return {first.data, first.item_size, {row_stride, first.stride}}; }
  std::string name() const { return first.name(); }
};

}  // namespace pagefold
