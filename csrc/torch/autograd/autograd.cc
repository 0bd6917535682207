// Builds the autograd graph in C++, for ops and launchers. It also holds the kernel at an op's
// Autograd key, which serves plain tensors outside every mode and transform, and leaves other calls
// to torch_triton_ffi/library/gradients/kernels.py.
#include <ATen/core/LegacyTypeDispatch.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/ffi/string.h>

#include "autograd/backward_node.h"
#include "autograd/function_graph.h"
#include "autograd/tape_node.h"
#include "dispatch/dispatch.h"
#include "dispatch/undefined_ops.h"

namespace tff {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;
using Values = c10::ArrayRef<c10::IValue>;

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

// Runs the hooks that watch for new nodes. Torch 2.11 has none.
template <typename Pointer>
void FireCreationHooks(const Pointer& node) {
  if constexpr (requires { fire_node_creation_hooks(node); }) fire_node_creation_hooks(node);
}

std::shared_ptr<const Formula> ReadFormula(const Gradient& gradient) {
  const auto policy = gradient.at("policy").cast<ffi::Map<ffi::String, bool>>();
  return std::make_shared<Formula>(Formula{
      .node_name = gradient.at("node_name").cast<std::string>(),
      .policy = {policy.at("backward_is_op"), policy.at("backward_may_change_context"),
                 policy.at("refuses_gradients_of_intermediates"),
                 policy.at("backward_frees_arguments")},
      .backward_runner = gradient.at("backward_runner").cast<ffi::Function>(),
      .intermediate_error = gradient.at("intermediate_error").cast<std::string>(),
      .changed_context_error = gradient.at("changed_context_error").cast<std::string>(),
  });
}

constexpr char kBadHeader[] = "a plan describes its ctx wrongly. Save its bundle again.";

// Reads the integers that ContextLayout.header writes, in torch_triton_ffi/autograd/layout.py.
class Header {
 public:
  Header(Values words, size_t output_count) : words_(words), output_count_(output_count) {
    TORCH_CHECK(words.size() >= kFirstOutput + output_count, kBadHeader);
  }

  int64_t layout() const { return words_[0].toInt(); }
  bool materializes_grads() const { return words_[1].toInt() != 0; }
  bool has_objects() const { return words_[2].toInt() != 0; }
  bool is_differentiable(size_t output) const { return words_[kFirstOutput + output].toInt() & 1; }
  bool is_dirty(size_t output) const { return words_[kFirstOutput + output].toInt() & 2; }
  // For each tensor of the context, its index `i` if it is saved for backward, or `~i` if it is
  // only an attribute of ctx.
  Values sources() const { return words_.slice(kFirstOutput + output_count_); }

 private:
  static constexpr size_t kFirstOutput = 3;
  Values words_;
  size_t output_count_;
};

// Makes `node` the history of an input that the forward wrote and passed to ctx.mark_dirty.
void RebaseHistory(const at::Tensor& output, const NodePointer& node, size_t output_count) {
  const at::TensorBase& base = output.is_view() ? output._base() : output;
  TORCH_CHECK(!(base.is_leaf() && base.requires_grad()),
              "a leaf Variable that requires grad has been used in an in-place operation.");
  TORCH_CHECK(!output.is_view() || output_count == 1, node->name(),
              ": expected one result from a forward that writes a view, but got several.");
  autograd::impl::clear_hooks(output);
  autograd::impl::rebase_history(output, {node, node->add_input_metadata(output)});
}

// Makes a call's BackwardNode, sets it as the history of the outputs, and saves the context in it.
void AddNode(const std::shared_ptr<const Formula>& formula, const Tensors& inputs,
             const Tensors& outputs, const PackedContext& context) {
  const Header header(context.header, outputs.size());
  auto node = MakeNode<BackwardNode>(formula, EdgesOf(inputs), header.layout(),
                                     header.materializes_grads(), context.numbers);
  BackwardNode& backward = *node;
  const NodePointer grad_fn = std::move(node);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!header.is_differentiable(i)) {
      backward.add_input_metadata(*outputs[i]);
    } else if (header.is_dirty(i)) {
      RebaseHistory(*outputs[i], grad_fn, outputs.size());
    } else {
      autograd::set_history(*outputs[i], grad_fn);
    }
  }

  Tensors tensors = inputs;
  tensors.append(outputs);
  const size_t first_intermediate = tensors.size();
  AppendTensors(context.intermediates, tensors);
  for (const c10::IValue& word : header.sources()) {
    using Source = BackwardNode::Source;
    const bool is_kept = word.toInt() < 0;
    const size_t index = is_kept ? ~word.toInt() : word.toInt();
    TORCH_CHECK(index < tensors.size(), kBadHeader);
    const at::Tensor& tensor = *tensors[index];
    const bool is_output = autograd::impl::grad_fn_unsafe(tensor) == &backward;
    if (is_kept) {
      backward.Keep(tensor, is_output);
    } else if (is_output) {
      backward.Save(tensor, Source::kOutput);
    } else {
      backward.Save(tensor, index >= first_intermediate ? Source::kIntermediate : Source::kInput);
    }
  }
  if (header.has_objects()) backward.KeepObjects(*tensors.back());
  FireCreationHooks(grad_fn);
}

