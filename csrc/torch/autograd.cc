// The C++ kernel at an op's Autograd key. It serves plain tensors outside every mode and
// transform, and leaves the rest to torch_triton_ffi/library/autograd/kernels.py.
#include <ATen/core/LegacyTypeDispatch.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/ffi/string.h>

#include "backward_node.h"
#include "dispatch.h"

namespace tff {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;
using Values = c10::ArrayRef<c10::IValue>;
using Tensors = c10::SmallVector<const at::Tensor*, 16>;

// Empty if Python must build every graph. Else either "error", which is what a backward raises,
// or the fields that HiddenForward and Formula are made from.
using Gradient = ffi::Map<ffi::String, ffi::Any>;

void AppendTensors(Values values, Tensors& tensors) {
  for (const c10::IValue& value : values) {
    ForEachTensor(value, [&](const at::Tensor& tensor) { tensors.push_back(&tensor); });
  }
}

autograd::edge_list EdgesOf(const Tensors& inputs) {
  autograd::edge_list edges;
  edges.reserve(inputs.size());
  for (const at::Tensor* input : inputs) edges.push_back(autograd::impl::gradient_edge(*input));
  return edges;
}

// Torch 2.11 has no such hooks.
template <typename Pointer>
void FireCreationHooks(const Pointer& node) {
  if constexpr (requires { fire_node_creation_hooks(node); }) fire_node_creation_hooks(node);
}

// Runs the forward that also packs the context, and gives its results a BackwardNode.
class HiddenForward {
 public:
  HiddenForward(const c10::FunctionSchema& schema, const Gradient& gradient)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(
            gradient.at("forward_name").cast<std::string>().c_str(), "")),
        launcher_(gradient.at("forward_launcher").cast<ffi::Function>()),
        is_enum_(FindEnums(schema)),
        formula_(std::make_shared<Formula>(
            Formula{gradient.at("node_name").cast<std::string>(),
                    gradient.at("backward_launcher").cast<ffi::Function>(),
                    gradient.at("intermediate_error").cast<std::string>()})) {}

  void Run(const Tensors& inputs, Stack& stack) const {
    const Values arguments = torch::jit::last(stack, is_enum_.size());
    std::string needs;
    for (const at::Tensor* input : inputs) needs += input->requires_grad() ? '1' : '0';
    const c10::AutoGradMode no_grad(false);

    TorchHost host(launcher_);
    host.AddText(needs);
    for (size_t i = 0; i < arguments.size(); ++i) host.Add(arguments[i], is_enum_[i]);
    const std::vector<c10::Argument>& returns = op_.schema().returns();
    const size_t count = returns.size() - 3;
    c10::SmallVector<c10::IValue, 4> results;
    if (TryCall(host)) {
      for (size_t i = 0; i < count; ++i) results.push_back(host.TakeResult(*returns[i].type()));
      const Values intermediates = host.TakeList(), header = host.TakeList();
      AddNode(inputs, results, intermediates, header, host.TakeList());
    } else {
      Stack all{needs};
      all.insert(all.end(), arguments.begin(), arguments.end());
      op_.callBoxed(all);
      results.assign(all.begin(), all.begin() + count);
      AddNode(inputs, results, all[count].toListRef(), all[count + 1].toListRef(),
              all[count + 2].toListRef());
    }
    torch::jit::drop(stack, arguments.size());
    for (c10::IValue& result : results) stack.push_back(std::move(result));
  }

 private:
  static bool TryCall(TorchHost& host) {
    try {
      return host.Call();
    } catch (const ffi::Error&) {
      return false;  // the op writes no argument, so it may run again to report this
    }
  }

