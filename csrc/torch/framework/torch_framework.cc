// PyTorch as the framework of a plan runner: reading a call's arguments, and the steps of a plan
// that allocate or view tensors.
#include "framework/torch_framework.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <sys/mman.h>
#include <tff/detail/first_seen.h>
#include <torch/csrc/stable/c/shim.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <atomic>

#include "framework/ambient_modes.h"

namespace tff {
namespace {

// The plan runner whose next call on this thread must go through Python, even if it has a plan.
// See torch_triton_ffi/runtime/observation.py.
thread_local const void* observed_runner = nullptr;
std::atomic<bool> has_launch_hooks = false;
// See torch_triton_ffi/_switches.py.
std::atomic<bool> is_disabled = false, diverts_calls = false;

constexpr char kTooFewResults[] =
    "a plan has fewer results than its schema. Save its bundle again.";

struct TypePair {
  at::ScalarType torch;
  DLDataType dlpack;
};

// Mirrored by torch_triton_ffi/kernel/dlpack.py.
constexpr TypePair kTypes[] = {
    {at::kFloat, {kDLFloat, 32, 1}},
    {at::kBFloat16, {kDLBfloat, 16, 1}},
    {at::kHalf, {kDLFloat, 16, 1}},
    {at::kLong, {kDLInt, 64, 1}},
    {at::kInt, {kDLInt, 32, 1}},
    {at::kBool, {kDLBool, 8, 1}},
    {at::kDouble, {kDLFloat, 64, 1}},
    {at::kShort, {kDLInt, 16, 1}},
    {at::kChar, {kDLInt, 8, 1}},
    {at::kByte, {kDLUInt, 8, 1}},
    {at::kUInt16, {kDLUInt, 16, 1}},
    {at::kUInt32, {kDLUInt, 32, 1}},
    {at::kUInt64, {kDLUInt, 64, 1}},
    {at::kFloat8_e4m3fn, {kDLFloat8_e4m3fn, 8, 1}},
    {at::kFloat8_e5m2, {kDLFloat8_e5m2, 8, 1}},
    {at::kComplexFloat, {kDLComplex, 64, 1}},
    {at::kComplexDouble, {kDLComplex, 128, 1}},
};

at::IntArrayRef ToTorch(std::span<const int64_t> values) { return {values.data(), values.size()}; }

int64_t Word(c10::Device device) {
  return static_cast<int64_t>(device.type()) << 16 | (device.index() + 1);
}

// A function may be handed a device that this machine lacks, as long as it does not use it.
// Mirrored by torch_triton_ffi/trace/inputs.py.
bool GpuExists(c10::Device gpu) {
  return c10::impl::hasDeviceGuardImpl(c10::kCUDA) &&
         std::max<int>(gpu.index(), 0) < CudaGuards().deviceCount();
}

IntMeaning MeaningOf(const c10::Type& type) {
  using Kind = c10::TypeKind;
  if (type.kind() == Kind::ScalarTypeType) return IntMeaning::kDtype;
  if (type.kind() == Kind::LayoutType || type.kind() == Kind::MemoryFormatType) {
    return IntMeaning::kEnum;
  }
  return type.containedTypes().empty() ? IntMeaning::kNumber : MeaningOf(*type.containedType(0));
}

// Whether the tensor's strides reach the same elements as the layout's. The stride of a dimension
// of size 1 does not matter.
bool AddressesAlike(const at::Tensor& tensor, const Layout& layout) {
  const at::IntArrayRef strides = tensor.strides();
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (layout.sizes[dim] > 1 && strides[dim] != layout.strides[dim]) return tensor.numel() == 0;
  }
  return true;
}

// Asks for huge pages, because the page faults of a large CPU result take longer than computing it.
void PreferHugePages(const c10::Storage& storage) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (storage.nbytes() < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(storage.data());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), (start + storage.nbytes() - first) & -kHugePage,
          MADV_HUGEPAGE);
}

}  // namespace

// at::parallel_for is a template, which would need us to link the very OpenMP that torch ships.
void OnTorchThreads(int64_t count, int64_t grain, ParallelFunc body, void* context) {
  TORCH_CHECK(torch_parallel_for(0, count, grain, body, context) == AOTI_TORCH_SUCCESS,
              "torch's thread pool failed to run a kernel");
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("tff.torch.thread_pool", [] { return reinterpret_cast<void*>(OnTorchThreads); })
      .def("tff.torch.modes", AmbientModes)
      .def("tff.torch.set_launch_hooks", [](bool any) { has_launch_hooks = any; })
      .def("tff.torch.observe", [](ffi::Optional<ffi::Function> runner) {
        observed_runner = runner.has_value() ? runner.value().get() : nullptr;
      });
}

