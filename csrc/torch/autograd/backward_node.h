// The autograd node of a call on plain tensors. Only autograd.cc includes it, because torch's
// autograd headers take long to compile. See Note [Packed context] in
// torch_triton_ffi/autograd/layout.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable_info.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>

#include "dispatch/dispatch.h"
#include "dispatch/undefined_ops.h"

namespace tff {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

// A shared_ptr in torch 2.11, and an intrusive_ptr later.
using NodePointer = decltype(autograd::Edge::function);

template <typename Concrete, typename... Args>
auto MakeNode(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Concrete>) {
    return c10::make_intrusive<Concrete>(std::forward<Args>(args)...);
  } else {
    // deleteNode frees a long chain of nodes without recursion.
    return std::shared_ptr<Concrete>(new Concrete(std::forward<Args>(args)...),
                                     [](auto* node) { deleteNode(node); });
  }
}

// The fields of Policy, in torch_triton_ffi/autograd/policy.py, that a node acts on.
struct Policy {
  bool backward_is_op;
  bool backward_may_change_context;
  bool refuses_gradients_of_intermediates;
  bool backward_frees_arguments;
};

// What all the nodes of one op or launcher share.
struct Formula {
  std::string node_name;
  Policy policy;
  ffi::Function backward_runner;
  std::string intermediate_error;
  std::string changed_context_error;
};

// The saved tensors of the backward that this thread is leaving to Python. Torch holds that list
// for the whole call, so a backward that frees its tensors one by one has it emptied first.
inline thread_local c10::List<at::Tensor>* saved_for_python = nullptr;

// Leaves a backward to Python, which can trace a plan, build a graph or show the calls to a mode.
inline variable_list BackwardInPython(const variable_list& grads, variable_list saved,
                                      const std::vector<c10::SymInt>& numbers, int64_t layout) {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("tff::_backward_in_python", "");
  c10::List<std::optional<at::Tensor>> optional_grads;
  for (const at::Tensor& grad : grads) {
    optional_grads.push_back(grad.defined() ? std::optional(grad) : std::nullopt);
  }
  c10::List<at::Tensor> saved_list(std::exchange(saved, {}));
  saved_for_python = &saved_list;
  const auto leave = c10::make_scope_exit([] { saved_for_python = nullptr; });
  torch::jit::Stack stack{optional_grads, saved_list, numbers, layout};
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  variable_list results;
  for (const c10::IValue& result : stack[0].toListRef()) {
    results.push_back(result.isTensor() ? result.toTensor() : at::Tensor());
  }
  return results;
}

// The grad_fn of a call's outputs. It holds the call's packed context, and runs the backward's plan
// on that context and the incoming gradients.
class BackwardNode : public autograd::Node {
 public:
  // Where a tensor of the context comes from. kKept is for one that was passed to Keep.
  enum class Source : char { kInput, kOutput, kIntermediate, kKept };

  BackwardNode(std::shared_ptr<const Formula> formula, autograd::edge_list&& edges, int64_t layout,
               bool materializes_grads, c10::ArrayRef<c10::IValue> numbers)
      : Node(std::move(edges)),
        formula_(std::move(formula)),
        layout_(layout),
        materializes_grads_(materializes_grads) {
    for (const c10::IValue& number : numbers) numbers_.push_back(number.toInt());
  }

  // Saves a tensor as ctx.save_for_backward does.
  void Save(const at::Tensor& tensor, Source source) {
    saved_.emplace_back(tensor, source == Source::kOutput);
    sources_.push_back(source);
  }
  // Keeps a tensor as an attribute of a Function's ctx is kept: its version is not checked, and the
  // backward does not free it.
  void Keep(const at::Tensor& tensor, bool is_output) {
    Save(at::Tensor(), Source::kKept);
    // An output refers to this node, so keeping its history would make a reference cycle.
    kept_.push_back(is_output ? tensor.variable_data() : tensor);
    kept_outputs_.push_back(is_output ? static_cast<int>(tensor.output_nr()) : -1);
  }
  // Keeps the tensor that carries the context's Python objects. Saved-tensor hooks must not see it,
  // because a copy of it would not carry them.
  void KeepObjects(at::Tensor holder) { object_holder_ = std::move(holder); }

  std::string name() const override { return formula_->node_name; }

  void release_variables() override {
    if (unpacking_.fetch_or(kReleased) == 0) ResetSaved();
  }

