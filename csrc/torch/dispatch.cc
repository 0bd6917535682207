// The C++ kernels that sit below autograd in torch's dispatcher.
#include "dispatch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/ffi/string.h>

namespace tff {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

thread_local ffi::Array<ffi::Any> handoff;

using Storages = c10::SmallVector<const c10::StorageImpl*, 8>;
thread_local const Storages* read_only = nullptr;

Storages ReadOnlyStorages(const c10::FunctionSchema& schema, const Stack& stack) {
  const auto values = torch::jit::last(stack, schema.arguments().size());
  Storages storages;
  for (const bool written : {false, true}) {
    for (size_t i = 0; i < values.size(); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      if ((alias != nullptr && alias->isWrite()) != written) continue;
      ForEachTensor(values[i], [&](const at::Tensor& tensor) {
        const c10::StorageImpl* storage =
            tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
        if (!written) return storages.push_back(storage);
        storages.erase(std::remove(storages.begin(), storages.end(), storage), storages.end());
      });
    }
  }
  return storages;
}

class BackendKernel final : public c10::OperatorKernel {
 public:
  BackendKernel(const c10::OperatorHandle& op, DispatchKey key, ffi::Function launcher)
      : python_(op.getComputedKernelForDispatchKey(
            key == DispatchKey::BackendSelect ? DispatchKey::CUDA : key)),
        launcher_(std::move(launcher)),
        is_enum_(FindEnums(op.schema())) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    TorchHost host(launcher_);
    const size_t first = stack->size() - is_enum_.size();
    for (size_t i = 0; i < is_enum_.size(); ++i) host.Add((*stack)[first + i], is_enum_[i]);
    bool served = false;
    try {
      served = host.Call();
    } catch (const ffi::Error& error) {
      return CallPython(Handoff(error), op, keys, stack);
    }
    if (!served) return CallPython(Handoff(host), op, keys, stack);
    stack->resize(first);
    for (const c10::Argument& result : op.schema().returns()) {
      stack->push_back(host.TakeResult(*result.type()));
    }
  }

 private:
  void CallPython(const Handoff&, const c10::OperatorHandle& op, DispatchKeySet keys,
                  Stack* stack) {
    const Storages storages = ReadOnlyStorages(op.schema(), *stack);
    const auto restore =
        c10::make_scope_exit([outer = std::exchange(read_only, &storages)] { read_only = outer; });
    python_.callBoxed(op, keys, stack);
  }

  c10::SafeKernelFunction python_;
  ffi::Function launcher_;
  std::vector<char> is_enum_;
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

// Registers the kernel that suits `key_name`, and returns a function that removes it.
ffi::Function AttachKernel(std::string name, std::string key_name, ffi::Function launcher) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  const DispatchKey key = c10::parseDispatchKey(key_name);
  if (key == DispatchKey::ADInplaceOrView) return Attach<VersionKernel>(op, key);
  return Attach<BackendKernel>(op, key, op, key, launcher);
}

// A plan that leaves its calls to Python comes as its bare id, which is quick to convert.
ffi::Any TakeHandoff(bool wants_details) {
  ffi::Array<ffi::Any> note = std::exchange(handoff, {});
  if (!wants_details && note.size() == 4 && note[3].cast<int64_t>() != kNoPlan) return note[3];
  return note;
}

}  // namespace

Handoff::Handoff(const TorchHost& host) {
  using Words = ffi::Array<int64_t>;
  if (const auto& miss = host.declined()) {
    handoff = {"miss", Words(miss->key), Words(miss->inputs), miss->plan_id};
  } else {
    handoff = {"unsupported"};
  }
}

Handoff::Handoff(const ffi::Error& error) { handoff = {"error", error.kind(), error.message()}; }

Handoff::~Handoff() { handoff = {}; }

bool IsReadOnly(const c10::TensorImpl& tensor) {
  return read_only != nullptr &&
         std::ranges::count(*read_only, tensor.unsafe_storage().unsafeGetStorageImpl()) != 0;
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
      .def("tff.torch.take_handoff", TakeHandoff);
}

}  // namespace tff
