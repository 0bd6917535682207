// The entry from Python to a tff.launcher. Its Python half is in torch_triton_ffi/launchers.
#include "python/python_call.h"

#include <ATen/record_function.h>

#include "autograd/function_graph.h"
#include "dispatch/dispatch.h"
#include "python/argument_reader.h"

namespace tff {
namespace {

// Rebuilds what the function returned from the plan's flat results, which it takes from `leaf` on.
// torch_triton_ffi/launchers/results.py describes `shape`.
py::object BuildResult(PyObject* shape, const c10::IValue*& leaf) {
  if (shape == Py_None) return Unbox(*leaf++);
  const auto parts = ItemsOf(shape);
  if (parts.size() == 1) return py::reinterpret_borrow<py::object>(parts[0]);
  const auto shapes = ItemsOf(parts[1]);
  py::tuple items(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i) items[i] = BuildResult(shapes[i], leaf);
  if (parts[0] == reinterpret_cast<PyObject*>(&PyTuple_Type)) return items;
  return Steal(PyObject_CallOneArg(parts[0], items.ptr()));
}

std::vector<c10::IValue> ToValues(py::handle tensors_or_ints) {
  std::vector<c10::IValue> values;
  for (PyObject* item : ItemsOf(tensors_or_ints.ptr())) {
    values.push_back(THPVariable_Check(item) ? c10::IValue(THPVariable_Unpack(item))
                                             : c10::IValue(py::handle(item).cast<int64_t>()));
  }
  return values;
}

enum class Purpose {
  kCall,
  // Run nothing. Return what `on_lookup` makes of the call's Miss, or NotImplemented if the call
  // would go straight to the undecorated function.
  kLookUp,
  // Run the plan for a call that has been diverted to the miss handler. Take and return what the
  // handler's host function does, or return the call's Miss.
  kRunPlan,
};

// Runs a launcher's plan, and leaves any other call to its miss handler or its undecorated
// function.
class LauncherEntry final : public Callable {
 public:
  LauncherEntry(py::dict fields, Purpose purpose)
      : runner_(FromPython(fields["runner"]).cast<ffi::Function>()),
        on_miss_(fields[purpose == Purpose::kLookUp ? "on_lookup" : "on_miss"].ptr()),
        undecorated_(fields["undecorated"].ptr()),
        undecorated_on_cpu_(fields["undecorated_on_cpu"].ptr()),
        argument_types_(fields),
        reported_types_(fields["reported_types"].ptr()),
        shapes_(fields["shapes"].ptr()),
        python_calls_(fields["python_calls"].ptr()),
        strict_(fields["strict"].cast<bool>()),
        purpose_(purpose),
        profiler_name_(fields["profiler_name"].cast<std::string>()),
        graph_(FromPython(fields["gradient"]).cast<Gradient>()),
        is_class_(fields.contains("bind")) {
    if (is_class_) {
      names_ = fields["names"].ptr();
      defaults_ = fields["defaults"].ptr();
      bind_ = fields["bind"].ptr();
      least_count_ = fields["least_count"].cast<size_t>();
    }
  }

  py::object Call(const PythonCall& call) override {
    if (purpose_ == Purpose::kRunPlan) return RunPlanOnly(call);
    std::optional<at::RecordFunction> profiled;
    auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    if (observers && purpose_ == Purpose::kCall) [[unlikely]] {
      BeginProfiling(profiled.emplace(std::move(*observers)), call);
    }
    if (!is_class_ || (call.keyword_count() == 0 && call.positional_count >= least_count_)) {
      return Serve(call);
    }
    const py::object bound = Bind(call);
    return Serve({ItemsOf(bound.ptr()).data(), ItemsOf(bound.ptr()).size(), nullptr});
  }