bool IsPlain(const c10::TensorImpl& tensor) {
  constexpr c10::DispatchKeySet kPlain =
      c10::DispatchKeySet({c10::DispatchKey::CPU, c10::DispatchKey::CUDA,
                           c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutogradCPU,
                           c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA});
  return kPlain.isSupersetOf(tensor.key_set()) && tensor.has_storage() &&
         (tensor.unsafe_storage().data() != nullptr || tensor.numel() == 0);
}

void SetSwitches(bool disabled, bool checking) {
  is_disabled = disabled;
  diverts_calls = disabled || checking;
}

bool IsProfiling() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

bool IsDisabled() { return is_disabled; }

bool TritonMustLaunch() { return has_launch_hooks || is_disabled; }

std::vector<IntMeaning> IntMeanings(const c10::FunctionSchema& schema) {
  std::vector<IntMeaning> meanings;
  for (const c10::Argument& argument : schema.arguments()) {
    meanings.push_back(MeaningOf(*argument.real_type()));
  }
  return meanings;
}

at::ScalarType ToScalarType(DLDataType dtype) {
  const auto* found = std::ranges::find(kTypes, std::bit_cast<int32_t>(dtype), [](auto& pair) {
    return std::bit_cast<int32_t>(pair.dlpack);
  });
  TORCH_CHECK_TYPE(found != std::end(kTypes), "expected one of torch's common dtypes, but got ",
                   "DLPack's type ", int{dtype.code}, " of ", int{dtype.bits}, " bits");
  return found->torch;
}

std::optional<DLDataType> ToDlType(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kTypes, dtype, &TypePair::torch);
  return found == std::end(kTypes) ? std::nullopt : std::optional(found->dlpack);
}

