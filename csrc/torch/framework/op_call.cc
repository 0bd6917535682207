// Turns a dispatcher op into a function that a plan's call step can run.
#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/reflection/registry.h>

#include <bit>

#include "dispatch/gate.h"
#include "framework/torch_framework.h"

namespace tff {
namespace {

// How to build one argument of the op from the step's operands.
class ArgumentRecipe {
 public:
  // `spec` is ["tensor"], ["scalar"], ["text", str], ["device", str], ["dtype", bits] or ["list",
  // specs...].
  ArgumentRecipe(const ffi::Array<ffi::Any>& spec, c10::TypePtr type) {
    // A derivative passes an undefined tensor where a trace has seen None.
    if (type->kind() == c10::TypeKind::TensorType) constant_ = at::Tensor();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    const auto kind = spec[0].cast<ffi::String>();
    if (kind == "tensor") {
      kind_ = kTensor;
    } else if (kind == "scalar") {
      kind_ = type->kind() == c10::TypeKind::TensorType ? kNumberAsTensor : kScalar;
    } else if (kind == "list") {
      kind_ = kList;
      item_type_ = type->expectRef<c10::ListType>().getElementType();
      for (size_t i = 1; i < spec.size(); ++i) {
        items_.emplace_back(spec[i].cast<ffi::Array<ffi::Any>>(), item_type_);
      }
    } else if (kind == "dtype") {
      constant_ = ToScalarType(std::bit_cast<DLDataType>(spec[1].cast<int32_t>()));
    } else {
      const std::string text = spec[1].cast<std::string>();
      constant_ = kind == "device" ? c10::IValue(c10::Device(text)) : c10::IValue(text);
    }
  }

  c10::IValue Build(TorchFramework& framework, const ffi::AnyView*& operand) const {
    switch (kind_) {
      case kTensor:
        return framework.Escape(operand++->cast<int>());
      case kScalar:
        return ToIValue(*operand++);
      case kNumberAsTensor: {
        // As in `x + 2`: a number that takes no part in type promotion.
        const c10::IValue number = ToIValue(*operand++);
        if (number.isNone()) return constant_;
        return at::native::wrapped_scalar_tensor(number.toScalar());
      }
      case kList: {
        c10::impl::GenericList list(item_type_);
        for (const ArgumentRecipe& item : items_) list.push_back(item.Build(framework, operand));
        return list;
      }
      default:
        return constant_;
    }
  }

 private:
  enum Kind { kConstant, kTensor, kScalar, kNumberAsTensor, kList };

  Kind kind_ = kConstant;
  c10::IValue constant_;
  c10::TypePtr item_type_;
  std::vector<ArgumentRecipe> items_;
};

// Registers the op's name, so that handles of the op stay valid if it is undefined. If that does
// happen, the registration is never released: the host function runs next, and may call the op
// through a `torch.ops` entry that it still holds.
std::shared_ptr<c10::RegistrationHandleRAII> KeepName(const c10::OperatorName& name, Gate* gate) {
  const int64_t generation = gate ? gate->generation() : 0;
  return {new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerName(name)),
          [gate, generation](c10::RegistrationHandleRAII* handle) {
            if (gate == nullptr || gate->generation() == generation) delete handle;
          }};
}

// Calls one dispatcher op for a plan. The operands are the framework, then the leaves of the op's
// arguments, and then for each tensor among the results its slot, or None to drop it.
class OpCall {
 public:
  OpCall(const c10::OperatorName& name, const ffi::Array<ffi::Array<ffi::Any>>& specs)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(),
                                                           name.overload_name.c_str())),
        gate_(name.name.starts_with("aten::") ? nullptr : &Gate::Of(name.name)),
        generation_(gate_ ? gate_->generation() : 0),
        name_(KeepName(name, gate_)),
        schema_(op_.schema()) {
    for (size_t i = 0; i < specs.size(); ++i) {
      arguments_.emplace_back(specs[i], op_.schema().arguments().at(i).type());
    }
    // A bundle may come from an older torch, in which the op had fewer arguments.
    for (const c10::Argument& later : c10::ArrayRef(op_.schema().arguments()).slice(specs.size())) {
      TORCH_CHECK(later.default_value(), name, " now takes '", later.name(),
                  "' too. Save the bundle again with this torch.");
      defaults_.push_back(*later.default_value());
    }
  }

  void operator()(ffi::PackedArgs operands, ffi::Any*) const {
    TorchFramework& framework = TorchFramework::From(operands[0]);
    std::optional<Gate::Pass> pass;
    if (gate_ != nullptr) pass.emplace(*gate_, [](auto&& wait) { wait(); });
    TORCH_CHECK(HasSameSchema(), op_.operator_name(), " was defined again with another schema, or ",
                "removed, after a plan that calls it was made. Expected ", schema_,
                ". Repeat the call, or save that plan's bundle again.");
    const ffi::AnyView* operand = operands.data() + 1;
    torch::jit::Stack stack;
    stack.reserve(arguments_.size());
    for (const ArgumentRecipe& argument : arguments_) {
      stack.push_back(argument.Build(framework, operand));
    }
    stack.insert(stack.end(), defaults_.begin(), defaults_.end());
    {
      // The plan already holds the casts that autocast made when it was traced.
      c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      at::AutoDispatchBelowADInplaceOrView below_autograd;
      op_.callBoxed(stack);
    }
    const auto store = [&](const c10::IValue& result) {
      TORCH_CHECK(operand != operands.data() + operands.size(), op_.operator_name(),
                  " returned more tensors than its fake implementation does. Update its "
                  "register_fake.");
      const ffi::AnyView slot = *operand++;
      if (slot != nullptr && result.isTensor())
        framework.Escape(slot.cast<int>()) = result.toTensor();
    };
    for (const c10::IValue& result : stack) {
      if (result.isList()) {
        for (const c10::IValue& item : result.toListRef()) store(item);
      } else {
        store(result);
      }
    }
  }

 private:
  // Comparing whole schemas is slow, so it is done only for an op that is known to have been
  // undefined. Nothing reports that in a process with no Python, where the count of arguments
  // still keeps the call within its stack. See Note [Undefined ops] in undefined_ops.h.
  bool HasSameSchema() const {
    if (!op_.hasSchema()) return false;
    if (gate_ != nullptr && gate_->generation() != generation_) return op_.schema() == schema_;
    return op_.schema().arguments().size() == schema_.arguments().size();
  }

  c10::OperatorHandle op_;
  Gate* gate_;
  int64_t generation_;
  std::shared_ptr<c10::RegistrationHandleRAII> name_;
  c10::FunctionSchema schema_;
  std::vector<ArgumentRecipe> arguments_;
  std::vector<c10::IValue> defaults_;
};

ffi::Function BindOp(std::string name, std::string overload,
                     ffi::Array<ffi::Array<ffi::Any>> specs) {
  return ffi::Function::FromPacked(OpCall({name, overload}, specs));
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() { ffi::reflection::GlobalDef().def("tff.torch.bind_op", BindOp); }

}  // namespace tff