 private:
  // Shows the call in torch's profiler as an op would be shown, with its tensors as the inputs.
  void BeginProfiling(at::RecordFunction& event, const PythonCall& call) const {
    std::vector<c10::IValue> inputs;
    for (PyObject* value : event.needsInputs() ? call.all() : std::span<PyObject* const>()) {
      inputs.push_back(THPVariable_Check(value) ? THPVariable_Unpack(value) : c10::IValue());
    }
    event.before(profiler_name_.c_str(),
                 c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  }

  py::object RunPlanOnly(const PythonCall& call) const {
    TorchFramework framework(runner_, /*is_watched=*/false);
    framework.IgnoreDiversion();
    const size_t skipped = is_class_ ? 1 : 0;  // A Function's first value is `needs_gradient`.
    ArgumentReader(framework, argument_types_)
        .Read({call.values + skipped, call.positional_count - skipped, call.keywords});
    if (is_class_) framework.Add(call.values[0] == Py_True);
    if (!CallWithoutGil(framework)) return ToPython(framework.miss());
    py::list results;
    results.append(TakeOutput(framework));
    while (framework.HasListsLeft()) {
      py::list values;
      for (const c10::IValue& value : framework.TakeList()) values.append(Unbox(value));
      results.append(values);
    }
    return results;
  }

  // Turns keywords and defaults into positional arguments, because a Function's backward returns
  // gradients by position. Python handles the unusual cases and reports the errors.
  py::object Bind(const PythonCall& call) const {
    const auto names = ItemsOf(names_.ptr());
    if (call.positional_count > names.size()) return call.PassTo(bind_);
    py::tuple bound(names.size());
    size_t keywords_used = 0;
    for (size_t i = 0; i < names.size(); ++i) {
      PyObject* value = i < call.positional_count ? call.values[i] : nullptr;
      for (size_t k = 0; value == nullptr && k < call.keyword_count(); ++k) {
        if (PyTuple_GET_ITEM(call.keywords, k) != names[i]) continue;
        value = call.values[call.positional_count + k];
        ++keywords_used;
      }
      if (value == nullptr) value = PyDict_GetItem(defaults_.ptr(), names[i]);
      if (value == nullptr) return call.PassTo(bind_);
      bound[i] = py::handle(value);
    }
    return keywords_used == call.keyword_count() ? std::move(bound) : call.PassTo(bind_);
  }

  py::object Serve(const PythonCall& call) {
    const bool only_looks_up = purpose_ == Purpose::kLookUp;
    std::optional<TorchFramework> framework(std::in_place, runner_, /*is_watched=*/false);
    ArgumentReader reader(*framework, argument_types_);
    reader.Read(call);
    std::optional<c10::AutoGradMode> no_grad;
    const auto undecorated = [&] {
      no_grad.reset();
      framework.reset();
      CountIn(python_calls_);
      return call.PassTo(reader.has_cuda_tensor ? undecorated_ : undecorated_on_cpu_);
    };
    if (reader.has_special_tensor || HasDispatchModes() || IsWatchedByFunctionMode()) {
      return only_looks_up ? py::handle(Py_NotImplemented).cast<py::object>() : undecorated();
    }
    if (auto* type = reinterpret_cast<PyObject*>(reader.unsupported)) {
      if (only_looks_up) return Report(call, UnsupportedArgument(type), false);
      if (!IsDisabled() && !PySet_Contains(reported_types_.ptr(), type)) {
        Report(call, UnsupportedArgument(type), false);
        PySet_Add(reported_types_.ptr(), type);
      }
      return undecorated();
    }

    Tensors inputs;
    bool needs_gradient = false;
    if (is_class_) {
      for (PyObject* value : call.all()) {
        if (!THPVariable_CheckExact(value)) continue;
        inputs.push_back(&THPVariable_Unpack(value));
        needs_gradient |= inputs.back()->requires_grad() && c10::GradMode::is_enabled();
      }
      framework->Add(needs_gradient);
      no_grad.emplace(false);
    }
    if (only_looks_up) return Report(call, framework->LookUp(), needs_gradient);
    if (CallWithoutGil(*framework)) return Finish(*framework, inputs, needs_gradient);

    // Python has reported this fall-back already, so only a strict launcher has more to say.
    const Miss& miss = framework->miss();
    if (miss.kind == Miss::kFallback && !strict_) return undecorated();
    const py::object result = Report(call, miss, needs_gradient);
    if (result.ptr() == Py_NotImplemented) return undecorated();
    const auto parts = ItemsOf(result.ptr());
    auto output = py::reinterpret_borrow<py::object>(parts[0]);
    if (!is_class_) return output;
    return WithGraph(output, inputs, {ToValues(parts[1]), ToValues(parts[2]), ToValues(parts[3])},
                     needs_gradient);
  }

  static bool CallWithoutGil(TorchFramework& framework) {
    py::gil_scoped_release no_gil;
    return framework.Call();
  }

  static Miss UnsupportedArgument(py::handle type) {
    const auto name = type.attr("__name__").cast<std::string>();
    return {Miss::kNotTried, "it gets a " + name + " that plans cannot take; pass its parts"};
  }

  py::object Report(const PythonCall& call, const Miss& miss, bool needs_gradient) const {
    return call.PassTo(on_miss_, py::make_tuple(ToPython(miss), needs_gradient));
  }

  // `leaf` points to a FlatResult: the number of a shape, and then the values that fill it.
  py::object Unflatten(const c10::IValue* leaf) const {
    PyObject* shape = PyList_GET_ITEM(shapes_.ptr(), leaf++->toInt());
    return BuildResult(shape, leaf);
  }

  py::object TakeOutput(TorchFramework& framework) const {
    const c10::ArrayRef<c10::IValue> flat = framework.TakeList();
    if (is_class_ || !framework.HasListsLeft()) return Unflatten(flat.data());
    // A plain function's plan returns a context only if autograd records the call.
    c10::SmallVector<c10::IValue, 8> results(flat.begin(), flat.end());
    graph_.AttachTape({results.data(), results.size()},
                      {framework.TakeList(), framework.TakeList(), framework.TakeList()});
    return Unflatten(results.data());
  }

  py::object Finish(TorchFramework& framework, const Tensors& inputs, bool needs_gradient) const {
    py::object output = TakeOutput(framework);
    if (!is_class_) return output;
    return WithGraph(output, inputs,
                     {framework.TakeList(), framework.TakeList(), framework.TakeList()},
                     needs_gradient);
  }

  // Puts a Function's outputs into the autograd graph. As in torch, those are the returned tensor,
  // or the tensors directly inside a returned tuple.
  py::object WithGraph(const py::object& output, const Tensors& inputs,
                       const PackedContext& context, bool needs_gradient) const {
    PyObject* const only = output.ptr();
    const auto items = PyTuple_Check(only) ? ItemsOf(only) : std::span(&only, 1);
    c10::SmallVector<at::Tensor, 4> tensors;
    for (PyObject* item : items) {
      if (THPVariable_Check(item)) tensors.push_back(THPVariable_Unpack(item));
    }
    graph_.Attach(inputs, {tensors.data(), tensors.size()}, context, needs_gradient);
    at::Tensor* tensor = tensors.data();
    const auto adopted = [&](PyObject* item) {
      return THPVariable_Check(item) ? Unbox(std::move(*tensor++))
                                     : py::reinterpret_borrow<py::object>(item);
    };
    if (!PyTuple_Check(only)) return adopted(only);
    py::tuple results(items.size());
    for (size_t i = 0; i < items.size(); ++i) results[i] = adopted(items[i]);
    return results;
  }

  ffi::Function runner_;
  py::handle on_miss_, undecorated_, undecorated_on_cpu_;
  LauncherTypes argument_types_;
  py::handle reported_types_, shapes_, python_calls_;
  bool strict_;
  Purpose purpose_;
  std::string profiler_name_;
  FunctionGraph graph_;
  // Whether the launcher wraps an autograd.Function. The rest is for such a one.
  bool is_class_;
  py::handle names_, defaults_, bind_;
  size_t least_count_ = 0;
};

}  // namespace

std::unique_ptr<Callable> MakeLauncherEntry(py::dict fields) {
  return std::make_unique<LauncherEntry>(fields, Purpose::kCall);
}

std::unique_ptr<Callable> MakeLauncherLookup(py::dict fields) {
  return std::make_unique<LauncherEntry>(fields, Purpose::kLookUp);
}

std::unique_ptr<Callable> MakeLauncherPlanCall(py::dict fields) {
  return std::make_unique<LauncherEntry>(fields, Purpose::kRunPlan);
}

}  // namespace tff
