// PyTorch's part in capturing a plan's library calls: see CaptureServices in tff/framework.h.
#include <ATen/Context.h>
#include <tff/detail/table.h>
#include <tvm/ffi/reflection/registry.h>

#include "framework/torch_framework.h"

namespace tff {
namespace {

// `run_in_arena` of torch_triton_ffi/runtime/arenas.py. Torch's private memory pools can be reached
// without CUDA's headers only from Python, so a process that has no Python captures nothing.
struct ArenaProvider {
  DLDeviceType device_type;
  ffi::Function run_in_arena;
};
// A provider is never freed, because another thread may be using it.
std::atomic<const ArenaProvider*> arena_provider = nullptr;

}  // namespace

CaptureServices* TorchFramework::Capturing() {
  const ArenaProvider* const provider = arena_provider;
  return provider != nullptr && provider->device_type == device_.device_type ? this : nullptr;
}

std::optional<Layout> TorchFramework::LayoutOf(int slot) {
  const c10::TensorImpl& tensor = *slots_[slot].unsafeGetTensorImpl();
  if (!slots_[slot].defined() || !IsPlain(tensor)) return std::nullopt;
  const std::optional<DLDataType> dtype = ToDlType(slots_[slot].scalar_type());
  if (!dtype) return std::nullopt;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  return Layout{*dtype,
                ToDlDevice(tensor.device()),
                {sizes.data(), sizes.size()},
                {strides.data(), strides.size()}};
}

std::function<bool()> TorchFramework::WatchMemory(int slot) {
  return [storage = slots_[slot].storage().getWeakStorageImpl()] { return !storage.expired(); };
}

int64_t HashOfLibrarySettings() {
  at::Context& context = at::globalContext();
  SmallVector<int64_t, 32> words;
  const auto append = [&](auto... values) { (words.push_back(static_cast<int64_t>(values)), ...); };
  append(context.blasPreferredBackend(), context.allowFP16ReductionCuBLAS(),
         context.allowBF16ReductionCuBLAS(), context._SMCarveout_EXPERIMENTAL().value_or(-1),
         context.userEnabledCuDNN(), context.benchmarkCuDNN(), context.benchmarkLimitCuDNN(),
         context.deterministicCuDNN(), context.userEnabledOverrideableSDP(),
         context.userEnabledFlashSDP(), context.userEnabledFA3SDP(),
         context.userEnabledMemEfficientSDP(), context.userEnabledMathSDP(),
         context.userEnabledCuDNNSDP(), context.allowFP16BF16ReductionMathSDP());
  for (at::SDPBackend backend : context.sDPPriorityOrder()) append(backend);
  return static_cast<int64_t>(HashWords(words.span()));
}

ffi::Any TorchFramework::InArena(int64_t stream_id, bool uses_cublas,
                                 const std::function<void(Framework&)>& capture) {
  const auto body = ffi::Function::FromTyped([&] {
    TorchFramework in_arena(runner_, /*is_watched=*/false);
    in_arena.device_ = device_;
    in_arena.slots_ = slots_;
    in_arena.is_private_.resize(slots_.size());
    capture(in_arena);
  });
  return arena_provider.load()->run_in_arena(device_.device_id, stream_id, uses_cublas, body);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def(
      "tff.torch.provide_arenas", [](std::string device_type, ffi::Function run_in_arena) {
        arena_provider = new ArenaProvider{device_type == "cuda" ? kDLCUDA : kDLCPU, run_in_arena};
      });
}

}  // namespace tff
