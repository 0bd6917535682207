// What a hand-written host function passes to the runtime for one launch. It is C++17.
#ifndef TFF_LAUNCH_REQUEST_H_
#define TFF_LAUNCH_REQUEST_H_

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

// What a grid function sees: every argument by name, defaults included, and the tuned config.
class Meta {
 public:
  struct Item {
    std::string_view name;
    tvm::ffi::AnyView value;
  };

  Meta(const Item* items, size_t count) : items_(items), count_(count) {}

  const Item* begin() const { return items_; }
  const Item* end() const { return items_ + count_; }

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

// It owns nothing.
struct LaunchRequest {
  // Those with a name follow those whose name is empty.
  const Meta::Item* arguments = nullptr;
  size_t count = 0;
  GridSize grid;
  // If set, it is called in place of reading `grid`.
  GridSize (*compute_grid)(const void* context, const Meta& meta) = nullptr;
  const void* grid_context = nullptr;
  // By default, the tensors' device and its current stream.
  std::optional<int> device_id;
  std::optional<void*> stream;
};

}  // namespace tff

#endif  // TFF_LAUNCH_REQUEST_H_
