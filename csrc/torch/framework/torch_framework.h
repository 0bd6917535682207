#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>
#include <c10/util/strides.h>
#include <tff/detail/small_vector.h>
#include <tff/framework.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <memory>
#include <optional>
#include <string_view>

namespace tff {

namespace ffi = tvm::ffi;

// What a boxed int stands for. The dispatcher boxes dtypes, layouts and memory formats as ints.
enum class IntMeaning : char { kNumber, kDtype, kEnum };

// Whether something on this thread observes ops, as torch's profiler does.
bool IsProfiling();

// A hash of the global settings by which torch chooses among libraries and their kernels. The
// settings in AmbientState are left out, because every plan's key has them.
int64_t HashOfLibrarySettings();

// Makes one call of a plan runner, and lends it torch's allocator, stream and tensors.
//
// A caller adds the arguments, runs Call, and then takes either the results or the miss.
class TorchFramework final : public Framework, public CaptureServices {
 public:
  // `is_watched` says that Python must see the call, as for a function mode.
  TorchFramework(const ffi::Function& runner, bool is_watched);
  explicit TorchFramework(const ffi::Function& runner);

  // Returns the framework that a plan passes as the first operand of a call step.
  static TorchFramework& From(ffi::AnyView operand) {
    return *static_cast<TorchFramework*>(static_cast<Framework*>(operand.cast<void*>()));
  }

  // Each of these adds the next argument. A list's items are added after it.
  void Add(const c10::IValue& argument, IntMeaning meaning = IntMeaning::kNumber);
  void AddTensor(const at::Tensor& tensor);
  void AddInt(int64_t value) { arguments_.push_back(value); }
  void AddText(std::string_view text);
  void AddList(size_t size) { arguments_.push_back(ListToken(size)); }
  void AddToken(int64_t word) { arguments_.push_back(Token(word)); }
  // Adds a fact about the call, other than an argument, that a plan may depend on.
  void AddContext(int64_t word) { context_.push_back(word); }
  // Adds an op's arguments, which are the last values on `stack`, one for each of `meanings`.
  void AddAll(c10::ArrayRef<c10::IValue> stack, const std::vector<IntMeaning>& meanings) {
    const size_t first = stack.size() - meanings.size();
    for (size_t i = 0; i < meanings.size(); ++i) Add(stack[first + i], meanings[i]);
  }

  // Runs the plan for the arguments. If there is none, or it fails, this returns false and miss()
  // says why. The arguments' device stays current for as long as the framework lives.
  bool Call();
  // As AddAll and then Call. On success, it replaces the arguments on `stack` by the op's results.
  bool CallBoxed(const c10::FunctionSchema& schema, const std::vector<IntMeaning>& meanings,
                 std::vector<c10::IValue>& stack);
  // Makes Call empty `tensors` if it runs a plan, so that the plan can free each one early.
  void ConsumeOnRun(std::vector<at::Tensor>& tensors) { consumed_.push_back(&tensors); }
  // Lets Call run a plan although calls are being diverted to Python, which makes this call itself.
  void IgnoreDiversion() { ignores_diversion_ = true; }
  // Finds the cache entry that Call would use, and reports it as a miss without running it.
  Miss& LookUp();
  Miss& miss() { return *miss_; }

  // These take the next result. TakeList allocates nothing: its items live in the framework.
  c10::IValue TakeResult(const c10::Type& type);
  c10::ArrayRef<c10::IValue> TakeList();
  bool HasListsLeft() const { return lists_taken_ < list_sizes_.size(); }

  // Gives a slot's tensor to an op, which may keep it or use it on another stream. From then on
  // its memory is never reused within the call.
  at::Tensor& Escape(int slot) {
    is_private_[slot] = false;
    return slots_[slot];
  }

  std::span<const int64_t> Context() override { return context_.span(); }
  Modes NamedModes() override;
  DLDevice Device() override { return device_; }
  bool OnlyLooksUp() override;
  void Decline(Miss miss) override { miss_ = std::move(miss); }
  void* Stream(DLDevice device) override;
  ParallelFor ThreadPool() override;
  void ReserveSlots(int count) override;
  void Allocate(int slot, const Layout& layout) override;
  void View(int slot, int base, const Layout& layout, int64_t byte_offset) override;
  void TrackedView(int slot, int base, const Layout& layout, int64_t byte_offset) override;
  void MarkWritten(int slot) override { slots_[slot].unsafeGetTensorImpl()->bump_version(); }
  void Conform(int slot, const Layout& layout) override;
  void* Data(int slot) override { return slots_[slot].unsafeGetTensorImpl()->mutable_data(); }
  void Release(int slot) override { slots_[slot].reset(); }
  bool Reuse(int slot, int released, const Layout& layout) override;
  bool AllowsGraphs() override { return !IsProfiling(); }
  void EnterRange(const std::string& name) override;
  void ExitRange() override { ranges_.pop_back(); }
  void ReturnTensor(int slot) override { results_.emplace_back(slots_[slot]); }
  void ReturnScalar(ffi::AnyView value) override;
  void GroupReturned(int count) override { list_sizes_.push_back(count); }

  // These are in capture.cc.
  CaptureServices* Capturing() override;
  std::optional<Layout> LayoutOf(int slot) override;
  std::function<bool()> WatchMemory(int slot) override;
  int64_t LibrarySettings() override { return HashOfLibrarySettings(); }
  ffi::Any InArena(int64_t stream_id, bool uses_cublas,
                   const std::function<void(Framework&)>& capture) override;

 private:
  const ffi::Function& runner_;
  bool supported_;
  bool only_looks_up_ = false;
  bool ignores_diversion_ = false;
  c10::OptionalDeviceGuard device_guard_;
  std::optional<c10::Device> tensor_device_;
  std::optional<c10::Device> named_device_;
  DLDevice device_{kDLCPU, 0};
  c10::SmallVector<ffi::Any, 2> texts_;
  SmallVector<int64_t, 32> context_;
  SmallVector<ffi::AnyView, 32> arguments_;
  SmallVector<DLTensor, 12> tensors_;
  c10::SmallVector<at::Tensor, 16> slots_;
  // Whether only kernels have seen a slot's tensor. Only such a tensor is reused.
  c10::SmallVector<bool, 16> is_private_;
  c10::SmallVector<c10::IValue, 16> results_;
  SmallVector<int, 8> list_sizes_;
  size_t results_taken_ = 0;
  size_t lists_taken_ = 0;
  std::optional<Miss> miss_;
  SmallVector<std::vector<at::Tensor>*, 2> consumed_;
  // The open ranges, with null for one that nothing observes. An error closes the innermost first.
  c10::SmallVector<std::unique_ptr<at::RecordFunction>, 1> ranges_;
};

// Whether a tensor is fully described by its memory, sizes and strides. Sparse, nested and lazily
// negated tensors are not, and nor are subclasses.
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

// Python reports here each change of `tff.disabled`, and whether TFF_CHECK=1 is set.
void SetSwitches(bool disabled, bool checking);
bool IsDisabled();
// Whether direct launches must go through Triton's Python, for a launch hook or `tff.disabled`.
bool TritonMustLaunch();

// The meaning of each argument of the schema.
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

// Torch's current stream on the device, or null for the CPU.
void* TorchStream(DLDevice device);

// Allocates an uninitialised tensor. `current_gpu` is the current device, if that is known and CUDA
// is initialised.
at::Tensor NewTensor(const Layout& layout, std::optional<c10::Device> current_gpu);

// Converts None, a bool, an int or a float.
c10::IValue ToIValue(ffi::AnyView scalar);

}  // namespace tff
