// The autograd node of a call on plain tensors. Only autograd.cc includes it, because torch's
// autograd headers take long to compile. See Note [Packed context] in
// torch_triton_ffi/autograd/layout.py.
#ifndef TFF_TORCH_BACKWARD_NODE_H_
#define TFF_TORCH_BACKWARD_NODE_H_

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

// What the nodes of one op share.
struct Formula {
  std::string node_name;
  ffi::Function backward_runner;
  std::string intermediate_error;
  // Only a launcher has it. Its backward may write anything, and is no op.
  std::optional<std::string> changed_context_error;

  bool is_launchers() const { return changed_context_error.has_value(); }
};

// Runs the formula by whichever route suits: it makes plans, builds graphs and can be traced.
inline variable_list BackwardInPython(const variable_list& grads, const variable_list& saved,
                                      const std::vector<c10::SymInt>& numbers, int64_t layout) {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("tff::_backward_in_python", "");
  c10::List<std::optional<at::Tensor>> optional_grads;
  for (const at::Tensor& grad : grads) {
    optional_grads.push_back(grad.defined() ? std::optional(grad) : std::nullopt);
  }
  torch::jit::Stack stack{optional_grads, saved, numbers, layout};
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  variable_list results;
  for (const c10::IValue& result : stack[0].toListRef()) {
    results.push_back(result.isTensor() ? result.toTensor() : at::Tensor());
  }
  return results;
}

class BackwardNode final : public autograd::Node {
 public:
  enum class Source : char { kInput, kOutput, kIntermediate, kKept };

  BackwardNode(std::shared_ptr<const Formula> formula, autograd::edge_list&& edges, int64_t layout,
               bool materializes_grads, c10::ArrayRef<c10::IValue> numbers)
      : Node(std::move(edges)),
        formula_(std::move(formula)),
        layout_(layout),
        materializes_grads_(materializes_grads) {
    for (const c10::IValue& number : numbers) numbers_.push_back(number.toInt());
  }

  void Save(const at::Tensor& tensor, Source source) {
    saved_.emplace_back(tensor, source == Source::kOutput);
    sources_.push_back(source);
  }
  // As an attribute of a Function's ctx is: unchecked, and past the backward.
  void Keep(const at::Tensor& tensor, bool is_output) {
    Save(at::Tensor(), Source::kKept);
    // An output holds this node, so it is kept without its history.
    kept_.push_back(is_output ? tensor.variable_data() : tensor);
    kept_outputs_.push_back(is_output ? static_cast<int>(tensor.output_nr()) : -1);
  }
  // Unlike a saved tensor, this is hidden from hooks, whose copy would not hold its objects.
  void KeepObjects(at::Tensor holder) { object_holder_ = std::move(holder); }

  std::string name() const override { return formula_->node_name; }

  void release_variables() override {
    if (unpacking_.fetch_or(kReleased) == 0) ResetSaved();
  }

  variable_list apply(variable_list&& grads) override {
    variable_list saved = Unpack();
    TORCH_CHECK(!changed_context_, *formula_->changed_context_error);
    for (size_t i = 0; materializes_grads_ && i < grads.size(); ++i) {
      if (!grads[i].defined()) grads[i] = input_metadata(i).zeros_like();
    }
    if (c10::GradMode::is_enabled() && !formula_->is_launchers()) {
      RefuseGradientsOfIntermediates(saved);
    }
    std::optional<Handoff> handoff;
    std::optional<variable_list> results = RunPlan(grads, saved, handoff);
    if (!results) {
      results = BackwardInPython(grads, saved, {numbers_.begin(), numbers_.end()}, layout_);
    }
    // A launcher's backward gives one result too many if it has changed its ctx.
    if (results->size() > num_outputs()) {
      results->pop_back();
      changed_context_ = true;
    }
    return std::move(*results);
  }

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
        /*is_custom_function=*/true, /*is_traceable=*/!formula_->is_launchers());
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    variable_list results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, grads, std::move(packed).vec(),
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    each_field([&](auto& field) { swap.after(field); });
    return results;
  }

 private:
  // What compiled autograd makes inputs of its graph.
  struct Traced {
    std::vector<c10::IValue> numbers;
    std::vector<autograd::VariableInfo> zeros;
  };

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

  at::Tensor Kept(size_t index) {
    if (kept_outputs_[index] < 0) return kept_[index];
    const at::Tensor output = kept_[index].variable_data();
    autograd::impl::set_gradient_edge(output, autograd::Edge(getptr(), kept_outputs_[index]));
    return output;
  }

  void ResetSaved() {
    for (autograd::SavedVariable& saved : saved_) saved.reset_data();
  }

  // Unpacking runs the user's saved-tensor hooks, so it holds no lock. If another thread releases
  // the saved tensors meanwhile, the last thread to finish unpacking frees them.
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

  // No formula says how an intermediate depends on the inputs, so it must not pass for a constant.
  void RefuseGradientsOfIntermediates(variable_list& saved) const {
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (sources_[i] != Source::kIntermediate) continue;
      if (!autograd::isDifferentiableType(saved[i].scalar_type())) continue;
      saved[i] = saved[i].detach();
      autograd::set_history(saved[i], MakeNode<autograd::Error>(formula_->intermediate_error,
                                                                autograd::edge_list(next_edges())));
    }
  }

  // Its arguments are those of the op's hidden backward.
  std::optional<variable_list> RunPlan(const variable_list& grads, const variable_list& saved,
                                       std::optional<Handoff>& handoff) const {
    if (c10::GradMode::is_enabled() || HasDispatchModes()) return {};
    ForgetStalePlans();
    TorchFramework framework(formula_->backward_runner);
    for (const variable_list* tensors : {&grads, &saved}) {
      if (std::ranges::any_of(*tensors, HasTangent)) return {};
      framework.AddList(tensors->size());
      for (const at::Tensor& tensor : *tensors) framework.AddTensor(tensor);
    }
    framework.AddList(numbers_.size());
    for (int64_t number : numbers_) framework.AddInt(number);
    framework.AddText(std::to_string(layout_));
    if (!framework.Call()) {
      // An op's backward is called again through the dispatcher, and misses there. That is safe
      // even after a failure, because its plan writes only tensors that it has allocated.
      if (formula_->is_launchers()) handoff.emplace(std::move(framework.miss()));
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
  std::vector<int> kept_outputs_;  // which output each is, or -1
  at::Tensor object_holder_;
  std::atomic<bool> changed_context_ = false;
  // The number of threads that are unpacking, plus kReleased once the tensors are to be freed.
  static constexpr int kReleased = 1 << 30;
  std::atomic<int> unpacking_ = 0;
  mutable std::unique_ptr<Traced> traced_;
};

}  // namespace tff

#endif  // TFF_TORCH_BACKWARD_NODE_H_
