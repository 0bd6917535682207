// Launches whose arguments are TVM-FFI's values: those of host functions in C++, whose other half
// is torch_triton_ffi/cpp/launches.py, and those of tff.launch_kernel.
#include "ffi/ffi_call.h"

#include <tff/detail/kernel_call.h>
#include <tff/detail/launch_request.h>
#include <tff/detail/table.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/reflection/registry.h>

#include <bit>

#include "dispatch/dispatch.h"
#include "python/launch_rules.h"

namespace tff {
namespace {

// As LaunchReader in kernel_entry.cc.
class ValueReader {
 public:
  bool Read(const ffi::AnyView& value, const ParameterRule& rule) {
    const auto add = [&](KernelArgument::Kind kind, int64_t bits, int32_t element_type = 0) {
      const KernelArgument argument{kind, element_type, bits};
      arguments.push_back(argument);
      rule.specialization.Append(argument, key);
      return true;
    };
    if (const DLTensor* tensor = DlTensorOf(value)) {
      if (!device) device = tensor->device;
      return !rule.specialization.is_constexpr &&
             std::bit_cast<int64_t>(*device) == std::bit_cast<int64_t>(tensor->device) &&
             add(KernelArgument::kPointer, AddressOf(FirstElement(*tensor)),
                 std::bit_cast<int32_t>(tensor->dtype));
    }
    const TVMFFIAny raw = value.CopyToTVMFFIAny();
    switch (raw.type_index) {
      case kTVMFFIInt:
        return rule.Holds(static_cast<double>(raw.v_int64)) &&
               add(KernelArgument::kInt, raw.v_int64);
      case kTVMFFIFloat:
        return rule.Holds(raw.v_float64) && add(KernelArgument::kFloat, raw.v_int64);
      case kTVMFFIBool:
        return add(KernelArgument::kBool, raw.v_int64);
      case kTVMFFINone:
        return add(KernelArgument::kConstant, 0, 1);
      case kTVMFFIDataType:
        return add(KernelArgument::kConstant, std::bit_cast<int32_t>(raw.v_dtype), 2);
      case kTVMFFIArray: {
        if (rule.specialization.is_constexpr) return false;
        const auto items = value.cast<ffi::Array<ffi::Any>>();
        key.push_back(~static_cast<int64_t>(items.size()));
        for (const ffi::Any& item : items) {
          if (!Read(item, {{false, true, true}})) return false;
        }
        return true;
      }
      default: {
        const auto text = TextOf(value);
        if (!text) return false;
        add(KernelArgument::kConstant, 0);
        AppendText(*text, key);
        return true;
      }
    }
  }

  // The first of these addresses that an op has promised not to write, or null.
  const void* FindUndeclaredWrite(const std::vector<int>& written) {
    for (int index : written) {
      const auto* address = reinterpret_cast<const void*>(arguments[index].bits);
      if (IsReadOnly(address)) return address;
    }
    return nullptr;
  }

  VariantKey key;
  SmallVector<KernelArgument, 64> arguments;
  std::optional<DLDevice> device;
};

Grid CheckedGrid(GridSize size, int64_t blocks_per_program, const std::string& kernel) {
  const Grid grid{size.x, size.y, size.z}, limits = GridLimits(blocks_per_program);
  for (int axis = 0; axis < 3; ++axis) {
    if (grid[axis] >= 0 && grid[axis] <= limits[axis]) continue;
    TVM_FFI_THROW(ValueError) << "expected 0 to " << limits[axis] << " programs on grid axis "
                              << "xyz"[axis] << " of kernel " << kernel << ", but got "
                              << grid[axis]
                              << ". Give each program more work, or fold the axis into another.";
  }
  return grid;
}

using Settings = std::vector<std::pair<std::string, ffi::Any>>;

Settings ReadSettings(py::handle by_name) {
  Settings settings;
  for (const auto& [name, value] : by_name.cast<py::dict>()) {
    settings.emplace_back(name.cast<std::string>(), FromPython(value));
  }
  return settings;
}

// One Triton kernel, as a host function in C++ sees it. Triton makes the first launch of each kind.
// It is never freed, like the library that calls it.
class HostKernel {
 public:
  explicit HostKernel(py::dict fields)
      : name_(fields["name"].cast<std::string>()),
        rules_(ReadRules(fields["rules"])),
        is_native_(fields["is_native"].cast<bool>()),
        on_miss_(fields["on_miss"]),
        counter_(fields["native_calls"]) {
    for (py::handle name : fields["positions"]) names_.push_back(name.cast<std::string>());
    parameter_count_ = py::len(fields["names"]);
  }

