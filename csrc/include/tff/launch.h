// The typed API for host functions that tff.wrap compiles. A launch puts its arguments on the
// stack. Any thread may launch, without the GIL. Failures are C++ exceptions: let them propagate,
// and they reach the Python caller.
//
//   tff::Tensor Scale(tff::TensorView x, double factor) {
//     tff::Tensor out = tff::EmptyLike(x);
//     TFF_KERNEL(scale_kernel).Launch({tff::CeilDiv(x.numel(), 1024)}, x, out, factor, x.numel(),
//                                     tff::Named("BLOCK", 1024));
//     return out;
//   }
//   TFF_HOST(Scale);
#pragma once

#include <tff/detail/launch_request.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/reflection/registry.h>

#include <initializer_list>
#include <string>
#include <type_traits>

// One of the kernels that tff.wrap was given, by its name in Python.
#define TFF_KERNEL(name) tff_kernel_##name

// Registers `function` as the host function, which the Python stub then calls.
#define TFF_HOST(function)                                                              \
  TVM_FFI_STATIC_INIT_BLOCK() { ::tff::detail::RegisterHost(TFF_HOST_NAME, function); } \
  static_assert(true)

namespace tff {

using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

namespace detail {

// Set when the library is loaded, and never freed: Python may be gone before static destructors.
struct Bindings {
  tvm::ffi::Function allocate;
  tvm::ffi::Function* kernels;
};
[[gnu::visibility("hidden")]] inline const Bindings* bindings = nullptr;

inline const Bindings& Bound() {
  if (bindings == nullptr) {
    TVM_FFI_THROW(RuntimeError)
        << "cannot launch a kernel or allocate a tensor before tff.wrap has "
        << "loaded this library. Move the call out of its static constructor.";
  }
  return *bindings;
}

template <typename T>
constexpr bool kCannotOwn = std::is_arithmetic_v<T> || std::is_same_v<T, TensorView> ||
                            std::is_same_v<T, DLDataType> || std::is_same_v<T, DLDevice> ||
                            std::is_same_v<T, tvm::ffi::String> || std::is_same_v<T, std::string>;
template <typename T>
constexpr bool kCannotOwn<tvm::ffi::Optional<T>> = kCannotOwn<T>;

// Whether a function's parameter types cannot keep a tensor after the call. Such a function is
// passed borrowed DLTensors, which saves an allocation for each.
template <typename Function>
constexpr bool kOnlyBorrows = false;
template <typename Result, typename... Args>
constexpr bool kOnlyBorrows<Result (*)(Args...)> = (kCannotOwn<std::decay_t<Args>> && ...);

template <typename Function>
void RegisterHost(const char* name, Function function) {
  tvm::ffi::reflection::GlobalDef().def(name, function);
  if constexpr (kOnlyBorrows<Function>) {
    const auto find = [](const char* one) { return tvm::ffi::Function::GetGlobalRequired(one); };
    find("tff.torch.note_borrower")(find(name));
  }
}

}  // namespace detail

constexpr int64_t CeilDiv(int64_t count, int64_t block) { return (count + block - 1) / block; }

constexpr int64_t NextPowerOf2(int64_t count) {
  return count <= 1 ? count : int64_t{2} << (63 - __builtin_clzll(count - 1));
}

// Allocates an uninitialised contiguous tensor with torch's allocator.
inline Tensor Empty(tvm::ffi::ShapeView shape, DLDataType dtype, DLDevice device) {
  DLTensor prototype{nullptr,
                     device,
                     static_cast<int32_t>(shape.size()),
                     dtype,
                     const_cast<int64_t*>(shape.data()),
                     nullptr,
                     0};
  return detail::Bound().allocate(&prototype).cast<Tensor>();
}

inline Tensor Empty(std::initializer_list<int64_t> shape, DLDataType dtype, DLDevice device) {
  return Empty(tvm::ffi::ShapeView(shape.begin(), shape.size()), dtype, device);
}

// The result is contiguous, whatever the strides of `like`.
inline Tensor EmptyLike(TensorView like) {
  return Empty(like.shape(), like.dtype(), like.device());
}

// A keyword argument or a launch option. It borrows `value`, so write it inside the launch.
template <typename T>
Meta::Item Named(std::string_view name, const T& value) {
  return {name, tvm::ffi::AnyView(value)};
}

// A cheap handle to a Triton kernel. Get one from TFF_KERNEL.
class TritonKernel {
 public:
  explicit constexpr TritonKernel(int index) : index_(index) {}

  // Returns a handle that launches on `stream` instead of the current stream.
  TritonKernel On(void* stream) const {
    TritonKernel moved = *this;
    moved.stream_ = stream;
    return moved;
  }

  // Each argument is a tensor, a number, a bool, a string, a DLDataType or nullptr.
  template <typename... Args>
  void Launch(GridSize grid, const Args&... arguments) const {
    LaunchRequest request;
    request.grid = grid;
    Send(request, arguments...);
  }

  // The same with a grid function: `grid(meta)` takes a Meta and returns a GridSize.
  template <typename Grid, typename... Args,
            typename = std::enable_if_t<std::is_invocable_r_v<GridSize, Grid, const Meta&>>>
  void Launch(const Grid& grid, const Args&... arguments) const {
    const auto compute = [&](const Meta& meta) -> GridSize { return grid(meta); };
    LaunchRequest request;
    request.grid_context = &compute;
    request.compute_grid = [](const void* context, const Meta& meta) {
      return (*static_cast<const decltype(compute)*>(context))(meta);
    };
    Send(request, arguments...);
  }

  void Submit(LaunchRequest& request) const {
    detail::Bound().kernels[index_](static_cast<void*>(&request));
  }

 private:
  static Meta::Item ItemOf(const Meta::Item& named) { return named; }
  template <typename T>
  static Meta::Item ItemOf(const T& value) {
    return Named({}, value);
  }

  template <typename... Args>
  void Send(LaunchRequest& request, const Args&... arguments) const {
    const Meta::Item items[sizeof...(Args) + 1] = {ItemOf(arguments)...};
    request.arguments = items;
    request.count = sizeof...(Args);
    request.stream = stream_;
    Submit(request);
  }

  int index_;
  std::optional<void*> stream_;
};

}  // namespace tff
