// The C++ kernels that sit on top of an op's Python kernels in torch's dispatcher.
//
// Each keeps the Python kernel that it hides, and hands it whatever it cannot do. A boxed kernel
// owns only the last N values of the stack.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/ffi/string.h>

#include <algorithm>

#include "torch_host.h"

namespace tff {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

// Note [Handoff]
// The backend kernel reaches Python only through the Python kernel beneath it, which leaves
// conversions, the GIL and exceptions to torch. That kernel begins by taking this note.
thread_local ffi::Array<ffi::Any> handoff;

// The launcher whose next call on this thread must report its plan instead of running it.
thread_local const void* asked_launcher = nullptr;

template <typename Visit>
void ForEachTensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) ForEachTensor(item, visit);
  }
}

bool IsEnum(const c10::TypePtr& type) {
  using Kind = c10::TypeKind;
  return type->kind() == Kind::ScalarTypeType || type->kind() == Kind::LayoutType ||
         type->kind() == Kind::MemoryFormatType ||
         std::ranges::any_of(type->containedTypes(), IsEnum);
}

class BackendKernel final : public c10::OperatorKernel {
 public:
  BackendKernel(const c10::OperatorHandle& op, DispatchKey key, ffi::Function launcher)
      : python_(op.getComputedKernelForDispatchKey(
            key == DispatchKey::BackendSelect ? DispatchKey::CUDA : key)),
        launcher_(std::move(launcher)) {
    for (const c10::Argument& argument : op.schema().arguments()) {
      is_enum_.push_back(IsEnum(argument.real_type()));
    }
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    TorchHost host(asked_launcher == launcher_.get());
    // A function mode, such as a default device, can change what any line of the function does.
    bool supported = !at::impl::torch_function_mode_enabled();
    const size_t first = stack->size() - is_enum_.size();
    for (size_t i = 0; i < is_enum_.size(); ++i) {
      supported &= host.Add((*stack)[first + i], is_enum_[i]);
    }
    // A guard costs several calls into CUDA, even if it changes nothing.
    c10::OptionalDeviceGuard device_guard;
    std::optional<c10::Device> device = host.accelerator();
    if (device && *device != c10::impl::getDeviceGuardImpl(device->type())->getDevice()) {
      device_guard.reset_device(*device);
      device = device_guard.current_device();
    }
    if (!supported) return CallPython({"unsupported"}, op, keys, stack);
    try {
      host.Call(launcher_, device);
    } catch (const ffi::Error& error) {
      return CallPython({"error", error.kind(), error.message()}, op, keys, stack);
    }
    if (const auto& miss = host.declined()) {
      using Words = ffi::Array<int64_t>;
      return CallPython({"miss", Words(miss->key), Words(miss->inputs), miss->plan_id}, op, keys,
                        stack);
    }
    stack->resize(first);
    for (c10::IValue& result : host.results()) stack->push_back(std::move(result));
  }

 private:
  void CallPython(ffi::Array<ffi::Any> note, const c10::OperatorHandle& op, DispatchKeySet keys,
                  Stack* stack) {
    handoff = std::move(note);
    const auto clear = c10::make_scope_exit([] { handoff = {}; });
    python_.callBoxed(op, keys, stack);
  }

  c10::SafeKernelFunction python_;
  ffi::Function launcher_;
  std::vector<char> is_enum_;
};

class AutogradKernel final : public c10::OperatorKernel {
 public:
  AutogradKernel(const c10::OperatorHandle& op, DispatchKey key)
      : python_(op.getComputedKernelForDispatchKey(key)),
        argument_count_(op.schema().arguments().size()),
        tracks_aliases_(op.schema().hasAnyAliasInfo()) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    bool requires_grad = false;
    const size_t first = stack->size() - argument_count_;
    for (size_t i = 0; i < argument_count_; ++i) {
      ForEachTensor((*stack)[first + i], [&](const at::Tensor& tensor) {
        if (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return;
        requires_grad |= tensor.requires_grad();
        TORCH_CHECK_NOT_IMPLEMENTED(
            !tensor._fw_grad(/*level=*/0).defined(), op.operator_name(), ": argument '",
            op.schema().arguments()[i].name(), "' has a forward-mode tangent, but the op has ",
            "no forward-mode formula. Use reverse mode, or detach the argument.");
      });
    }
    if (requires_grad && c10::GradMode::is_enabled()) return python_.callBoxed(op, keys, stack);
    if (tracks_aliases_) {
      at::AutoDispatchBelowAutograd guard;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    } else {
      at::AutoDispatchBelowADInplaceOrView guard;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
  }

 private:
  c10::SafeKernelFunction python_;
  size_t argument_count_;
  bool tracks_aliases_;
};

// Tells autograd which arguments the op writes.
class VersionKernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    const size_t first = stack->size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = arguments[i].alias_info();
      if (alias == nullptr || !alias->isWrite()) continue;
      ForEachTensor((*stack)[first + i], [](const at::Tensor& tensor) {
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
      });
    }
    at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
};

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <typename Kernel, typename... Args>
c10::KernelFunction Boxed(Args&&... args) {
  return c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(std::forward<Args>(args)...)));
}

c10::KernelFunction MakeKernel(const c10::OperatorHandle& op, DispatchKey key,
                               const ffi::Function& launcher) {
  if (key == DispatchKey::ADInplaceOrView) return Boxed<VersionKernel>();
  if (c10::isIncludedInAlias(key, DispatchKey::Autograd)) return Boxed<AutogradKernel>(op, key);
  return Boxed<BackendKernel>(op, key, launcher);
}

// Registers the kernel that suits `key_name`, and returns a function that removes it.
ffi::Function Attach(std::string name, std::string key_name, ffi::Function launcher) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name.c_str(), "");
  const DispatchKey key = c10::parseDispatchKey(key_name);
  // Torch warns when one kernel hides another, which here is the point.
  IgnoreWarnings ignore;
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  auto registration = std::make_shared<std::optional<c10::RegistrationHandleRAII>>(
      dispatcher.registerImpl(op.operator_name(), key, MakeKernel(op, key, launcher), std::nullopt,
                              nullptr, "registered by torch_triton_ffi"));
  return ffi::Function::FromTyped([registration] { registration->reset(); });
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("tff.torch.attach", Attach)
      .def("tff.torch.take_handoff", [] { return std::exchange(handoff, {}); })
      .def("tff.torch.ask", [](ffi::Optional<ffi::Function> launcher) {
        asked_launcher = launcher.has_value() ? launcher.value().get() : nullptr;
      });
}

}  // namespace tff