  void Launch(const LaunchRequest& request) {
    ValueReader reader;
    const bool has_key = is_native_ && !HasLaunchHooks() && Read(request, reader);
    Table<Target>& targets = *targets_.load();
    const Target* target = has_key ? targets.Find(reader.key.span()) : nullptr;
    if (target == nullptr) return InPython(request, has_key ? &reader.key : nullptr, targets);

    const DLDevice device = *reader.device;
    void* const stream = request.stream ? *request.stream : CurrentStream(device);
    // Torch's allocator orders its memory only on torch's stream.
    const bool lacks_scratch = target->needs_scratch && stream != TorchStream(device);
    if (lacks_scratch || reader.FindUndeclaredWrite(target->written) != nullptr) {
      return InPython(request, nullptr, targets);
    }
    const Grid grid = GridOf(request, target->others, target->blocks_per_program);
    CountIn(counter_);
    LaunchVariant(target->launch, grid, reader.arguments.span(), stream);
  }

  // A launch on another thread may still be reading the old table, so that stays.
  void Forget() {
    if (std::exchange(has_targets_, false)) targets_ = new Table<Target>;
  }

 private:
  struct Target {
    ffi::Function launch;
    // What a grid function sees besides the arguments.
    Settings others;
    std::vector<int> written;
    int64_t blocks_per_program;
    bool needs_scratch;
  };

  bool Read(const LaunchRequest& request, ValueReader& reader) const {
    bool has_keywords = false;
    for (size_t i = 0; i < request.count; ++i) {
      const auto& [name, value] = request.arguments[i];
      size_t position = i;
      if (!name.empty()) {
        has_keywords = true;
        // Most keywords stand where their parameter does.
        if (i >= names_.size() || names_[i] != name) {
          position = std::ranges::find(names_, name) - names_.begin();
        }
      } else if (has_keywords || i >= parameter_count_) {
        return false;
      }
      reader.key.push_back(static_cast<int64_t>(position * 2 + has_keywords));
      if (position >= names_.size() || !reader.Read(value, rules_[position])) return false;
    }
    if (!reader.device) return false;
    const DLDevice device = *reader.device;
    reader.key.push_back(std::bit_cast<int64_t>(device));
    return device.device_type == kDLCPU ||
           request.device_id.value_or(device.device_id) == device.device_id;
  }

  Grid GridOf(const LaunchRequest& request, const Settings& others,
              int64_t blocks_per_program) const {
    GridSize size = request.grid;
    if (request.compute_grid != nullptr) {
      SmallVector<Meta::Item, 64> items;
      for (size_t i = 0; i < request.count; ++i) {
        Meta::Item item = request.arguments[i];
        if (item.name.empty()) item.name = names_.at(i);
        const auto replaces = [&](const auto& other) { return other.first == item.name; };
        if (std::ranges::none_of(others, replaces)) items.push_back(item);
      }
      for (const auto& [name, value] : others) items.push_back({name, value});
      size = request.compute_grid(request.grid_context, Meta(items.data(), items.size()));
    }
    return CheckedGrid(size, blocks_per_program, name_);
  }

  // Python gets tensors of its own, which it marks if they must not be written.
  static py::object Lend(const ffi::AnyView& value, py::list read_only,
                         std::vector<at::Tensor>& unowned) {
    if (const auto items = value.as<ffi::Array<ffi::Any>>()) {
      py::list lent;
      for (const ffi::Any& item : *items) lent.append(Lend(item, read_only, unowned));
      return py::tuple(lent);
    }
    const DLTensor* tensor = DlTensorOf(value);
    if (tensor == nullptr) return ToPython(value);
    const at::Tensor lent = ViewOf(value);
    if (value.type_index() != kTVMFFITensor) unowned.push_back(lent);
    py::object view = Unbox(lent);
    const std::string what = DescribeReadOnly(FirstElement(*tensor));
    if (!what.empty()) read_only.append(py::make_tuple(view, what));
    return view;
  }

