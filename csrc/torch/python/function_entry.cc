// The entries from Python to TVM-FFI functions: the entry of a NativeFunction, and a hook on calls
// of any tvm_ffi.Function, so that a trace sees them.
#include "ffi/ffi_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <tvm/ffi/container/array.h>

namespace tff {
namespace {

// Whether the caller may be a host function that is being recorded, traced or run on fake tensors.
bool MayBeTraced(std::span<PyObject* const> arguments) {
  return at::impl::torch_function_mode_enabled() || HasDispatchModes() ||
         std::ranges::any_of(arguments, [](PyObject* object) {
           return THPVariable_CheckExact(object) &&
                  !IsPlain(*THPVariable_Unpack(object).unsafeGetTensorImpl());
         });
}

// Calls a NativeFunction of direct/function.py. A call that needs Python, such as one with
// keywords, goes to `in_python`. If that is None, Python has already seen the call, and it always
// runs here.
class FunctionEntry final : public Callable {
 public:
  explicit FunctionEntry(py::dict fields)
      : function_(FromPython(fields["function"]).cast<ffi::Function>()),
        name_(fields["name"].cast<std::string>()),
        parameter_count_(fields["parameter_count"].cast<size_t>()),
        defaults_(fields["defaults"].ptr()),
        in_python_(fields["in_python"].ptr()) {}

  py::object Call(const PythonCall& call) override {
    if (may_decline() && (call.keyword_count() != 0 || MayBeTraced(call.all()))) {
      return call.PassTo(in_python_);
    }
    auto defaults = ItemsOf(defaults_.ptr());
    const size_t missing = parameter_count_ - call.positional_count;
    defaults = defaults.last(missing <= defaults.size() ? missing : 0);
    FfiCall ffi_call;
    for (const auto objects : {call.all(), defaults}) {
      for (PyObject* object : objects) {
        std::optional<ffi::Any> value = Read(ffi_call, object, 0);
        if (!value) return call.PassTo(in_python_);
        ffi_call.Add(std::move(*value));
      }
    }
    ffi::Any result;
    {
      py::gil_scoped_release no_gil;
      result = ffi_call.Run(function_, name_);
    }
    return ToPython(result);
  }

 private:
  bool may_decline() const { return !in_python_.is_none(); }

  // Converts one argument. Returns nothing if the call must go to `in_python`.
  std::optional<ffi::Any> Read(FfiCall& call, PyObject* object, int depth) const {
    if (THPVariable_Check(object)) {
      const at::Tensor& tensor = THPVariable_Unpack(object);
      if (may_decline() && !IsPlain(*tensor.unsafeGetTensorImpl())) return std::nullopt;
      try {
        return call.Share(tensor);
      } catch (...) {
        RethrowForPython(name_);
      }
    }
    if (const auto number = ReadInt(object)) return ffi::Any(*number);
    if (PyFloat_CheckExact(object)) return ffi::Any(PyFloat_AS_DOUBLE(object));
    if (PyBool_Check(object)) return ffi::Any(object == Py_True);
    if (object == Py_None) return ffi::Any();
    if (const auto text = ReadText(object))
      return ffi::Any(ffi::String(text->data(), text->size()));
    if (THPDevice_Check(object)) return call.Share(reinterpret_cast<THPDevice*>(object)->device);
    if (THPDtype_Check(object)) {
      const auto dtype = ToDlType(reinterpret_cast<THPDtype*>(object)->scalar_type);
      if (dtype) return ffi::Any(*dtype);
    }
    if (depth < 8 && IsListOrTuple(object)) {
      ffi::Array<ffi::Any> items;
      for (py::handle item : py::handle(object)) {
        std::optional<ffi::Any> value = Read(call, item.ptr(), depth + 1);
        if (!value) return std::nullopt;
        items.push_back(*value);
      }
      return ffi::Any(items);
    }
    if (may_decline()) return std::nullopt;
    return FromPython(object);
  }

  ffi::Function function_;
  std::string name_;
  size_t parameter_count_;
  py::handle defaults_, in_python_;
};

ternaryfunc unwatched_call = nullptr;
PyObject* call_watcher = nullptr;

PyObject* WatchedCall(PyObject* function, PyObject* arguments, PyObject* keywords) {
  // `function(*args, **{})` passes an empty dict.
  if ((keywords != nullptr && PyDict_GET_SIZE(keywords) != 0) || !MayBeTraced(ItemsOf(arguments))) {
    return unwatched_call(function, arguments, keywords);
  }
  return PyObject_CallFunctionObjArgs(call_watcher, function, arguments, nullptr);
}

}  // namespace

std::unique_ptr<Callable> MakeFunctionEntry(py::dict fields) {
  return std::make_unique<FunctionEntry>(fields);
}

// Sends calls that may be traced to `watcher(function, args)`. Python cannot set `__call__` on an
// extension type, so this sets the type's slot. The `__call__` attribute still makes the plain
// call.
void WatchCallsOf(py::handle type, py::handle watcher) {
  if (call_watcher != nullptr) return;
  call_watcher = watcher.inc_ref().ptr();
  unwatched_call = std::exchange(reinterpret_cast<PyTypeObject*>(type.ptr())->tp_call, WatchedCall);
}

}  // namespace tff
