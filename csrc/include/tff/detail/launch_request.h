// What a host function in C++ passes to the torch bridge for one launch. Users' code includes this
// header, so it must compile as C++17.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/error.h>

#include <cstdint>
#include <optional>
#include <string_view>

namespace tff {

// How many programs a launch has on each axis.
struct GridSize {
  int64_t x = 1, y = 1, z = 1;
};

// What a grid function sees, like `meta` in Triton: every argument by name, defaults included, and
// the tuned config. It is valid only while the grid function runs.
class Meta {
 public:
  struct Item {
    std::string_view name;
    tvm::ffi::AnyView value;
  };

  Meta(const Item* items, size_t count) : items_(items), count_(count) {}

  const Item* begin() const { return items_; }
  const Item* end() const { return items_ + count_; }

  // Throws a KeyError for an unknown name, and a TypeError if the value is not a T.
  template <typename T = int64_t>
  T Get(std::string_view name) const {
    for (const Item& item : *this) {
      if (item.name == name) return item.value.cast<T>();
    }
    TVM_FFI_THROW(KeyError) << "a grid function asked for '" << name << "', which is no argument "
                            << "of the kernel and no part of its config.";
    __builtin_unreachable();
  }

 private:
  const Item* items_;
  size_t count_;
};

// Everything that a request points to is borrowed, and must live until the launch returns.
struct LaunchRequest {
  // The positional arguments, whose names are empty, and then the keyword arguments.
  const Meta::Item* arguments = nullptr;
  size_t count = 0;
  GridSize grid;
  // If this is set, it is called with `grid_context`, and `grid` is ignored.
  GridSize (*compute_grid)(const void* context, const Meta& meta) = nullptr;
  const void* grid_context = nullptr;
  // By default, the tensors' device and its current stream.
  std::optional<int> device_id;
  std::optional<void*> stream;
};

}  // namespace tff