  // `header` is ContextLayout.header of torch_triton_ffi/library/autograd/layout.py.
  void AddNode(const Tensors& inputs, Values results, Values intermediates, Values header,
               Values numbers) const {
    const c10::IValue* word = header.begin();
    const int64_t layout = word++->toInt();
    const bool materializes_grads = word++->toInt() != 0;
    const bool has_objects = word++->toInt() != 0;
    auto node =
        MakeNode<BackwardNode>(formula_, EdgesOf(inputs), layout, materializes_grads, numbers);
    BackwardNode& backward = *node;
    const NodePointer grad_fn = std::move(node);

    Tensors tensors = inputs;
    AppendTensors(results, tensors);
    const size_t first_intermediate = tensors.size();
    for (size_t i = inputs.size(); i < first_intermediate; ++i) {
      if (word++->toInt() != 0) {
        autograd::set_history(*tensors[i], grad_fn);
      } else {
        backward.add_input_metadata(*tensors[i]);
      }
    }
    AppendTensors(intermediates, tensors);
    for (; word != header.end(); ++word) {
      using Source = BackwardNode::Source;
      const size_t index = word->toInt();
      const bool is_output = index >= inputs.size() && tensors[index]->requires_grad();
      backward.Save(*tensors[index], index >= first_intermediate ? Source::kIntermediate
                                     : is_output                 ? Source::kOutput
                                                                 : Source::kInput);
    }
    if (has_objects) backward.KeepObjects(*tensors.back());
    FireCreationHooks(grad_fn);
  }

  c10::OperatorHandle op_;
  ffi::Function launcher_;
  std::vector<char> is_enum_;
  std::shared_ptr<const Formula> formula_;
};

class AutogradKernel final : public c10::OperatorKernel {
 public:
  AutogradKernel(const c10::OperatorHandle& op, DispatchKey key, const Gradient& gradient)
      : python_(op.getComputedKernelForDispatchKey(key)),
        argument_count_(op.schema().arguments().size()),
        tracks_aliases_(op.schema().hasAnyAliasInfo()) {
    if (gradient.count("error") != 0) {
      error_ = gradient.at("error").cast<std::string>();
    } else if (!gradient.empty()) {
      forward_.emplace(op.schema(), gradient);
    }
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    constexpr DispatchKeySet kPlain({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradCPU,
                                     DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView});
    if (!kPlain.isSupersetOf(keys)) return python_.callBoxed(op, keys, stack);
    Tensors inputs;
    AppendTensors(torch::jit::last(*stack, argument_count_), inputs);
    bool requires_grad = false;
    for (const at::Tensor* input : inputs) {
      if (input->unsafeGetTensorImpl()->autograd_meta() == nullptr) continue;
      if (HasTangent(*input)) return python_.callBoxed(op, keys, stack);
      requires_grad |= input->requires_grad();
    }
    if (!requires_grad || !c10::GradMode::is_enabled()) return Redispatch(op, keys, stack);
    if (forward_) return forward_->Run(inputs, *stack);
    if (!error_) return python_.callBoxed(op, keys, stack);

    const NodePointer node = MakeNode<autograd::Error>(*error_, EdgesOf(inputs));
    {
      const c10::AutoGradMode no_grad(false);
      Redispatch(op, keys, stack);
    }
    for (const c10::IValue& result : torch::jit::last(*stack, op.schema().returns().size())) {
      ForEachTensor(result, [&](const at::Tensor& output) {
        if (autograd::isDifferentiableType(output.scalar_type())) {
          autograd::set_history(output, node);
        }
      });
    }
  }

 private:
  void Redispatch(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) const {
    if (tracks_aliases_) {
      at::AutoDispatchBelowAutograd guard;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    } else {
      at::AutoDispatchBelowADInplaceOrView guard;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
  }

  c10::SafeKernelFunction python_;
  size_t argument_count_;
  bool tracks_aliases_;
  std::optional<HiddenForward> forward_;
  std::optional<std::string> error_;
};

ffi::Function AttachAutograd(std::string name, std::string key_name, Gradient gradient) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  const DispatchKey key = c10::parseDispatchKey(key_name);
  return Attach<AutogradKernel>(op, key, op, key, gradient);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("tff.torch.attach_autograd", AttachAutograd);
}

}  // namespace tff
