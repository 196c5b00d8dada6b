#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace pagefold {

// Throws the error that becomes a ValueError. Messages name the argument, its value and the remedy.
template <class... Words>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Words... words) {
  const auto text = []<class Word>(Word word) -> std::string {
    if constexpr (std::is_floating_point_v<Word>) {
      char digits[32];
      std::snprintf(digits, sizeof digits, "%g", word);
      return digits;
    } else if constexpr (std::is_integral_v<Word>) {
      return std::to_string(word);
    } else {
      return word;
    }
  };
  throw std::invalid_argument((text(words) + ...));
}

}  // namespace pagefold
