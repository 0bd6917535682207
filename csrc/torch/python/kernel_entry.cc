// The entry from Python to a kernel of tff.jit, called as `entry(grid, *args, **kwargs)`. Its other
// half is torch_triton_ffi/direct/launch.py.
#include "python/python_call.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <tff/detail/kernel_call.h>
#include <tff/detail/table.h>

#include <bit>

#include "dispatch/dispatch.h"
#include "python/launch_rules.h"

namespace tff {
namespace {

struct ArgumentTypes {
  py::object constants, constexpr_wrapper, descriptors;
  // The classes of the tensors that stand for other libraries' arrays.
  py::object array, read_only;
  py::object numpy_array;
};

// By its format in Python's buffer protocol. Any other, such as an unaligned one, has a prefix.
std::optional<at::ScalarType> ElementTypeOf(const Py_buffer& buffer) {
  constexpr std::pair<std::string_view, at::ScalarType> kFormats[] = {
      {"f", at::kFloat}, {"d", at::kDouble}, {"e", at::kHalf},   {"l", at::kLong},
      {"i", at::kInt},   {"h", at::kShort},  {"b", at::kChar},   {"?", at::kBool},
      {"B", at::kByte},  {"H", at::kUInt16}, {"I", at::kUInt32}, {"L", at::kUInt64}};
  for (const auto& [format, type] : kFormats) {
    if (format == buffer.format) return type;
  }
  return std::nullopt;
}

// Flattens arguments as torch_triton_ffi/kernel/parameters.py does, and makes their key.
class LaunchReader {
 public:
  explicit LaunchReader(const ArgumentTypes& types) : types_(types) {}

  bool Read(PyObject* object, const ParameterRule& rule) {
    const auto add = [&](KernelArgument::Kind kind, int64_t bits, int32_t element_type = 0) {
      arguments.push_back({kind, element_type, bits});
      rule.specialization.Append(arguments.back(), key);
      return true;
    };
    const auto add_pointer = [&](void* address, at::ScalarType element, c10::Device where,
                                 bool is_read_only) {
      if (!device) device = where;
      if (is_read_only) read_only.push_back(static_cast<int>(arguments.size()));
      return !rule.specialization.is_constexpr && *device == where &&
             add(KernelArgument::kPointer, AddressOf(address), static_cast<int32_t>(element));
    };
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (THPVariable_CheckExact(object) || type == types_.array.ptr() ||
        type == types_.read_only.ptr()) {
      c10::TensorImpl& tensor = *THPVariable_Unpack(object).unsafeGetTensorImpl();
      return IsPlain(tensor) &&
             add_pointer(tensor.mutable_data(), tensor.dtype().toScalarType(), tensor.device(),
                         type == types_.read_only.ptr() || IsReadOnly(tensor));
    }
    if (const std::optional<int64_t> number = ReadInt(object)) {
      return rule.Holds(static_cast<double>(*number)) && add(KernelArgument::kInt, *number);
    }
    if (PyFloat_CheckExact(object)) {
      const double number = PyFloat_AS_DOUBLE(object);
      return rule.Holds(number) && add(KernelArgument::kFloat, std::bit_cast<int64_t>(number));
    }
    if (PyBool_Check(object)) return add(KernelArgument::kBool, object == Py_True);
    if (type == types_.numpy_array.ptr()) {
      Py_buffer buffer;
      if (PyObject_GetBuffer(object, &buffer, PyBUF_RECORDS_RO) != 0) return PyErr_Clear(), false;
      const auto release = c10::make_scope_exit([&] { PyBuffer_Release(&buffer); });
      const std::optional<at::ScalarType> element = ElementTypeOf(buffer);
      return element && add_pointer(buffer.buf, *element, c10::kCPU, buffer.readonly);
    }
    if (PyTuple_Check(object) && !rule.specialization.is_constexpr) {
      key.push_back(AddressOf(Py_TYPE(object)));
      return ReadItems(object, {{false, true, true}});
    }
    if (IsOneOf(object, types_.descriptors)) return ReadDescriptor(object);
    return add(KernelArgument::kConstant, 0) && ReadConstant(object);
  }

  VariantKey key;
  SmallVector<KernelArgument, 64> arguments;
  SmallVector<int, 16> read_only;
  std::optional<c10::Device> device;

