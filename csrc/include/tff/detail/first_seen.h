// Detects repeated addresses. A FirstSeen is used by one thread, and never reads what they point
// to.
#pragma once

#include <tff/detail/small_vector.h>

#include <bit>
#include <vector>

namespace tff {

// Finds the repeats in a sequence of addresses, in constant time for each. A call uses it to tell
// which of its arguments are the same tensor.
class FirstSeen {
 public:
  // Appends `address`, and returns the position at which it first appeared.
  size_t Add(const void* address) {
    const size_t position = addresses_.size();
    addresses_.push_back(address);
    if (position >= kSearchedInTurn) [[unlikely]]
      return AddAmongMany(position);
    size_t first = 0;
    while (addresses_[first] != address) ++first;
    return first;
  }

 private:
  static constexpr size_t kSearchedInTurn = 16;
  static constexpr uint32_t kEmpty = UINT32_MAX;

  [[gnu::noinline]] size_t AddAmongMany(size_t position) {
    // The table stays at most a quarter full, so that a probe seldom meets another address.
    if (4 * position >= table_.size()) {
      table_.assign(std::bit_ceil(16 * position), kEmpty);
      for (size_t earlier = 0; earlier < position; ++earlier) Insert(earlier);
    }
    return Insert(position);
  }

  size_t Insert(size_t position) {
    const void* address = addresses_[position];
    size_t index = reinterpret_cast<uintptr_t>(address) * 0x9e3779b97f4a7c15 >> 40;
    for (;; ++index) {
      uint32_t& first = table_[index & (table_.size() - 1)];
      if (first == kEmpty) first = static_cast<uint32_t>(position);
      if (addresses_[first] == address) return first;
    }
  }

  SmallVector<const void*, kSearchedInTurn> addresses_;
  // An open-addressed hash table of positions in `addresses_`.
  std::vector<uint32_t> table_;
};

}  // namespace tff