  // A traceback holds Python's tensors, and outlives the memory that they were lent.
  static void MoveToOwnMemory(const at::Tensor& tensor) try {
    const c10::Storage& storage = tensor.storage();
    const auto count = static_cast<int64_t>(storage.nbytes() / tensor.itemsize());
    const at::Tensor copy = tensor.as_strided({count}, {1}).clone();
    storage.set_data_ptr_noswap(copy.storage().set_data_ptr({nullptr, tensor.device()}));
  } catch (const c10::Error&) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({0});
  }

  void InPython(const LaunchRequest& request, const VariantKey* key, Table<Target>& targets) {
    py::gil_scoped_acquire gil;
    py::list arguments, read_only;
    std::vector<at::Tensor> unowned;
    for (const auto& [name, value] : std::span(request.arguments, request.count)) {
      arguments.append(
          py::make_tuple(py::str(name.data(), name.size()), Lend(value, read_only, unowned)));
    }
    const py::cpp_function grid([&](py::dict others) {
      try {
        const auto [x, y, z] = GridOf(request, ReadSettings(others), 1);
        return py::make_tuple(x, y, z);
      } catch (...) {
        RethrowForPython("kernel " + name_);
      }
    });
    py::object fields;
    try {
      fields =
          on_miss_(key != nullptr, grid, arguments, read_only,
                   request.device_id ? py::object(py::int_(*request.device_id)) : py::none(),
                   request.stream ? py::object(py::int_(AddressOf(*request.stream))) : py::none());
    } catch (const py::error_already_set&) {
      std::ranges::for_each(unowned, MoveToOwnMemory);
      throw;
    }
    if (fields.is_none()) return;
    has_targets_ = true;
    targets.Insert(key->span(), {FromPython(fields["launch"]).cast<ffi::Function>(),
                                 ReadSettings(fields["others"]), ReadWritten(fields),
                                 fields["blocks_per_program"].cast<int64_t>(),
                                 fields["needs_scratch"].cast<bool>()});
  }

  std::string name_;
  // The parameters, and then the launch options.
  std::vector<std::string> names_;
  size_t parameter_count_;
  std::vector<ParameterRule> rules_;
  bool is_native_;
  py::object on_miss_, counter_;
  std::atomic<Table<Target>*> targets_ = new Table<Target>;
  bool has_targets_ = false;  // guarded by the GIL
};

// Gives a function of a grid's three extents and the arguments, whose types Python has checked.
ffi::Function BinaryLauncher(ffi::Function variant, std::string kernel, DLDevice device,
                             ffi::Array<int> written, ffi::Array<ffi::String> must_be_aligned) {
  return ffi::Function::FromPacked([=, written = std::vector<int>(written.begin(), written.end())](
                                       ffi::PackedArgs values, ffi::Any*) {
    ValueReader reader;
    for (int i = 3; i < values.size(); ++i) {
      TVM_FFI_ICHECK(reader.Read(values[i], {{false, false, false}}));
      if (reader.arguments.back().bits % 16 == 0 || must_be_aligned[i - 3].empty()) continue;
      TVM_FFI_THROW(ValueError) << "expected '" << must_be_aligned[i - 3] << "' of kernel "
                                << kernel
                                << " to be a multiple of 16, as its signature says, but it is not. "
                                << "Build the kernel without that ':16'.";
    }
    if (const void* address = reader.FindUndeclaredWrite(written)) {
      TVM_FFI_THROW(RuntimeError) << "kernel " << kernel << " writes to "
                                  << DescribeReadOnly(address);
    }
    const GridSize size{values[0].cast<int64_t>(), values[1].cast<int64_t>(),
                        values[2].cast<int64_t>()};
    LaunchVariant(variant, CheckedGrid(size, 1, kernel), reader.arguments.span(),
                  CurrentStream(device));
  });
}

}  // namespace

py::object MakeHostKernel(py::dict fields) {
  auto* kernel = new HostKernel(fields);
  const auto launch = [=](void* request) { kernel->Launch(*static_cast<LaunchRequest*>(request)); };
  return py::make_tuple(ThroughTvmFfi(ffi::Function::FromTyped(launch)),
                        py::cpp_function([=] { kernel->Forget(); }));
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("tff.torch.binary_launcher", BinaryLauncher);
}

}  // namespace tff