  variable_list apply(variable_list&& grads) override {
    variable_list saved = Unpack();
    TORCH_CHECK(!changed_context_, formula_->changed_context_error);
    for (size_t i = 0; materializes_grads_ && i < grads.size(); ++i) {
      if (!grads[i].defined()) grads[i] = input_metadata(i).zeros_like();
    }
    if (c10::GradMode::is_enabled() && formula_->policy.refuses_gradients_of_intermediates) {
      RefuseGradientsOfIntermediates(saved);
    }
    return Run(grads, saved, numbers_, /*may_use_plan=*/true);
  }

  // This method and the next are for compiled autograd. This one lists what the node holds.
  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    traced_ = std::make_unique<Traced>();
    traced_->numbers.assign(numbers_.begin(), numbers_.end());
    for (size_t i = 0; materializes_grads_ && i < num_inputs(); ++i) {
      const autograd::InputMetadata& metadata = input_metadata(i);
      autograd::VariableInfo& zeros = traced_->zeros.emplace_back();
      zeros.device = metadata.device();
      zeros.scalar_type = metadata.dtype().toScalarType();
      zeros.size = metadata.shape_as_dim_vector().vec();
      zeros.is_empty = false;
    }
    args.collect(layout_);
    for (size_t i = 0; i < saved_.size(); ++i) {
      args.collect(saved_[i], sources_[i] == Source::kOutput);
    }
    args.collect(kept_);
    args.collect(object_holder_);
    args.collect(traced_->numbers);
    args.collect(traced_->zeros);
  }

  // Adds a call of ApplyPacked to compiled autograd's graph.
  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    const auto each_field = [&](auto&& visit) {
      visit(saved_);
      visit(kept_);
      visit(object_holder_);
      visit(traced_->numbers);
      visit(traced_->zeros);
    };
    each_field([&](auto& field) { swap.before(field); });
    std::vector<c10::SymInt> numbers;
    for (const c10::IValue& number : traced_->numbers) numbers.push_back(number.toSymInt());
    compiled::PackedArgs packed;
    std::vector<at::TypePtr> types;
    const auto pack = [&]<typename T>(const T& value) {
      packed.pack(value);
      types.push_back(compiled::IValuePacker<T>::packed_type());
    };
    pack(traced_->zeros);
    pack(Unpack());
    pack(numbers);
    pack(layout_);
    pack(static_cast<int64_t>(num_outputs()));

    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function = compiler->bind_function(
        swap.get_py_compiler(), "TffBackward", ApplyPacked, types,
        /*is_custom_function=*/true, /*is_traceable=*/formula_->policy.backward_is_op);
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    variable_list results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, grads, std::move(packed).vec(),
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    each_field([&](auto& field) { swap.after(field); });
    return results;
  }

 protected:
  // The values that compiled autograd turns into inputs of its graph.
  struct Traced {
    std::vector<c10::IValue> numbers;
    std::vector<autograd::VariableInfo> zeros;
  };

  // Runs the backward from the values that apply_with_saved packed, with no node.
  static variable_list ApplyPacked(const variable_list& given,
                                   const autograd::ivalue_list& values) {
    compiled::PackedArgs packed(values);
    const auto zeros = packed.unpack<std::vector<autograd::VariableInfo>>();
    const auto saved = packed.unpack<variable_list>();
    const auto numbers = packed.unpack<std::vector<c10::SymInt>>();
    variable_list grads = given;
    at::OptionalDeviceGuard device;
    for (size_t i = 0; i < zeros.size(); ++i) {
      if (!grads[i].defined()) grads[i] = zeros[i].zeros(device);
    }
    variable_list results = BackwardInPython(grads, saved, numbers, packed.unpack<int64_t>());
    results.resize(packed.unpack<int64_t>());
    return results;
  }

  // A tensor that was passed to Keep. An output gets its history back.
  at::Tensor Kept(size_t index) {
    if (kept_outputs_[index] < 0) return kept_[index];
    const at::Tensor output = kept_[index].variable_data();
    autograd::impl::set_gradient_edge(output, autograd::Edge(getptr(), kept_outputs_[index]));
    return output;
  }

  void ResetSaved() {
    for (autograd::SavedVariable& saved : saved_) saved.reset_data();
  }

  // Returns the context's tensors. This runs the user's saved-tensor hooks, so it holds no lock. If
  // another thread releases the saved tensors meanwhile, the last thread to finish unpacking frees
  // them.
  variable_list Unpack() {
    for (int state = unpacking_;;) {
      if (state & kReleased) {
        // Only the attributes of ctx outlive a backward.
        TORCH_CHECK(saved_.size() == kept_.size(), autograd::ERR_BACKWARD_TWICE);
        return Gather();
      }
      if (unpacking_.compare_exchange_weak(state, state + 1)) break;
    }
    const auto leave = c10::make_scope_exit([&] {
      if (--unpacking_ == kReleased) ResetSaved();
    });
    return Gather();
  }

  variable_list Gather() {
    variable_list tensors;
    tensors.reserve(saved_.size());
    for (size_t i = 0, kept = 0; i < saved_.size(); ++i) {
      tensors.push_back(sources_[i] == Source::kKept ? Kept(kept++) : saved_[i].unpack(getptr()));
    }
    if (object_holder_.defined()) tensors.push_back(object_holder_);
    return tensors;
  }

  // Makes a second derivative raise if it reaches an intermediate. No formula says how an
  // intermediate depends on the inputs, and treating it as a constant would give a wrong answer.
  void RefuseGradientsOfIntermediates(variable_list& saved) const {
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (sources_[i] != Source::kIntermediate) continue;
      if (!autograd::isDifferentiableType(saved[i].scalar_type())) continue;
      saved[i] = saved[i].detach();
      autograd::set_history(saved[i], MakeNode<autograd::Error>(formula_->intermediate_error,
                                                                autograd::edge_list(next_edges())));
    }
  }

  // Runs the backward, by its plan or else in Python. It may empty `grads` and `saved`.
  variable_list Run(variable_list& grads, variable_list& saved, c10::ArrayRef<int64_t> numbers,
                    bool may_use_plan) {
    std::optional<Handoff> handoff;
    std::optional<variable_list> results;
    if (may_use_plan) results = RunPlan(grads, saved, numbers, handoff);
    if (!results) {
      results =
          BackwardInPython(grads, std::move(saved), {numbers.begin(), numbers.end()}, layout_);
    }
    // See CONTEXT_CHANGED in torch_triton_ffi/autograd/native.py.
    if (formula_->policy.backward_may_change_context && results->size() > num_outputs()) {
      results->pop_back();
      changed_context_ = true;
    }
    return std::move(*results);
  }

  // Runs the backward's plan, or returns nothing if Python must serve the call. The arguments
  // follow SCHEMA in torch_triton_ffi/autograd/backward_arguments.py.
  std::optional<variable_list> RunPlan(variable_list& grads, variable_list& saved,
                                       c10::ArrayRef<int64_t> numbers,
                                       std::optional<Handoff>& handoff) const {
    if (c10::GradMode::is_enabled() || HasDispatchModes()) return {};
    ForgetStalePlans();
    TorchFramework framework(formula_->backward_runner);
    for (variable_list* tensors : {&grads, &saved}) {
      if (std::ranges::any_of(*tensors, HasTangent)) return {};
      framework.AddList(tensors->size());
      for (const at::Tensor& tensor : *tensors) framework.AddTensor(tensor);
      if (formula_->policy.backward_frees_arguments) framework.ConsumeOnRun(*tensors);
    }
    framework.AddList(numbers.size());
    for (int64_t number : numbers) framework.AddInt(number);
    framework.AddText(std::to_string(layout_));
    if (!framework.Call()) {
      // An op's backward is called again through the dispatcher, and misses there. That is safe
      // even after a failure, because its plan writes only tensors that it has allocated. Any other
      // backward has its miss handed to Python.
      if (!formula_->policy.backward_is_op) handoff.emplace(std::move(framework.miss()));
      return {};
    }
    variable_list results;
    results.reserve(num_outputs());
    for (const c10::IValue& result : framework.TakeList()) {
      results.push_back(result.isTensor() ? result.toTensor() : at::Tensor());
    }
    return results;
  }

  std::shared_ptr<const Formula> formula_;
  int64_t layout_;
  bool materializes_grads_;
  std::vector<autograd::SavedVariable> saved_;
  c10::SmallVector<Source, 8> sources_;
  c10::SmallVector<int64_t, 4> numbers_;
  variable_list kept_;
  std::vector<int> kept_outputs_;  // For each of kept_, its output number or -1.
  at::Tensor object_holder_;
  std::atomic<bool> changed_context_ = false;
  // The number of threads that are unpacking, plus kReleased once the tensors are to be freed.
  static constexpr int kReleased = 1 << 30;
  std::atomic<int> unpacking_ = 0;
  mutable std::unique_ptr<Traced> traced_;
};

}  // namespace tff