// Runs an op's hidden forward, which also returns the packed context, and gives the op's results a
// BackwardNode.
class HiddenForward {
 public:
  HiddenForward(const c10::FunctionSchema& schema, const Gradient& gradient)
      : op_(FindOp(gradient.at("forward_name").cast<std::string>())),
        runner_(gradient.at("forward_runner").cast<ffi::Function>()),
        meanings_(IntMeanings(schema)),
        formula_(ReadFormula(gradient)) {}

  void Run(const Tensors& inputs, Stack& stack) const {
    const Values arguments = torch::jit::last(stack, meanings_.size());
    // This is the text of a GradRequest: see torch_triton_ffi/library/gradients/request.py.
    std::string needs;
    for (const at::Tensor* input : inputs) needs += input->requires_grad() ? '1' : '0';
    const c10::AutoGradMode no_grad(false);

    ForgetStalePlans();
    TorchFramework framework(runner_);
    framework.AddText(needs);
    framework.AddAll(arguments, meanings_);
    const std::vector<c10::Argument>& returns = op_.schema().returns();
    const size_t count = returns.size() - 3;  // The last three are the PackedContext.
    c10::SmallVector<c10::IValue, 4> results;
    if (framework.Call()) {
      for (size_t i = 0; i < count; ++i)
        results.push_back(framework.TakeResult(*returns[i].type()));
      const Values intermediates = framework.TakeList(), header = framework.TakeList();
      Record(inputs, results, {intermediates, header, framework.TakeList()});
    } else {
      // The op writes no argument, so it can be called again to report a miss or a failure.
      Stack all{needs};
      all.insert(all.end(), arguments.begin(), arguments.end());
      op_.callBoxed(all);
      results.assign(all.begin(), all.begin() + count);
      Record(inputs, results,
             {all[count].toListRef(), all[count + 1].toListRef(), all[count + 2].toListRef()});
    }
    torch::jit::drop(stack, arguments.size());
    for (c10::IValue& result : results) stack.push_back(std::move(result));
  }

 private:
  void Record(const Tensors& inputs, Values results, const PackedContext& context) const {
    Tensors outputs;
    AppendTensors(results, outputs);
    AddNode(formula_, inputs, outputs, context);
  }

  c10::OperatorHandle op_;
  ffi::Function runner_;
  std::vector<IntMeaning> meanings_;
  std::shared_ptr<const Formula> formula_;
};

// The kernel at an op's Autograd key. If a call needs a gradient, it runs the hidden forward. An op
// with no formula gets a node that raises instead.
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

// Writing a view that a node has made would replace that node's backward by the view's.
void ForbidWriting(const at::Tensor& view) {
  autograd::impl::get_view_autograd_meta(view)->set_creation_meta(
      autograd::CreationMeta::IN_CUSTOM_FUNCTION);
}

