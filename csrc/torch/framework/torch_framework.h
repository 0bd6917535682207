#ifndef TFF_TORCH_TORCH_FRAMEWORK_H_
#define TFF_TORCH_TORCH_FRAMEWORK_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>
#include <c10/util/strides.h>
#include <tff/detail/small_vector.h>
#include <tff/framework.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tff {

namespace ffi = tvm::ffi;

// A Miss that outlives its call.
struct Declined {
  std::vector<int64_t> key;
  std::vector<int64_t> inputs;
  int64_t plan_id;
  std::string why;
};

// The dispatcher boxes a dtype, a layout and a memory format as an int.
enum class IntMeaning : char { kNumber, kDtype, kEnum };

// Lends one call of a launcher torch's allocator, stream and tensors.
class TorchFramework final : public Framework {
 public:
  // `is_watched` says that Python must see the call, as for a function mode.
  TorchFramework(const ffi::Function& runner, bool is_watched);
  explicit TorchFramework(const ffi::Function& runner);

  // Each adds the next argument. A list's items are added after it.
  void Add(const c10::IValue& argument, IntMeaning meaning = IntMeaning::kNumber);
  void AddTensor(const at::Tensor& tensor);
  void AddInt(int64_t value) { arguments_.push_back(value); }
  void AddText(std::string_view text);
  void AddList(size_t size) { arguments_.push_back(ListToken(size)); }
  void AddToken(int64_t word) { arguments_.push_back(Token(word)); }

  // Makes the arguments' device current for as long as the host lives, and runs their plan. If
  // there is none it gives false, and declined() is set unless no launcher could take the call.
  bool Call();
  bool was_served() const { return supported_ && !declined_; }
  const std::optional<Declined>& declined() const { return declined_; }

  // Each takes the next result. TakeList allocates nothing, and its items live in the host.
  c10::IValue TakeResult(const c10::Type& type);
  c10::ArrayRef<c10::IValue> TakeList();

  // For a call step, whose op may keep a tensor or use it on another stream.
  at::Tensor& Escape(int slot) {
    is_private_[slot] = false;
    return slots_[slot];
  }
  void FreeSpare() { spare_.reset(); }

  std::span<const int64_t> Context() override { return context_.span(); }
  Modes NamedModes() override;
  DLDevice Device() override { return device_; }
  bool OnlyAsking() override;
  void Decline(const Miss& miss) override;
  void* Stream(DLDevice device) override;
  ParallelFor ThreadPool() override;
  void ReserveSlots(int count) override;
  void Allocate(int slot, const Layout& layout) override;
  void View(int slot, int base, const Layout& layout, int64_t byte_offset) override;
  void TrackedView(int slot, int base, const Layout& layout, int64_t byte_offset) override;
  void MarkWritten(int slot) override;
  void Conform(int slot, const Layout& layout) override;
  void* Data(int slot) override;
  void Release(int slot) override;
  void ReturnTensor(int slot) override { results_.emplace_back(slots_[slot]); }
  void ReturnScalar(ffi::AnyView value) override;
  void GroupReturned(int count) override { list_sizes_.push_back(count); }

 private:
  const ffi::Function& runner_;
  bool supported_;
  c10::OptionalDeviceGuard device_guard_;
  std::optional<c10::Device> tensor_device_;
  std::optional<c10::Device> named_device_;
  DLDevice device_{kDLCPU, 0};
  c10::SmallVector<ffi::Any, 2> texts_;
  SmallVector<int64_t, 32> context_;
  SmallVector<ffi::AnyView, 32> arguments_;
  SmallVector<DLTensor, 12> tensors_;
  c10::SmallVector<at::Tensor, 16> slots_;
  // Whether only kernels have seen a slot's tensor. The last such one to be released is kept as
  // the spare, for the next allocation to reuse or free.
  c10::SmallVector<bool, 16> is_private_;
  at::Tensor spare_;
  c10::SmallVector<c10::IValue, 16> results_;
  SmallVector<int, 8> list_sizes_;
  size_t results_taken_ = 0;
  size_t lists_taken_ = 0;
  std::optional<Declined> declined_;
};

// Any other tensor (sparse, nested, lazily negated, a subclass) is more than its memory says.
bool IsPlain(const c10::TensorImpl& tensor);

inline bool HasTangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr &&
         tensor._fw_grad(/*level=*/0).defined();
}

// Whether a dispatch mode, a transform or a tracer is on.
inline bool HasDispatchModes() {
  constexpr c10::DispatchKeySet kNoModes(
      {c10::DispatchKey::BackendSelect, c10::DispatchKey::ADInplaceOrView});
  return !kNoModes.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

// Whether a Triton launch hook may be set, which only launches from Python reach.
bool HasLaunchHooks();

// One for each argument.
std::vector<IntMeaning> IntMeanings(const c10::FunctionSchema& schema);

template <typename Visit>
void ForEachTensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) ForEachTensor(item, visit);
  }
}

at::ScalarType ToScalarType(DLDataType dtype);
std::optional<DLDataType> ToDlType(at::ScalarType dtype);
c10::Device ToTorchDevice(DLDevice device);
DLDevice ToDlDevice(c10::Device device);

inline const c10::impl::DeviceGuardImplInterface& CudaGuards() {
  return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
}

void OnTorchThreads(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                    void* context);

// Torch's current one, or null for the CPU.
void* TorchStream(DLDevice device);

// `current_gpu` is the current device, if that is known and CUDA is initialised.
at::Tensor NewTensor(const Layout& layout, std::optional<c10::Device> current_gpu);

// None, a bool, an int or a float.
c10::IValue ToIValue(ffi::AnyView scalar);

}  // namespace tff

#endif  // TFF_TORCH_TORCH_HOST_H_