c10::Device ToTorchDevice(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {c10::kCPU};
  TORCH_CHECK_VALUE(device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged,
                    "expected a CUDA or CPU device, but got DLPack's type ", device.device_type);
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

DLDevice ToDlDevice(c10::Device device) {
  TORCH_CHECK_VALUE(device.is_cuda() || device.is_cpu(), "expected a CUDA or CPU device, but got ",
                    device);
  return device.is_cuda() ? DLDevice{kDLCUDA, device.index()} : DLDevice{kDLCPU, 0};
}

void* TorchStream(DLDevice device) {
  const c10::Device torch_device = ToTorchDevice(device);
  if (torch_device.is_cpu()) return nullptr;
  const auto& cuda = CudaGuards();
  return cuda.getStreamNativeHandle(cuda.getStream(torch_device));
}

at::Tensor NewTensor(const Layout& layout, std::optional<c10::Device> current_gpu) {
  const c10::Device device = ToTorchDevice(layout.device);
  const at::ScalarType dtype = ToScalarType(layout.dtype);
  const at::IntArrayRef sizes = ToTorch(layout.sizes), strides = ToTorch(layout.strides);
  // The dispatcher costs a microsecond. Its only extras are switching the device, and filling
  // the memory in deterministic mode.
  if (at::globalContext().deterministicAlgorithms() ||
      (device.is_cuda() && device != current_gpu)) {
    return at::empty_strided(sizes, strides, at::TensorOptions(device).dtype(dtype));
  }
  if (device.is_cuda()) {
    return at::detail::empty_strided_generic(sizes, strides,
                                             at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                             c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
  }
  at::Tensor tensor = at::detail::empty_strided_cpu(sizes, strides, dtype);
  PreferHugePages(tensor.storage());
  return tensor;
}

c10::IValue ToIValue(ffi::AnyView scalar) {
  switch (scalar.type_index()) {
    case kTVMFFINone:
      return {};
    case kTVMFFIBool:
      return scalar.cast<bool>();
    case kTVMFFIFloat:
      return scalar.cast<double>();
    default:
      return scalar.cast<int64_t>();
  }
}

TorchFramework::TorchFramework(const ffi::Function& runner, bool is_watched)
    : runner_(runner), supported_(!is_watched && !has_launch_hooks) {
  arguments_.push_back(static_cast<void*>(static_cast<Framework*>(this)));
}

// A function mode, such as a default device, can change what any line of the function does.
TorchFramework::TorchFramework(const ffi::Function& runner)
    : TorchFramework(runner, at::impl::torch_function_mode_enabled()) {}

void TorchFramework::AddTensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return arguments_.push_back(nullptr);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const std::optional<DLDataType> type = ToDlType(tensor.scalar_type());
  if (!IsPlain(impl) || !type) {
    supported_ = false;
    return;
  }
  const c10::Device device = impl.device();
  if (device.is_cuda() && !tensor_device_) tensor_device_ = device;
  tensors_.push_back({const_cast<void*>(impl.unsafe_storage().data()), ToDlDevice(device),
                      static_cast<int32_t>(impl.dim()), *type,
                      const_cast<int64_t*>(impl.sizes().data()),
                      const_cast<int64_t*>(impl.strides().data()),
                      static_cast<uint64_t>(impl.storage_offset()) * impl.itemsize()});
  slots_.push_back(tensor);
  context_.push_back(impl.requires_grad() | tensor.is_inference() << 1);
  // Call fills in the address, once `tensors_` has stopped moving.
  arguments_.push_back(&tensors_.back());
}

void TorchFramework::AddText(std::string_view text) {
  arguments_.push_back(texts_.emplace_back(ffi::String(text.data(), text.size())));
}

void TorchFramework::Add(const c10::IValue& argument, IntMeaning meaning) {
  if (argument.isTensor()) {
    AddTensor(argument.toTensor());
  } else if (argument.isNone()) {
    arguments_.push_back(nullptr);
  } else if (argument.isBool()) {
    arguments_.push_back(argument.toBool());
  } else if (argument.isDouble()) {
    arguments_.push_back(argument.toDouble());
  } else if (argument.isInt()) {
    if (meaning == IntMeaning::kNumber) return AddInt(argument.toInt());
    const auto dtype =
        meaning == IntMeaning::kDtype ? ToDlType(argument.toScalarType()) : std::nullopt;
    dtype ? arguments_.push_back(*dtype) : AddToken(argument.toInt());
  } else if (argument.isDevice()) {
    const c10::Device device = argument.toDevice();
    if (!device.is_cuda() && !device.is_cpu()) return AddToken(Word(device));
    if (device.is_cuda() && !named_device_ && GpuExists(device)) named_device_ = device;
    arguments_.push_back(DLDevice{device.is_cuda() ? kDLCUDA : kDLCPU, device.index()});
  } else if (argument.isString()) {
    AddText(argument.toStringRef());
  } else if (argument.isList()) {
    AddList(argument.toListRef().size());
    for (const c10::IValue& item : argument.toListRef()) Add(item, meaning);
  } else {
    supported_ = false;
  }
}

bool TorchFramework::Call() {
  if (std::optional<c10::Device> device = tensor_device_ ? tensor_device_ : named_device_) {
    // A guard costs several calls into CUDA, even if it changes nothing.
    if (*device != CudaGuards().getDevice()) {
      device_guard_.reset_device(*device);
      device = device_guard_.current_device();
    }
    context_.push_back(Word(*device));
    device_ = {kDLCUDA, device->index()};
  }
  if (diverts_calls && !ignores_diversion_) [[unlikely]] {
    miss_ = {Miss::kDiverted};
    return false;
  }
  if (!supported_) {
    miss_ = {Miss::kUnsupported,
             "plans take only strided tensors of common dtypes, numbers and strings; "
             "pass those, outside any function mode"};
    return false;
  }
  context_.push_back(AmbientState());
  FirstSeen tensors;
  size_t slot = 0;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (arguments_[i].type_index() != kTVMFFIDLTensorPtr) continue;
    arguments_[i] = &tensors_[tensors.Add(slots_[slot++].unsafeGetTensorImpl())];
  }
  try {
    ffi::Any ignored;
    runner_.CallPacked(arguments_.data(), static_cast<int32_t>(arguments_.size()), &ignored);
  } catch (const ffi::Error& error) {
    miss_ = {.kind = Miss::kFailed, .text = error.message(), .error_kind = error.kind()};
  }
  return !miss_;
}

bool TorchFramework::CallBoxed(const c10::FunctionSchema& schema,
                               const std::vector<IntMeaning>& meanings,
                               std::vector<c10::IValue>& stack) {
  AddAll(stack, meanings);
  if (!Call()) return false;
  stack.resize(stack.size() - meanings.size());
  for (const c10::Argument& result : schema.returns()) stack.push_back(TakeResult(*result.type()));
  return true;
}

Miss& TorchFramework::LookUp() {
  only_looks_up_ = ignores_diversion_ = true;
  Call();
  return *miss_;
}

c10::ArrayRef<c10::IValue> TorchFramework::TakeList() {
  TORCH_CHECK(lists_taken_ < list_sizes_.size(), kTooFewResults);
  const size_t size = list_sizes_[lists_taken_++];
  results_taken_ += size;
  return c10::ArrayRef<c10::IValue>(results_).slice(results_taken_ - size, size);
}