// Does what Function.apply does to an output before it sets the history. An op needs none of this,
// because its results are always new tensors.
void PrepareOutput(at::Tensor& output, bool is_differentiable, bool is_dirty,
                   const Tensors& inputs) {
  const bool is_input =
      std::ranges::any_of(inputs, [&](const at::Tensor* input) { return input->is_same(output); });
  if (is_dirty && !output.is_inference()) autograd::impl::bump_version(output);
  if (!is_differentiable && output.requires_grad() && (is_input || !output.is_view())) {
    output = output.detach();
  } else if (is_input && !is_dirty) {
    output = output.view_as(output);
  }
  if (!is_dirty && output.is_view()) ForbidWriting(output);
}

// Registers an op's AutogradKernel, and returns a function that removes it again.
ffi::Function AttachAutograd(std::string name, std::string key_name, Gradient gradient) {
  const auto op = FindOp(name);
  const DispatchKey key = c10::parseDispatchKey(key_name);
  return Attach<AutogradKernel>(op, key, op, key, gradient);
}

}  // namespace

FunctionGraph::FunctionGraph(const Gradient& gradient) : formula_(ReadFormula(gradient)) {}

void FunctionGraph::Attach(const Tensors& inputs, std::span<at::Tensor> outputs,
                           const PackedContext& context, bool needs_gradient) const {
  const Header header(context.header, outputs.size());
  Tensors addresses;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool is_differentiable = needs_gradient && header.is_differentiable(i);
    PrepareOutput(outputs[i], is_differentiable, header.is_dirty(i), inputs);
    addresses.push_back(&outputs[i]);
  }
  if (needs_gradient) AddNode(formula_, inputs, addresses, context);
}

void FunctionGraph::AttachTape(std::span<c10::IValue> results, const PackedContext& context) const {
  // torch_triton_ffi/tapes/header.py says what these words mean.
  const c10::IValue* word = context.header.data();
  const auto next = [&] { return word++->toInt(); };
  const auto tensor_at = [&](size_t position) -> const at::Tensor& {
    const bool is_result = position < results.size();
    return (is_result ? results[position] : context.intermediates[position - results.size()])
        .toTensor();
  };
  c10::SmallVector<NodePointer, 2> nodes;
  for (int64_t remaining = next(); remaining > 0; --remaining) {
    const int64_t tape = next();
    Tensors inputs;
    for (int64_t count = next(); count > 0; --count) inputs.push_back(&tensor_at(next()));
    nodes.push_back(MakeNode<TapeNode>(formula_, EdgesOf(inputs), tape, context.numbers));
    for (int64_t count = next(); count > 0; --count) {
      const at::Tensor& output = tensor_at(next());
      if (output.is_view()) ForbidWriting(output);
      autograd::set_history(output, nodes.back());
    }
  }

  for (const c10::IValue& saved : context.intermediates.slice(0, next())) {
    at::Tensor tensor = saved.isNone() ? at::Tensor() : saved.toTensor();
    const int64_t node = next(), readers = next();
    if (node == TapeNode::kNoNode) {
      const autograd::SavedVariable shown_to_hook(tensor, /*is_output=*/false);
    } else {
      static_cast<TapeNode&>(*nodes[node]).Add(std::move(tensor), readers);
    }
  }
  for (const NodePointer& node : nodes) FireCreationHooks(node);

  for (int64_t count = next(); count > 0; --count) {
    const at::Tensor view = tensor_at(next());
    const at::Tensor& base = tensor_at(next());
    const c10::AutoGradMode recorded(true);
    const at::Tensor tracked = base.as_strided(view.sizes(), view.strides(), view.storage_offset());
    // The function may have returned that view more than once.
    for (c10::IValue& other : results) {
      if (other.isTensor() && other.toTensor().is_same(view)) other = tracked;
    }
  }
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("tff.torch.attach_autograd", AttachAutograd)
      .def("tff.torch.let_go_of_saved", [] {
        if (auto* list = std::exchange(saved_for_python, nullptr)) list->clear();
      });
}

}  // namespace tff
