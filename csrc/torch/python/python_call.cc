// The Python module, whose one class makes a Callable callable by vectorcall.
#include "python/python_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <structmember.h>
#include <tvm/ffi/reflection/registry.h>

#include "dispatch/gate.h"
#include "dispatch/undefined_ops.h"
#include "framework/torch_framework.h"

namespace tff {
namespace {

// Only TVM-FFI's own Python package can convert between its values and Python's. So the bridge has
// that package call send_value or receive_value, and the value waits here meanwhile.
thread_local tvm::ffi::Any value_in_transit;

struct Entry {
  PyObject base;
  vectorcallfunc vectorcall;
  Callable* callable;
  PyObject* fields;
};

// For torch_triton_ffi/_native/shutdown.py. The GIL guards both.
int64_t calls_in_flight = 0;
PyObject* before_each_call = nullptr;

PyObject* CallEntry(PyObject* self, PyObject* const* arguments, size_t flags, PyObject* keywords) {
  HANDLE_TH_ERRORS
  if (before_each_call != nullptr) [[unlikely]]
    Steal(PyObject_CallNoArgs(before_each_call));
  ++calls_in_flight;
  const auto on_return = c10::make_scope_exit([] { --calls_in_flight; });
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
                  : kind == "plan"     ? MakeLauncherPlanCall(fields)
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
void RouteCallsToEntry(py::type type) {
  reinterpret_cast<PyTypeObject*>(type.ptr())->tp_call = CallThroughEntry;
}

// Torch's Python functions take a device guard, even for a fake tensor. Only for use with no GPU.
// Gives whether it was pretending before.
bool PretendGpu(bool pretends) {
  static const c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> nothing;
  auto& registered = c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)];
  static const auto* const real = registered.load();
  return registered.exchange(pretends ? &nothing : real) == &nothing;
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
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tff_torch", nullptr, -1, {}, {}, {}, {}, {}};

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
  py::module_::import("tvm_ffi").attr("get_global_func")("tff.torch.send_value")(value);
  return std::move(value_in_transit);
}

py::object ThroughTvmFfi(tvm::ffi::AnyView value) {
  const py::object receive =
      py::module_::import("tvm_ffi").attr("get_global_func")("tff.torch.receive_value");
  value_in_transit = value;
  return receive();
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
      .def("tff.torch.send_value", [](tvm::ffi::Any value) { value_in_transit = value; })
      .def("tff.torch.receive_value", [] { return tvm::ffi::Any(std::move(value_in_transit)); });
}

// torch_triton_ffi/_native/api.py gives the type of everything in this module.
PyMODINIT_FUNC PyInit_tff_torch() {
  HANDLE_TH_ERRORS
  py::module_ module = Steal(PyModule_Create(&definition));
  module.attr("Entry") = Steal(PyType_FromSpec(&entry_spec));
  ImportMissClass();
  module.def("route_calls_to_entry", RouteCallsToEntry);
  module.def("take_miss", TakeMiss);
  module.def("look_up_op_call", LookUpOpCall);
  module.def("run_plan", RunPlan);
  module.def("set_switches", SetSwitches);
  module.def("is_inside_gate",
             [](std::string_view op) { return Gate::Of(op).HasThisThreadInside(); });
  module.def("try_to_close_gate", [](std::string_view op, bool holds_new_calls) {
    return Gate::Of(op).TryToClose(holds_new_calls);
  });
  module.def("open_gate", [](std::string_view op) { Gate::Of(op).Open(); });
  module.def("note_undefined", [](std::string_view op) { Gate::Of(op).NoteUndefined(); });
  module.def("watch_undefined_ops", WatchUndefinedOps);
  module.def("take_undefined_ops", TakeUndefinedOps);
  module.def("calls_in_flight", [] { return calls_in_flight; });
  module.def("before_each_call",
             [](py::object check) { before_each_call = check.release().ptr(); });
  module.def("pretend_gpu", PretendGpu);
  module.def("host_kernel", MakeHostKernel);
  module.def("watch_calls_of", WatchCallsOf);
  module.def("call_watched", CallWatched);
  DefineFrameFunctions(module);
  DefineStateFunctions(module);
  DefineOutsideTensorFunctions(module);
  module.def("tensor_at", TensorAt);
  module.def("read_dlpack", ReadDlPack);
  return module.release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace tff
