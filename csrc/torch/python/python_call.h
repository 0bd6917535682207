// What the entries share. An entry is a C++ object that Python calls by vectorcall, so that a warm
// call of an op, a launcher or a kernel runs no Python frame.
#pragma once

#include <torch/csrc/python_headers.h>

#include <ATen/core/ivalue.h>
#include <tff/framework.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <atomic>
#include <memory>
#include <optional>

namespace tff {

namespace py = pybind11;

// The arguments of a vectorcall.
struct PythonCall {
  PyObject* const* values;
  size_t positional_count;
  PyObject* keywords;  // a tuple of names, or null

  size_t keyword_count() const { return keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords); }
  std::span<PyObject* const> all() const { return {values, positional_count + keyword_count()}; }
  // The name of the keyword argument `values[index]`.
  PyObject* name_of(size_t index) const {
    return PyTuple_GET_ITEM(keywords, index - positional_count);
  }
  py::object PassTo(py::handle function) const;
  // Calls `function(first, ...)`.
  py::object PassTo(py::handle function, py::handle first) const;
};

// The base of every entry.
class Callable {
 public:
  virtual ~Callable() = default;
  virtual py::object Call(const PythonCall& call) = 0;
};

// Each is made from the dict that its caller in torch_triton_ffi passes. That outlives it, and
// the garbage collector sees it, so it should borrow the dict's values.
std::unique_ptr<Callable> MakeOpEntry(py::dict fields);
std::unique_ptr<Callable> MakeLauncherEntry(py::dict fields);
std::unique_ptr<Callable> MakeLauncherLookup(py::dict fields);
std::unique_ptr<Callable> MakeLauncherPlanCall(py::dict fields);
std::unique_ptr<Callable> MakeKernelEntry(py::dict fields);
std::unique_ptr<Callable> MakeFunctionEntry(py::dict fields);

// The module's other functions.
py::object TakeMiss();
py::object LookUpOpCall(py::handle runner, const std::string& op_name, py::tuple args,
                        py::dict kwargs);
// Runs the plan for a diverted call, and returns a list of its results or else its Miss.
py::object RunPlan(py::handle runner, const c10::FunctionSchema& schema, py::tuple args,
                   py::dict kwargs);
py::object MakeHostKernel(py::dict fields);
void WatchCallsOf(py::handle type, py::handle watcher);
void WatchUndefinedOps(py::object callback);
py::list TakeUndefinedOps();
py::object TensorAt(py::handle owner, uintptr_t address, at::ScalarType dtype, int gpu,
                    const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides);
py::object ReadDlPack(py::capsule capsule);
// Runs `function()`. Meanwhile, wherever `watched_files[file name]` is True, `on_call(frame, None)`
// hears of each frame that starts, and `on_call(frame, builtin)` of each builtin that one calls.
// Before Python 3.12, `on_instruction(frame)` hears of each instruction of the frames that have
// `f_trace_opcodes` set.
py::object CallWatched(py::handle function, py::handle on_call, py::handle on_instruction,
                       py::handle watched_files);
// These add the functions of frames.cc, state_guard.cc and outside_tensors.cc to the module.
void DefineFrameFunctions(py::module_& module);
void DefineStateFunctions(py::module_& module);
void DefineOutsideTensorFunctions(py::module_& module);

// All that a plan assumes of a tensor which is not an argument.
using TensorMetadata = c10::SmallVector<int64_t, 16>;
TensorMetadata MetadataOf(const at::Tensor& tensor);
// Whether autocast would use one cast of this tensor for several ops, as it does for a weight.
// Mirrored by `is_cast_once` in torch_triton_ffi/trace/inputs.py.
bool IsCastOnce(const at::Tensor& tensor);

// Takes a new reference, or raises Python's error if that is null.
inline py::object Steal(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline std::optional<int64_t> ReadInt(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

inline std::optional<std::string_view> ReadText(PyObject* object) {
  if (!PyUnicode_CheckExact(object)) return std::nullopt;
  Py_ssize_t size = 0;
  if (const char* text = PyUnicode_AsUTF8AndSize(object, &size)) return {{text, size_t(size)}};
  PyErr_Clear();
  return std::nullopt;
}

inline bool IsListOrTuple(PyObject* object) {
  return PyTuple_Check(object) || PyList_CheckExact(object);
}

inline std::span<PyObject* const> ItemsOf(PyObject* list_or_tuple) {
  return {PySequence_Fast_ITEMS(list_or_tuple), size_t(PySequence_Fast_GET_SIZE(list_or_tuple))};
}

// Unlike isinstance, it runs no Python.
inline bool IsOneOf(PyObject* object, py::handle types) {
  for (PyObject* type : ItemsOf(types.ptr())) {
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type))) return true;
  }
  return false;
}

// Whether its address says all about it. Mirrored by is_constant in kernel/arguments.py.
inline bool IsConstant(PyObject* object, py::handle types) {
  if (PyFunction_Check(object)) return PyFunction_GET_CLOSURE(object) == nullptr;
  if (!PyCFunction_Check(object)) return IsOneOf(object, types);
  PyObject* owner = PyCFunction_GET_SELF(object);
  return owner == nullptr || PyModule_Check(owner) || PyType_Check(owner);
}

// Python reads the count from this bytearray. It needs no GIL.
inline void CountIn(py::handle counter) {
  std::atomic_ref(*reinterpret_cast<int64_t*>(PyByteArray_AS_STRING(counter.ptr())))
      .fetch_add(1, std::memory_order_relaxed);
}

inline int64_t AddressOf(const void* object) { return reinterpret_cast<int64_t>(object); }

inline py::tuple ToTuple(std::span<const int64_t> words) {
  py::tuple tuple(words.size());
  for (size_t i = 0; i < words.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, Steal(PyLong_FromLongLong(words[i])).release().ptr());
  }
  return tuple;
}

py::object Unbox(c10::IValue value);

// ImportMissClass must have run, as it does when the module is imported.
py::object ToPython(const Miss& miss);
void ImportMissClass();

// As TVM-FFI converts them. These are slow.
tvm::ffi::Any FromPython(py::handle value);
py::object ThroughTvmFfi(tvm::ffi::AnyView value);

// Whether a function mode is on, other than the one that sets the default device.
bool IsWatchedByFunctionMode();

}  // namespace tff