 private:
  bool ReadItems(PyObject* items, const ParameterRule& rule) {
    if (!PyTuple_Check(items) && !PyList_CheckExact(items)) return false;
    key.push_back(static_cast<int64_t>(ItemsOf(items).size()));
    return std::ranges::all_of(ItemsOf(items), [&](PyObject* item) { return Read(item, rule); });
  }

  bool ReadDescriptor(PyObject* descriptor) {
    key.push_back(AddressOf(Py_TYPE(descriptor)));
    const py::dict fields = py::handle(descriptor).attr("__dict__");
    const ParameterRule plain{{false, false, false}};
    if (!Read(fields["base"].ptr(), plain) || !ReadItems(fields["shape"].ptr(), plain) ||
        !ReadItems(fields["strides"].ptr(), plain)) {
      return false;
    }
    for (const auto& [name, value] : fields) {
      const auto text = ReadText(name.ptr());
      if (text != "base" && text != "shape" && text != "strides" && !ReadConstant(value.ptr())) {
        return false;
      }
    }
    return true;
  }

  // Only the key holds a constant.
  bool ReadConstant(PyObject* object, int depth = 0) {
    key.push_back(AddressOf(Py_TYPE(object)));
    if (object == Py_None || PyBool_Check(object) || IsConstant(object, types_.constants)) {
      key.push_back(AddressOf(object));
    } else if (const std::optional<int64_t> number = ReadInt(object)) {
      key.push_back(*number);
    } else if (PyFloat_CheckExact(object)) {
      key.push_back(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
    } else if (const auto text = ReadText(object)) {
      AppendText(*text, key);
    } else if (depth < 8 && (PyTuple_Check(object) || PyList_CheckExact(object))) {
      key.push_back(static_cast<int64_t>(ItemsOf(object).size()));
      return std::ranges::all_of(ItemsOf(object),
                                 [&](PyObject* item) { return ReadConstant(item, depth + 1); });
    } else if (depth < 8 && IsOneOf(object, types_.constexpr_wrapper)) {
      return ReadConstant(py::object(py::handle(object).attr("value")).ptr(), depth + 1);
    } else {
      return false;
    }
    return true;
  }

  const ArgumentTypes& types_;
};

// Nothing if Triton must judge it.
std::optional<Grid> ReadGrid(PyObject* object, int64_t blocks_per_program) {
  if (!PyTuple_Check(object) && !PyList_CheckExact(object)) return std::nullopt;
  const auto items = ItemsOf(object);
  const Grid limits = GridLimits(blocks_per_program);
  Grid grid{1, 1, 1};
  for (size_t axis = 0; axis < std::min(items.size(), grid.size()); ++axis) {
    grid[axis] = ReadInt(items[axis]).value_or(-1);
    if (grid[axis] < 0 || grid[axis] > limits[axis]) return std::nullopt;
  }
  return items.empty() ? std::nullopt : std::optional(grid);
}

class KernelEntry final : public Callable {
 public:
  explicit KernelEntry(py::dict fields)
      : on_miss_(fields["on_miss"].ptr()),
        members_(fields["members"].ptr()),
        names_(fields["names"].ptr()),
        positions_(fields["positions"].ptr()),
        native_calls_(fields["native_calls"].ptr()),
        types_{fields["constant_types"], fields["constexpr_types"], fields["descriptor_types"],
               fields["array_type"],     fields["read_only_type"],  fields["numpy_type"]},
        rules_(ReadRules(fields["rules"])) {}

  py::object Call(const PythonCall& with_grid) override {
    TORCH_CHECK_TYPE(with_grid.positional_count > 0, "expected a grid");
    const PythonCall call{with_grid.values + 1, with_grid.positional_count - 1, with_grid.keywords};
    LaunchReader reader(types_);
    const bool is_readable = Read(call, reader);
    const Target* target = is_readable ? targets_.Find(reader.key.span()) : nullptr;
    if (target == nullptr || WritesReadOnly(*target, reader)) {
      return InPython(with_grid, is_readable && target == nullptr ? &reader.key : nullptr);
    }
    auto extents = py::reinterpret_borrow<py::object>(with_grid.values[0]);
    if (!PyTuple_Check(extents.ptr()) && PyCallable_Check(extents.ptr())) {
      extents = Steal(PyObject_CallOneArg(extents.ptr(), ByName(call, *target).ptr()));
    }
    const std::optional<Grid> grid = ReadGrid(extents.ptr(), target->blocks_per_program);
    if (!grid) return InPython(with_grid, nullptr);
    CountIn(native_calls_);
    Launch(*target, *grid, reader);
    if (!target->tuner_update.is_none()) PyDict_Update(members_.ptr(), target->tuner_update.ptr());
    return target->compiled;
  }

