// The Python module: a vectorcall entry to a dispatcher op.
//
// It boxes the common argument types itself. Every other call, each bad one included, goes to the
// op's torch.ops overload, so overrides and error messages are torch's own.
#include <torch/csrc/python_headers.h>

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <structmember.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <memory>
#include <vector>

namespace tff {
namespace {

namespace py = pybind11;
using torch::jit::Stack;

enum class Kind { kTensor, kInt, kFloat, kBool, kDtype, kDevice, kString, kIntList, kOther };

Kind KindOf(const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::OptionalType:
      return KindOf(*type.containedType(0));
    case c10::TypeKind::ListType:
      return KindOf(*type.containedType(0)) == Kind::kInt &&
                     type.containedType(0)->kind() != c10::TypeKind::OptionalType
                 ? Kind::kIntList
                 : Kind::kOther;
    case c10::TypeKind::TensorType:
      return Kind::kTensor;
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return Kind::kInt;
    case c10::TypeKind::FloatType:
      return Kind::kFloat;
    case c10::TypeKind::BoolType:
      return Kind::kBool;
    case c10::TypeKind::ScalarTypeType:
      return Kind::kDtype;
    case c10::TypeKind::DeviceObjType:
      return Kind::kDevice;
    case c10::TypeKind::StringType:
      return Kind::kString;
    default:
      return Kind::kOther;
  }
}

std::optional<int64_t> ReadInt(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  // Torch reserves the most negative integers for symbolic ones.
  if (overflow != 0 || !c10::SymInt::check_range(value)) return std::nullopt;
  return value;
}

// Pushes `object` if it is plainly of this kind.
bool Box(Kind kind, PyObject* object, Stack& stack) {
  const auto push = [&](auto&& value) {
    stack.emplace_back(std::forward<decltype(value)>(value));
    return true;
  };
  switch (kind) {
    case Kind::kTensor:
      return THPVariable_CheckExact(object) && push(THPVariable_Unpack(object));
    case Kind::kFloat:
      if (PyFloat_CheckExact(object)) return push(PyFloat_AS_DOUBLE(object));
      [[fallthrough]];
    case Kind::kInt: {
      const std::optional<int64_t> value = ReadInt(object);
      return value && (kind == Kind::kInt ? push(*value) : push(static_cast<double>(*value)));
    }
    case Kind::kBool:
      return PyBool_Check(object) && push(object == Py_True);
    case Kind::kDtype:
      return THPDtype_Check(object) && push(reinterpret_cast<THPDtype*>(object)->scalar_type);
    case Kind::kDevice:
      return THPDevice_Check(object) && push(reinterpret_cast<THPDevice*>(object)->device);
    case Kind::kString:
      return PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object) &&
             push(py::handle(object).cast<std::string>());
    case Kind::kIntList: {
      if (!PyList_CheckExact(object) && !PyTuple_Check(object)) return false;
      c10::List<int64_t> list;
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
        const std::optional<int64_t> item = ReadInt(PySequence_Fast_GET_ITEM(object, i));
        if (!item) return false;
        list.push_back(*item);
      }
      return push(std::move(list));
    }
    default:
      return false;
  }
}

py::object Unbox(c10::IValue value) {
  if (value.isTensor()) {
    PyObject* tensor = THPVariable_Wrap(std::move(value).toTensor());
    if (tensor == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(tensor);
  }
  if (value.isList()) {
    py::list list;
    for (const c10::IValue& item : value.toListRef()) list.append(Unbox(item));
    return list;
  }
  if (value.isNone()) return py::none();
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isDouble()) return py::float_(value.toDouble());
  return py::int_(value.toInt());
}

// What Unbox can convert, whatever a dispatch mode returns: numbers could come back symbolic.
bool HoldsOnlyTensors(const c10::Type& type) {
  if (type.containedTypes().size() == 1) return HoldsOnlyTensors(*type.containedType(0));
  return type.kind() == c10::TypeKind::TensorType;
}

