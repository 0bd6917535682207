// A vector for the warm path, which must not allocate. It is not thread-safe, and throws
// std::bad_alloc if it cannot grow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>
#include <type_traits>

namespace tff {

// A vector of plain values that touches the heap only beyond `kInline` elements.
template <typename T, size_t kInline>
class SmallVector {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  SmallVector() {}
  explicit SmallVector(size_t size) { resize(size); }
  SmallVector(const SmallVector&) = delete;
  SmallVector& operator=(const SmallVector&) = delete;
  ~SmallVector() {
    if (capacity_ != kInline) std::free(data_);
  }

  // New elements are left uninitialised.
  void resize(size_t size) {
    if (size > capacity_) Grow(size);
    size_ = size;
  }
  // Appends `count` uninitialised elements, and returns the first.
  T* extend(size_t count) {
    resize(size_ + count);
    return data_ + size_ - count;
  }
  // Out of line, this would reload a value that the caller has just stored in parts, which stalls.
  [[gnu::always_inline]] void push_back(const T& value) {
    if (size_ == capacity_) Grow(size_ + 1);
    new (data_ + size_++) T(value);
  }

  size_t size() const { return size_; }
  T* data() { return data_; }
  T& operator[](size_t index) { return data_[index]; }
  T& back() { return data_[size_ - 1]; }
  std::span<const T> span() const { return {data_, size_}; }

 private:
  [[gnu::noinline]] void Grow(size_t needed) {
    void* grown = std::malloc(2 * needed * sizeof(T));
    if (grown == nullptr) throw std::bad_alloc();
    std::memcpy(grown, data_, size_ * sizeof(T));
    if (capacity_ != kInline) std::free(data_);
    data_ = static_cast<T*>(grown);
    capacity_ = 2 * needed;
  }

  alignas(T) std::byte inline_[kInline * sizeof(T)];
  T* data_ = reinterpret_cast<T*>(inline_);
  // Not size_t, which a store of an int64_t element might alias, forcing a reload on every push.
  uint32_t size_ = 0;
  uint32_t capacity_ = kInline;
};

}  // namespace tff
