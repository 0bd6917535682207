// The entry from Python to a dispatcher op.
//
// It boxes the common argument types itself. Every other call, each bad one included, goes to
// torch's own entry, so overrides and error messages are torch's.
#include "python/python_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>

#include <algorithm>

#include "dispatch/dispatch.h"
#include "dispatch/gate.h"

namespace tff {
namespace {

using c10::TypeKind;
using torch::jit::Stack;

// The kind of a parameter's type, ignoring Optional. Box converts only lists of ints, so any other
// list counts as AnyType, whose calls go to torch's entry.
TypeKind KindOf(const c10::Type& type) {
  if (type.kind() == TypeKind::OptionalType) return KindOf(*type.containedType(0));
  if (type.kind() != TypeKind::ListType) return type.kind();
  const TypeKind item = type.containedType(0)->kind();
  const bool has_ints = item == TypeKind::IntType || item == TypeKind::SymIntType;
  return has_ints ? TypeKind::ListType : TypeKind::AnyType;
}

// Torch reserves the most negative integers for symbolic ones.
std::optional<int64_t> ReadSymInt(PyObject* object) {
  const std::optional<int64_t> value = ReadInt(object);
  return value && c10::SymInt::check_range(*value) ? value : std::nullopt;
}

// Pushes `object` on the stack if it has exactly the expected type, and returns whether it did.
bool Box(TypeKind kind, PyObject* object, Stack& stack) {
  const auto push = [&](auto&& value) {
    stack.emplace_back(std::forward<decltype(value)>(value));
    return true;
  };
  switch (kind) {
    case TypeKind::TensorType:
      return THPVariable_CheckExact(object) && push(THPVariable_Unpack(object));
    case TypeKind::FloatType:
      if (PyFloat_CheckExact(object)) return push(PyFloat_AS_DOUBLE(object));
      [[fallthrough]];
    case TypeKind::IntType:
    case TypeKind::SymIntType: {
      const std::optional<int64_t> value = ReadSymInt(object);
      return value &&
             (kind == TypeKind::FloatType ? push(static_cast<double>(*value)) : push(*value));
    }
    case TypeKind::BoolType:
      return PyBool_Check(object) && push(object == Py_True);
    case TypeKind::ScalarTypeType:
      return THPDtype_Check(object) && push(reinterpret_cast<THPDtype*>(object)->scalar_type);
    case TypeKind::DeviceObjType:
      return THPDevice_Check(object) && push(reinterpret_cast<THPDevice*>(object)->device);
    case TypeKind::StringType:
      return PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object) &&
             push(py::handle(object).cast<std::string>());
    case TypeKind::ListType: {
      if (!IsListOrTuple(object)) return false;
      c10::List<int64_t> list;
      for (PyObject* item : ItemsOf(object)) {
        const std::optional<int64_t> value = ReadSymInt(item);
        if (!value) return false;
        list.push_back(*value);
      }
      return push(std::move(list));
    }
    default:
      return false;
  }
}

// When Unbox can convert a result, from the best case to the worst.
enum class Unboxes { kAlways, kWithoutModes, kNever };

Unboxes WhenUnboxes(const c10::Type& type) {
  switch (type.kind()) {
    case TypeKind::OptionalType:
    case TypeKind::ListType:
      return WhenUnboxes(*type.containedType(0));
    case TypeKind::TensorType:
      return Unboxes::kAlways;
    case TypeKind::IntType:
    case TypeKind::SymIntType:
    case TypeKind::FloatType:
    case TypeKind::BoolType:
      return Unboxes::kWithoutModes;  // Under a dispatch mode it could be a SymInt.
    default:
      return Unboxes::kNever;
  }
}

// What Python calls for an op object or its `torch.ops` entry. It passes the op's gate, boxes the
// arguments, and calls the dispatcher without the GIL.
class OpEntry final : public Callable {
 public:
  OpEntry(const std::string& name, py::dict fields)
      : op_(FindOp(name)),
        name_(c10::Dispatcher::singleton().registerName(op_.operator_name())),
        gate_(Gate::Of(name)),
        torchs_entry_(fields["torchs_entry"].ptr()),
        is_undefined_(PyByteArray_AS_STRING(fields["is_undefined"].ptr())),
        find_successor_(fields["find_successor"].ptr()),
        result_count_(op_.schema().returns().size()) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      parameters_.push_back({Steal(PyUnicode_InternFromString(argument.name().c_str())),
                             KindOf(*argument.real_type()),
                             argument.type()->kind() == TypeKind::OptionalType,
                             argument.default_value()});
      if (!argument.kwarg_only()) ++positional_count_;
    }
    for (const c10::Argument& result : op_.schema().returns()) {
      unboxes_ = std::max(unboxes_, WhenUnboxes(*result.real_type()));
    }
  }

  py::object Call(const PythonCall& call) override {
    const Gate::Pass pass(gate_, [](auto&& wait) {
      py::gil_scoped_release no_gil;
      wait();
    });
    if (*is_undefined_) [[unlikely]]
      return call.PassTo(find_successor_());
    Stack stack;
    if (at::impl::torch_function_mode_enabled() ||
        (unboxes_ != Unboxes::kAlways &&
         (unboxes_ == Unboxes::kNever || c10::impl::dispatch_mode_enabled())) ||
        !Bind(call, stack)) {
      return call.PassTo(torchs_entry_);
    }
    {
      // When C++ drops its last reference to a tensor, torch takes the GIL to release the Python
      // object. Holding references makes that happen after the call, when we have the GIL anyway,
      // rather than inside the kernel.
      c10::SmallVector<at::Tensor, 8> held;
      for (const c10::IValue& argument : stack) {
        if (argument.isTensor()) held.push_back(argument.toTensor());
      }
      py::gil_scoped_release no_gil;
      op_.callBoxed(stack);
    }
    if (stack.empty()) return py::none();
    if (stack.size() == 1) return Unbox(std::move(stack[0]));
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) results[i] = Unbox(std::move(stack[i]));
    return results;
  }

 private:
  struct Parameter {
    py::object name;
    TypeKind kind;
    bool optional;
    std::optional<c10::IValue> default_value;
  };

  // Matches a call's arguments to the schema and boxes them. Returns false if it cannot.
  bool Bind(const PythonCall& call, Stack& stack) const {
    const size_t count = call.positional_count;
    if (count > positional_count_) return false;
    size_t keywords_used = 0;
    stack.reserve(parameters_.size() + result_count_);
    for (const Parameter& parameter : parameters_) {
      PyObject* given = stack.size() < count ? call.values[stack.size()] : nullptr;
      for (size_t i = count; given == nullptr && i < call.all().size(); ++i) {
        if (call.name_of(i) != parameter.name.ptr()) continue;
        given = call.values[i];
        ++keywords_used;
      }
      if (given == nullptr) {
        if (!parameter.default_value) return false;
        stack.push_back(*parameter.default_value);
      } else if (given == Py_None && parameter.optional) {
        stack.emplace_back();
      } else if (!Box(parameter.kind, given, stack)) {
        return false;
      }
    }
    return keywords_used == call.keyword_count();
  }

  c10::OperatorHandle op_;
  c10::RegistrationHandleRAII name_;  // Keeps `op_` valid if the op is defined again.
  Gate& gate_;
  py::handle torchs_entry_;
  const char* is_undefined_;
  py::handle find_successor_;  // Returns the op that has this name now.
  size_t result_count_;
  std::vector<Parameter> parameters_;
  size_t positional_count_ = 0;
  Unboxes unboxes_ = Unboxes::kAlways;
};

}  // namespace

std::unique_ptr<Callable> MakeOpEntry(py::dict fields) {
  return std::make_unique<OpEntry>(fields["name"].cast<std::string>(), fields);
}

}  // namespace tff
