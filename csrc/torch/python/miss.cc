// Gives Python a Miss, from a call that no plan ran, a lookup or a diverted call.
#include "python/python_call.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include "dispatch/dispatch.h"
#include "dispatch/undefined_ops.h"

namespace tff {
namespace {

// From torch_triton_ffi/_native/miss.py. They are never released.
py::handle miss_class, miss_kinds;

}  // namespace

void ImportMissClass() {
  const py::module_ module = py::module_::import("torch_triton_ffi._native.miss");
  miss_class = py::object(module.attr("Miss")).release();
  miss_kinds = py::tuple(module.attr("MissKind")).release();
}

py::object ToPython(const Miss& miss) {
  const py::handle kind = PyTuple_GET_ITEM(miss_kinds.ptr(), miss.kind);
  const py::tuple fields = py::make_tuple(kind, miss.text, miss.entry_id, ToTuple(miss.key),
                                          ToTuple(miss.registers), miss.error_kind);
  // This is `tuple.__new__(Miss, fields)`, which unlike `Miss(*fields)` runs no Python.
  auto* const type = reinterpret_cast<PyTypeObject*>(miss_class.ptr());
  return Steal(PyTuple_Type.tp_new(type, py::make_tuple(fields).ptr(), nullptr));
}

py::object TakeMiss() {
  const Miss* miss = Handoff::Take();
  return miss ? ToPython(*miss) : py::none();
}

py::object LookUpOpCall(py::handle runner, const std::string& op_name, py::tuple args,
                        py::dict kwargs) {
  const c10::FunctionSchema& schema = FindOp(op_name).schema();
  const torch::jit::Stack stack =
      torch::jit::createStackForSchema(schema, args, py::kwargs(kwargs), std::nullopt);
  const auto function = FromPython(runner).cast<ffi::Function>();
  ForgetStalePlans();
  TorchFramework framework(function);
  framework.AddAll(stack, IntMeanings(schema));
  return ToPython(framework.LookUp());
}

py::object RunPlan(py::handle runner, const c10::FunctionSchema& schema, py::tuple args,
                   py::dict kwargs) {
  torch::jit::Stack stack =
      torch::jit::createStackForSchema(schema, args, py::kwargs(kwargs), std::nullopt);
  const auto function = FromPython(runner).cast<ffi::Function>();
  TorchFramework framework(function);
  framework.IgnoreDiversion();
  const auto run = [&] {
    py::gil_scoped_release no_gil;
    return framework.CallBoxed(schema, IntMeanings(schema), stack);
  };
  if (!run()) return ToPython(framework.miss());
  py::list results;
  for (c10::IValue& result : stack) results.append(Unbox(std::move(result)));
  return results;
}

}  // namespace tff
