// The Python module, whose one class makes a Callable callable by vectorcall.
#include "python/python_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <structmember.h>
#include <tvm/ffi/reflection/registry.h>

#include "dispatch/gate.h"
#include "dispatch/undefined_ops.h"

namespace tff {
namespace {

// Python and the bridge pass each other a TVM-FFI value by leaving it here.
thread_local tvm::ffi::Any lent_value;

struct Entry {
  PyObject base;
  vectorcallfunc vectorcall;
  Callable* callable;
  PyObject* fields;
};

// For torch_triton_ffi/_native/shutdown.py. The GIL guards both.
int64_t calls_in_flight = 0;
PyObject* before_each_call = nullptr;

struct InFlight {
  InFlight() { ++calls_in_flight; }
  ~InFlight() { --calls_in_flight; }
};

PyObject* CallEntry(PyObject* self, PyObject* const* arguments, size_t flags, PyObject* keywords) {
  HANDLE_TH_ERRORS
  if (before_each_call != nullptr) [[unlikely]]
    Steal(PyObject_CallNoArgs(before_each_call));
  const InFlight in_flight;
  ForgetStalePlans();
  const PythonCall call{arguments, static_cast<size_t>(PyVectorcall_NARGS(flags)), keywords};
  return reinterpret_cast<Entry*>(self)->callable->Call(call).release().ptr();
  END_HANDLE_TH_ERRORS
}

// Entry(kind, fields)
PyObject* NewEntry(PyTypeObject* type, PyObject* arguments, PyObject*) {
  HANDLE_TH_ERRORS
  const auto [kind, fields] = py::handle(arguments).cast<std::pair<std::string, py::dict>>();
  auto callable = kind == "op"         ? MakeOpEntry(fields)
                  : kind == "launcher" ? MakeLauncherEntry(fields)
                  : kind == "lookup"   ? MakeLauncherLookup(fields)
                  : kind == "function" ? MakeFunctionEntry(fields)
                                       : MakeKernelEntry(fields);
  auto* entry = reinterpret_cast<Entry*>(type->tp_alloc(type, 0));
  if (entry == nullptr) return nullptr;
  entry->vectorcall = CallEntry;
  entry->callable = callable.release();
  entry->fields = py::handle(fields).inc_ref().ptr();
  return &entry->base;
  END_HANDLE_TH_ERRORS
}

int VisitEntry(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(reinterpret_cast<Entry*>(self)->fields);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void DeleteEntry(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  delete reinterpret_cast<Entry*>(self)->callable;
  Py_XDECREF(reinterpret_cast<Entry*>(self)->fields);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* CallThroughEntry(PyObject* self, PyObject* arguments, PyObject* keywords) {
  static PyObject* const attribute = PyUnicode_InternFromString("_entry");
  const auto entry = py::reinterpret_steal<py::object>(PyObject_GetAttr(self, attribute));
  if (!entry) return nullptr;
  if (Py_TYPE(entry.ptr())->tp_new != NewEntry || (keywords && PyDict_GET_SIZE(keywords) != 0)) {
    return PyObject_Call(entry.ptr(), arguments, keywords);
  }
  return CallEntry(entry.ptr(), &PyTuple_GET_ITEM(arguments, 0), PyTuple_GET_SIZE(arguments),
                   nullptr);
}

// Makes `instance(...)` call `instance._entry(...)` with no Python frame. The class keeps its
// Python `__call__`, which is what Dynamo looks up and traces.
PyObject* RouteCallsToEntry(PyObject*, PyObject* type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a class");
  reinterpret_cast<PyTypeObject*>(type)->tp_call = CallThroughEntry;
  Py_RETURN_NONE;
}

// Torch's Python functions take a device guard, even for a fake tensor. Only for use with no GPU.
// Gives whether it was pretending before.
bool PretendGpu(bool pretends) {
  static const c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> nothing;
  auto& registered = c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)];
  static const auto* const real = registered.load();
  return registered.exchange(pretends ? &nothing : real) == &nothing;
}

template <auto kMethod>
py::cpp_function OnGateNamed() {
  return py::cpp_function([](std::string_view name) { return (Gate::Of(name).*kMethod)(); });
}

PyMemberDef entry_members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Entry, vectorcall), READONLY, nullptr}, {}};
PyType_Slot entry_slots[] = {{Py_tp_new, reinterpret_cast<void*>(NewEntry)},
                             {Py_tp_dealloc, reinterpret_cast<void*>(DeleteEntry)},
                             {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                             {Py_tp_traverse, reinterpret_cast<void*>(VisitEntry)},
                             {Py_tp_members, entry_members},
                             {}};
PyType_Spec entry_spec = {"tff_torch.Entry", sizeof(Entry), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                          entry_slots};
PyMethodDef methods[] = {{"route_calls_to_entry", RouteCallsToEntry, METH_O, nullptr}, {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "tff_torch", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

py::object PythonCall::PassTo(py::handle function) const {
  return Steal(PyObject_Vectorcall(function.ptr(), values, positional_count, keywords));
}

py::object PythonCall::PassTo(py::handle function, py::handle first) const {
  c10::SmallVector<PyObject*, 16> longer{first.ptr()};
  longer.append(all().begin(), all().end());
  return PythonCall{longer.data(), positional_count + 1, keywords}.PassTo(function);
}

py::object Unbox(c10::IValue value) {
  if (value.isTensor()) return Steal(THPVariable_Wrap(std::move(value).toTensor()));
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

tvm::ffi::Any FromPython(py::handle value) {
  py::module_::import("tvm_ffi").attr("get_global_func")("tff.torch.lend")(value);
  return std::move(lent_value);
}

py::object ThroughTvmFfi(tvm::ffi::AnyView value) {
  const py::object take = py::module_::import("tvm_ffi").attr("get_global_func")("tff.torch.take");
  lent_value = value;
  return take();
}

bool IsWatchedByFunctionMode() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  if (!at::impl::torch_function_mode_enabled()) return false;
  const auto& mode = Modes::get_stack_at(0);
  const std::string_view type = Py_TYPE(mode->ptr(&mode->pyinterpreter()))->tp_name;
  return Modes::stack_len() != 1 || type != "DeviceContext";
}

TVM_FFI_STATIC_INIT_BLOCK() {
  tvm::ffi::reflection::GlobalDef()
      .def("tff.torch.lend", [](tvm::ffi::Any value) { lent_value = value; })
      .def("tff.torch.take", [] { return tvm::ffi::Any(std::move(lent_value)); });
}

}  // namespace tff

PyMODINIT_FUNC PyInit_tff_torch() {
  namespace py = pybind11;
  auto module = py::reinterpret_steal<py::object>(PyModule_Create(&tff::definition));
  const auto entry = py::reinterpret_steal<py::object>(PyType_FromSpec(&tff::entry_spec));
  if (!module || !entry || PyModule_AddObjectRef(module.ptr(), "Entry", entry.ptr()) < 0) {
    return nullptr;
  }
  tff::ImportMissClass();
  module.attr("take_miss") = py::cpp_function(tff::TakeMiss);
  module.attr("look_up_op_call") = py::cpp_function(tff::LookUpOpCall);
  module.attr("is_inside_gate") = tff::OnGateNamed<&tff::Gate::HasThisThreadInside>();
  module.attr("try_to_close_gate") =
      py::cpp_function([](std::string_view name, bool holds_new_calls) {
        return tff::Gate::Of(name).TryToClose(holds_new_calls);
      });
  module.attr("open_gate") = tff::OnGateNamed<&tff::Gate::Open>();
  module.attr("note_undefined") = tff::OnGateNamed<&tff::Gate::NoteUndefined>();
  module.attr("watch_undefined_ops") = py::cpp_function(tff::WatchUndefinedOps);
  module.attr("take_undefined_ops") = py::cpp_function(tff::TakeUndefinedOps);
  module.attr("calls_in_flight") = py::cpp_function([] { return tff::calls_in_flight; });
  module.attr("before_each_call") =
      py::cpp_function([](py::object check) { tff::before_each_call = check.release().ptr(); });
  module.attr("pretend_gpu") = py::cpp_function(tff::PretendGpu);
  module.attr("host_kernel") = py::cpp_function(tff::MakeHostKernel);
  module.attr("watch_calls_of") = py::cpp_function(tff::WatchCallsOf);
  module.attr("call_watched") = py::cpp_function(tff::CallWatched);
  module.attr("set_builtins") = py::cpp_function(tff::SetFrameBuiltins);
  module.attr("tensor_at") = py::cpp_function(tff::TensorAt);
  module.attr("read_dlpack") = py::cpp_function(tff::ReadDlPack);
  return module.release().ptr();
}
