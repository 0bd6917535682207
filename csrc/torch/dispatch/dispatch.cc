// The C++ kernels that sit below autograd in torch's dispatcher.
#include "dispatch/dispatch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <tvm/ffi/reflection/registry.h>

#include "dispatch/undefined_ops.h"

namespace tff {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

thread_local const ReadOnlyScope* read_only = nullptr;

// The kernel at an op's CUDA or CPU key. It runs the call's plan, or else hands a Miss to Python.
class BackendKernel final : public c10::OperatorKernel {
 public:
  BackendKernel(const c10::OperatorHandle& op, DispatchKey key, ffi::Function runner)
      : python_(op.getComputedKernelForDispatchKey(
            key == DispatchKey::BackendSelect ? DispatchKey::CUDA : key)),
        runner_(std::move(runner)),
        meanings_(IntMeanings(op.schema())) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    ForgetStalePlans();
    TorchFramework framework(runner_);
    if (framework.CallBoxed(op.schema(), meanings_, *stack)) return;
    const Handoff handoff(std::move(framework.miss()));
    const ReadOnlyScope scope(op.schema(), *stack);
    python_.callBoxed(op, keys, stack);
  }

 private:
  c10::SafeKernelFunction python_;
  ffi::Function runner_;
  std::vector<IntMeaning> meanings_;
};

// The kernel at the ADInplaceOrView key. It bumps the version counters of the written arguments.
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

// These two return a function that removes the kernel again.
ffi::Function AttachKernel(std::string name, std::string key_name, ffi::Function runner) {
  const auto op = FindOp(name);
  const DispatchKey key = c10::parseDispatchKey(key_name);
  return Attach<BackendKernel>(op, key, op, key, runner);
}

ffi::Function AttachVersionKernel(std::string name) {
  return Attach<VersionKernel>(FindOp(name), DispatchKey::ADInplaceOrView);
}

}  // namespace

ReadOnlyScope::ReadOnlyScope(const c10::FunctionSchema& schema, const Stack& stack)
    : schema_(schema), outer_(std::exchange(read_only, this)) {
  const auto values = torch::jit::last(stack, schema.arguments().size());
  c10::SmallVector<const c10::StorageImpl*, 8> written;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    ForEachTensor(values[i], [&](const at::Tensor& tensor) {
      const c10::StorageImpl* storage = StorageOf(tensor);
      if (storage == nullptr) return;
      if (alias != nullptr && alias->isWrite()) return written.push_back(storage);
      storages_.push_back({storage, i});
    });
  }
  for (const c10::StorageImpl* storage : written) {
    const auto is_it = [&](const auto& entry) { return entry.first == storage; };
    storages_.erase(std::remove_if(storages_.begin(), storages_.end(), is_it), storages_.end());
  }
}

ReadOnlyScope::~ReadOnlyScope() { read_only = outer_; }

bool IsReadOnly(const c10::TensorImpl& tensor) {
  return read_only != nullptr && std::ranges::any_of(read_only->storages_, [&](const auto& entry) {
           return entry.first == tensor.unsafe_storage().unsafeGetStorageImpl();
         });
}

std::string DescribeReadOnly(const void* address) {
  if (read_only == nullptr) return {};
  for (const auto& [storage, position] : read_only->storages_) {
    if (!Holds(*storage, address)) continue;
    const std::string& name = read_only->schema_.arguments()[position].name();
    return c10::str("argument '", name, "' of ", read_only->schema_.name(), ", which is not in ",
                    "mutates_args. Add '", name, "' to mutates_args, or write to a copy of it.");
  }
  return {};
}

ffi::Function Register(const c10::OperatorHandle& op, DispatchKey key, c10::BoxedKernel kernel) {
  // Torch warns when one kernel hides another, which here is the point.
  IgnoreWarnings ignore;
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  auto registration = std::make_shared<std::optional<c10::RegistrationHandleRAII>>(
      c10::Dispatcher::singleton().registerImpl(
          op.operator_name(), key, c10::KernelFunction::makeFromBoxedKernel(std::move(kernel)),
          std::nullopt, nullptr, "registered by torch_triton_ffi"));
  return ffi::Function::FromTyped([registration] { registration->reset(); });
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("tff.torch.attach", AttachKernel)
      .def("tff.torch.attach_versions", AttachVersionKernel);
}

}  // namespace tff