 private:
  struct Target {
    ffi::Function launch;
    py::object compiled;
    // What a grid function sees besides the arguments: defaults, and an autotuner's choice.
    py::object others;
    // What an autotuner's launch would set on it.
    py::object tuner_update;
    std::vector<int> written;
    int64_t blocks_per_program;
  };

  bool Read(const PythonCall& call, LaunchReader& reader) const {
    if (HasLaunchHooks() || HasDispatchModes() || IsWatchedByFunctionMode()) return false;
    if (call.positional_count > ItemsOf(names_.ptr()).size()) return false;
    reader.key.push_back(static_cast<int64_t>(call.positional_count));
    for (size_t i = 0; i < call.all().size(); ++i) {
      size_t position = i;
      if (i >= call.positional_count) {
        PyObject* found = PyDict_GetItem(positions_.ptr(), KeywordOf(call, i));
        if (found == nullptr) return false;
        position = PyLong_AsSize_t(found);
        reader.key.push_back(static_cast<int64_t>(position));
      }
      if (!reader.Read(call.values[i], rules_[position])) return false;
    }
    if (!reader.device) return false;
    const c10::Device device = *reader.device;
    reader.key.push_back(device.index());
    // Triton launches on the current device, wherever the tensors are.
    return device.is_cpu() || device == CudaGuards().getDevice();
  }

  static PyObject* KeywordOf(const PythonCall& call, size_t index) {
    return PyTuple_GET_ITEM(call.keywords, index - call.positional_count);
  }

  static bool WritesReadOnly(const Target& target, const LaunchReader& reader) {
    return std::ranges::find_first_of(reader.read_only.span(), target.written) !=
           reader.read_only.span().end();
  }

  py::object ByName(const PythonCall& call, const Target& target) const {
    py::object values = Steal(PyDict_Copy(target.others.ptr()));
    for (size_t i = 0; i < call.all().size(); ++i) {
      PyObject* name = i < call.positional_count ? ItemsOf(names_.ptr())[i] : KeywordOf(call, i);
      // A launch option is no parameter.
      if (PyDict_Contains(values.ptr(), name)) PyDict_SetItem(values.ptr(), name, call.values[i]);
    }
    return values;
  }

  static void Launch(const Target& target, const Grid& grid, const LaunchReader& reader) {
    try {
      py::gil_scoped_release no_gil;
      LaunchVariant(target.launch, grid, reader.arguments.span(),
                    TorchStream(ToDlDevice(*reader.device)));
    } catch (const ffi::Error& error) {
      throw std::runtime_error(error.message());
    }
  }

  // Triton makes the launch. Given a key, Python says how to make the next one that has it.
  py::object InPython(const PythonCall& call, const VariantKey* key) {
    const py::object answer = call.PassTo(on_miss_, py::bool_(key != nullptr));
    const auto parts = ItemsOf(answer.ptr());
    const auto compiled = py::reinterpret_borrow<py::object>(parts[0]);
    if (const py::handle fields = parts[1]; !fields.is_none()) {
      Target target{FromPython(fields["launch"]).cast<ffi::Function>(),
                    compiled,
                    fields["others"],
                    fields["tuner_update"],
                    ReadWritten(fields),
                    fields["blocks_per_program"].cast<int64_t>()};
      targets_.Insert(key->span(), std::move(target));
    }
    return compiled;
  }

  py::handle on_miss_, members_, names_, positions_, native_calls_;
  ArgumentTypes types_;
  std::vector<ParameterRule> rules_;
  Table<Target> targets_;
};

}  // namespace

std::unique_ptr<Callable> MakeKernelEntry(py::dict fields) {
  return std::make_unique<KernelEntry>(fields);
}

}  // namespace tff
