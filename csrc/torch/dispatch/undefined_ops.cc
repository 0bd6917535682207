// Listens for ops that leave torch's dispatcher. See Note [Undefined ops] in undefined_ops.h.
#include "python/python_call.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/gate.h"
#include "dispatch/undefined_ops.h"

namespace tff {
namespace {

// The Python function that is given a list of qualified names. It is never released.
PyObject* on_undefined_ops = nullptr;

class UndefinedOpListener final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle&) override {}

  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    if (!Py_IsInitialized()) return;  // torch is removing its own ops as the process ends
    const c10::OperatorName& name = op.operator_name();
    Gate::Of(name.name).NoteUndefined();
    auto* noted = new UndefinedOp{c10::toString(name), undefined_ops.load()};
    while (!undefined_ops.compare_exchange_weak(noted->next, noted)) {
    }
  }
};

}  // namespace

void WatchUndefinedOps(py::object callback) {
  if (on_undefined_ops != nullptr) return;
  on_undefined_ops = callback.release().ptr();
  // The handle is leaked, because the dispatcher may be gone before static destructors run.
  static const auto* const handle [[maybe_unused]] =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().addRegistrationListener(
          std::make_unique<UndefinedOpListener>()));
}

py::list TakeUndefinedOps() {
  py::list names;
  for (std::unique_ptr<UndefinedOp> op(undefined_ops.exchange(nullptr)); op; op.reset(op->next)) {
    names.append(op->name);
  }
  return names;
}

void ReportUndefinedOps() {
  const py::gil_scoped_acquire gil;
  const py::list names = TakeUndefinedOps();
  if (!names.empty()) Steal(PyObject_CallOneArg(on_undefined_ops, names.ptr()));
}

}  // namespace tff
