// The header that tff.wrap includes before a user's source. It holds the function behind the
// `<KERNEL>_STUB` macros, and `tff_initialize`, which Python calls once after loading the library.
#pragma once

#include <tff/launch.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/string.h>

#include <vector>

namespace tff::detail {

using GridTuple = tvm::ffi::Tuple<int64_t, int64_t, int64_t>;
using Keywords = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;

inline GridSize ReadGrid(tvm::ffi::AnyView extents) {
  const auto tuple = extents.try_cast<GridTuple>();
  if (!tuple) {
    TVM_FFI_THROW(TypeError) << "expected a grid of three integers, but got "
                             << extents.GetTypeKey() << ". Use a tvm::ffi::Tuple of three.";
  }
  return {tuple->get<0>(), tuple->get<1>(), tuple->get<2>()};
}

inline GridSize CallGridFunction(const void* function, const Meta& meta) {
  std::vector<std::pair<tvm::ffi::String, tvm::ffi::Any>> items;
  items.reserve(meta.end() - meta.begin());
  for (const auto& [name, value] : meta)
    items.emplace_back(tvm::ffi::String(name.data(), name.size()), value);
  const Keywords by_name(items.begin(), items.end());
  return ReadGrid((*static_cast<const tvm::ffi::Function*>(function))(by_name));
}

inline void LaunchStub(const TritonKernel& kernel, tvm::ffi::AnyView grid, int device_id,
                       void* stream, const tvm::ffi::Array<tvm::ffi::Any>& args,
                       const Keywords& kwargs) {
  std::vector<Meta::Item> items;
  items.reserve(args.size() + kwargs.size());
  for (const tvm::ffi::Any& value : args) items.push_back({{}, value});
  // A short string lives inside its handle, so the names are kept here.
  std::vector<tvm::ffi::String> names;
  names.reserve(kwargs.size());
  for (const auto& [name, value] : kwargs) {
    const tvm::ffi::String& kept = names.emplace_back(name);
    items.push_back({{kept.data(), kept.size()}, value});
  }
  LaunchRequest request{items.data(), items.size(), {}, nullptr, nullptr, device_id, stream};
  const auto function = grid.as<tvm::ffi::Function>();
  if (function) {
    request.compute_grid = CallGridFunction;
    request.grid_context = &*function;
  } else {
    request.grid = ReadGrid(grid);
  }
  kernel.Submit(request);
}

[[gnu::visibility("hidden")]] inline std::vector<void (*)()>& InitBlocks() {
  static std::vector<void (*)()> blocks;
  return blocks;
}

static void Initialize(tvm::ffi::Function allocate, tvm::ffi::Array<tvm::ffi::Function> kernels) {
  auto* functions = new tvm::ffi::Function[kernels.size()];
  for (size_t i = 0; i < kernels.size(); ++i) functions[i] = kernels[i];
  bindings = new Bindings{allocate, functions};
  for (void (*block)() : InitBlocks()) block();
}

}  // namespace tff::detail

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tff_initialize, tff::detail::Initialize)

// An exception in a static constructor would end the process. So the user's init blocks are only
// listed at load time, and Initialize runs them, where an exception can reach Python.
#undef TVM_FFI_STATIC_INIT_BLOCK
#define TVM_FFI_STATIC_INIT_BLOCK() TFF_INIT_BLOCK(TVM_FFI_STR_CONCAT(tff_init_, __COUNTER__))
#define TFF_INIT_BLOCK(name)                                             \
  static void name();                                                    \
  [[maybe_unused]] static const bool TVM_FFI_STR_CONCAT(name, _listed) = \
      (::tff::detail::InitBlocks().push_back(name), true);               \
  static void name()