class Caller {
 public:
  Caller(const char* name, py::object overload)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")),
        name_(c10::Dispatcher::singleton().registerName(op_.operator_name())),
        overload_(std::move(overload)) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      parameters_.push_back(
          {py::reinterpret_steal<py::object>(PyUnicode_InternFromString(argument.name().c_str())),
           KindOf(*argument.real_type()), argument.type()->kind() == c10::TypeKind::OptionalType,
           argument.default_value()});
      if (!argument.kwarg_only()) ++positional_count_;
    }
    for (const c10::Argument& result : op_.schema().returns()) {
      may_return_numbers_ |= !HoldsOnlyTensors(*result.type());
    }
  }

  PyObject* Call(PyObject* const* arguments, size_t flags, PyObject* keywords) const {
    Stack stack;
    if (at::impl::torch_function_mode_enabled() ||
        (may_return_numbers_ && c10::impl::dispatch_mode_enabled()) ||
        !Bind(arguments, PyVectorcall_NARGS(flags), keywords, stack)) {
      return PyObject_Vectorcall(overload_.ptr(), arguments, flags, keywords);
    }
    {
      // When C++ drops its last reference to a tensor, torch takes the GIL to release the Python
      // object. These make that happen here, with the GIL held, rather than inside the kernel.
      c10::SmallVector<at::Tensor, 8> held;
      for (const c10::IValue& argument : stack) {
        if (argument.isTensor()) held.push_back(argument.toTensor());
      }
      py::gil_scoped_release no_gil;
      op_.callBoxed(stack);
    }
    if (stack.empty()) Py_RETURN_NONE;
    if (stack.size() == 1) return Unbox(std::move(stack[0])).release().ptr();
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) results[i] = Unbox(std::move(stack[i]));
    return results.release().ptr();
  }

 private:
  struct Parameter {
    py::object name;
    Kind kind;
    bool optional;
    std::optional<c10::IValue> default_value;
  };

  bool Bind(PyObject* const* arguments, size_t count, PyObject* keywords, Stack& stack) const {
    if (count > positional_count_) return false;
    const size_t keyword_count = keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords);
    size_t keywords_used = 0;
    stack.reserve(parameters_.size());
    for (const Parameter& parameter : parameters_) {
      PyObject* given = stack.size() < count ? arguments[stack.size()] : nullptr;
      for (size_t k = 0; given == nullptr && k < keyword_count; ++k) {
        if (PyTuple_GET_ITEM(keywords, k) != parameter.name.ptr()) continue;
        given = arguments[count + k];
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
    return keywords_used == keyword_count;
  }

  c10::OperatorHandle op_;
  c10::RegistrationHandleRAII name_;  // keeps `op_` valid if the op is defined again
  py::object overload_;
  std::vector<Parameter> parameters_;
  size_t positional_count_ = 0;
  bool may_return_numbers_ = false;
};

struct Entry {
  PyObject base;
  vectorcallfunc vectorcall;
  Caller* caller;
};

PyObject* CallEntry(PyObject* self, PyObject* const* arguments, size_t flags, PyObject* keywords) {
  HANDLE_TH_ERRORS
  return reinterpret_cast<Entry*>(self)->caller->Call(arguments, flags, keywords);
  END_HANDLE_TH_ERRORS
}

// Entry(qualified_name, overload)
PyObject* NewEntry(PyTypeObject* type, PyObject* arguments, PyObject*) {
  HANDLE_TH_ERRORS
  const char* name = nullptr;
  PyObject* overload = nullptr;
  if (!PyArg_ParseTuple(arguments, "sO", &name, &overload)) return nullptr;
  auto caller = std::make_unique<Caller>(name, py::reinterpret_borrow<py::object>(overload));
  auto* entry = reinterpret_cast<Entry*>(type->tp_alloc(type, 0));
  if (entry == nullptr) return nullptr;
  entry->vectorcall = CallEntry;
  entry->caller = caller.release();
  return &entry->base;
  END_HANDLE_TH_ERRORS
}

void DeleteEntry(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete reinterpret_cast<Entry*>(self)->caller;
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* CallThroughEntry(PyObject* self, PyObject* arguments, PyObject* keywords) {
  static PyObject* const attribute = PyUnicode_InternFromString("_entry");
  const auto entry = py::reinterpret_steal<py::object>(PyObject_GetAttr(self, attribute));
  return entry ? PyObject_Call(entry.ptr(), arguments, keywords) : nullptr;
}

// Makes `instance(...)` call `instance._entry(...)` with no Python frame. The class keeps its
// Python `__call__`, which is what Dynamo looks up and traces.
PyObject* RouteCallsToEntry(PyObject*, PyObject* type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a class");
  reinterpret_cast<PyTypeObject*>(type)->tp_call = CallThroughEntry;
  Py_RETURN_NONE;
}

PyMemberDef entry_members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Entry, vectorcall), READONLY, nullptr}, {}};
PyType_Slot entry_slots[] = {{Py_tp_new, reinterpret_cast<void*>(NewEntry)},
                             {Py_tp_dealloc, reinterpret_cast<void*>(DeleteEntry)},
                             {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                             {Py_tp_members, entry_members},
                             {}};
PyType_Spec entry_spec = {"tff_torch.Entry", sizeof(Entry), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL, entry_slots};
PyMethodDef methods[] = {{"route_calls_to_entry", RouteCallsToEntry, METH_O, nullptr}, {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "tff_torch", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace tff

PyMODINIT_FUNC PyInit_tff_torch() {
  namespace py = pybind11;
  auto module = py::reinterpret_steal<py::object>(PyModule_Create(&tff::definition));
  const auto entry = py::reinterpret_steal<py::object>(PyType_FromSpec(&tff::entry_spec));
  if (!module || !entry || PyModule_AddObjectRef(module.ptr(), "Entry", entry.ptr()) < 0) {
    return nullptr;
  }
  return module.release().ptr();
}