c10::IValue TorchFramework::TakeResult(const c10::Type& type) {
  if (type.kind() != c10::TypeKind::ListType) {
    TORCH_CHECK(results_taken_ < results_.size(), kTooFewResults);
    return std::move(results_[results_taken_++]);
  }
  c10::impl::GenericList list(type.containedType(0));
  for (const c10::IValue& item : TakeList()) list.push_back(item);
  return list;
}

Modes TorchFramework::NamedModes() {
  std::string digits;
  for (size_t i = 0; i < tensors_.size(); ++i) digits += slots_[i].requires_grad() ? '1' : '0';
  Modes modes = AmbientModes();
  modes.Set("requires_grad", digits);
  const bool needs_gradient = c10::GradMode::is_enabled() && digits.find('1') != digits.npos;
  modes.Set("the need for a gradient", needs_gradient ? "present" : "absent");
  return modes;
}

bool TorchFramework::OnlyLooksUp() { return only_looks_up_ || observed_runner == runner_.get(); }

void* TorchFramework::Stream(DLDevice device) { return TorchStream(device); }

ParallelFor TorchFramework::ThreadPool() { return OnTorchThreads; }

void TorchFramework::ReserveSlots(int count) {
  slots_.resize(count);
  is_private_.resize(count);
  for (std::vector<at::Tensor>* tensors : consumed_.span()) tensors->clear();
}

void TorchFramework::EnterRange(const std::string& name) {
  auto& range = ranges_.emplace_back();
  if (auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    range = std::make_unique<at::RecordFunction>(std::move(*observers));
    range->before(name);
  }
}

void TorchFramework::Allocate(int slot, const Layout& layout) {
  is_private_[slot] = true;
  slots_[slot] = NewTensor(layout, tensor_device_);
}

bool TorchFramework::Reuse(int slot, int released, const Layout& layout) {
  const at::Tensor& spare = slots_[released];
  // Deterministic mode fills new memory.
  if (!is_private_[released] || !spare.defined() || at::globalContext().deterministicAlgorithms() ||
      spare.sizes() != ToTorch(layout.sizes) || spare.strides() != ToTorch(layout.strides) ||
      spare.scalar_type() != ToScalarType(layout.dtype) ||
      spare.device() != ToTorchDevice(layout.device)) {
    return false;
  }
  is_private_[slot] = true;
  slots_[slot] = std::move(slots_[released]);
  return true;
}

void TorchFramework::View(int slot, int base, const Layout& layout, int64_t byte_offset) {
  const at::Tensor& source = Escape(base);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(source.storage()), source.key_set(),
      c10::scalarTypeToTypeMeta(ToScalarType(layout.dtype)));
  const int64_t start = source.storage_offset() * source.element_size() + byte_offset;
  view.unsafeGetTensorImpl()->set_sizes_and_strides(ToTorch(layout.sizes), ToTorch(layout.strides),
                                                    start / view.element_size());
  if (!source.is_inference()) {
    view.unsafeGetTensorImpl()->set_version_counter(
        source.unsafeGetTensorImpl()->version_counter());
  }
  slots_[slot] = std::move(view);
}

void TorchFramework::TrackedView(int slot, int base, const Layout& layout, int64_t byte_offset) {
  const at::Tensor& source = Escape(base);
  // A view that autograd records would have kept the call in Python.
  const c10::AutoGradMode unrecorded(c10::GradMode::is_enabled() && !source.requires_grad());
  slots_[slot] = source.as_strided(ToTorch(layout.sizes), ToTorch(layout.strides),
                                   source.storage_offset() + byte_offset / source.element_size());
}

void TorchFramework::Conform(int slot, const Layout& layout) {
  const at::Tensor& produced = slots_[slot];
  TORCH_CHECK(produced.defined() && produced.sizes() == ToTorch(layout.sizes) &&
                  produced.scalar_type() == ToScalarType(layout.dtype) &&
                  produced.device() == ToTorchDevice(layout.device),
              "an op called by a host function did not return the ", ToScalarType(layout.dtype),
              " tensor of shape ", ToTorch(layout.sizes), " on ", ToTorchDevice(layout.device),
              " that its fake implementation promised. Correct that op's register_fake.");
  if (AddressesAlike(produced, layout)) return;
  const at::Tensor source = std::move(slots_[slot]);
  Allocate(slot, layout);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  slots_[slot].copy_(source);
}

void TorchFramework::ReturnScalar(ffi::AnyView value) { results_.push_back(ToIValue(value)); }

}  // namespace tff
