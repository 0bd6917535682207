// Direct launches whose arguments are TVM-FFI values: those of host functions in C++, and those of
// tff.launch_kernel. See python/direct_launch.h for how a launch is served.
#include "ffi/ffi_call.h"

#include <tff/detail/launch_request.h>
#include <tvm/ffi/reflection/registry.h>

#include "dispatch/dispatch.h"
#include "ffi/wrapper_plans.h"
#include "python/direct_launch.h"

namespace tff {
namespace {

// Reads arguments that are TVM-FFI values. Needs no GIL.
class ValueReader : public LaunchReader {
 public:
  bool Read(const ffi::AnyView& value, const ParameterRule& rule) {
    if (const DLTensor* tensor = DlTensorOf(value)) {
      return AddPointer(FirstElement(*tensor), std::bit_cast<int32_t>(tensor->dtype),
                        tensor->device, rule);
    }
    // A constant's element type tells None, dtypes and strings apart in the key.
    const TVMFFIAny raw = value.CopyToTVMFFIAny();
    switch (raw.type_index) {
      case kTVMFFIInt:
        return AddInt(raw.v_int64, rule);
      case kTVMFFIFloat:
        return AddFloat(raw.v_float64, rule);
      case kTVMFFIBool:
        return Add({KernelArgument::kBool, 0, raw.v_int64}, rule);
      case kTVMFFINone:
        return Add({KernelArgument::kConstant, 1, 0}, rule);
      case kTVMFFIDataType:
        return Add({KernelArgument::kConstant, 2, std::bit_cast<int32_t>(raw.v_dtype)}, rule);
      case kTVMFFIArray: {
        if (rule.is_constexpr) return false;
        const auto items = value.cast<ffi::Array<ffi::Any>>();
        key.push_back(~static_cast<int64_t>(items.size()));
        for (const ffi::Any& item : items) {
          if (!Read(item, kTupleItemRule)) return false;
        }
        return true;
      }
      default: {
        const auto text = TextOf(value);
        return text && Add({KernelArgument::kConstant, 0, 0}, rule) && AddToKey(*text);
      }
    }
  }

  // Describes the first argument that the kernel writes but the running op has declared read-only.
  // The text is empty if there is none.
  std::string UndeclaredWrite(const KnownLaunch& known) {
    for (int index : known.written) {
      std::string what = DescribeReadOnly(reinterpret_cast<const void*>(arguments[index].bits));
      if (!what.empty()) return what;
    }
    return {};
  }
};

Grid CheckedGrid(GridSize size, const Grid& limits, const std::string& kernel) {
  const Grid grid{size.x, size.y, size.z};
  for (int axis = 0; axis < 3; ++axis) {
    if (grid[axis] >= 0 && grid[axis] <= limits[axis]) continue;
    TVM_FFI_THROW(ValueError) << "expected 0 to " << limits[axis] << " programs on grid axis "
                              << "xyz"[axis] << " of kernel " << kernel << ", but got "
                              << grid[axis]
                              << ". Give each program more work, or fold the axis into another.";
  }
  return grid;
}

NamedValues ReadNamedValues(py::handle by_name) {
  NamedValues values;
  for (const auto& [name, value] : by_name.cast<py::dict>()) {
    values.emplace_back(name.cast<std::string>(), FromPython(value));
  }
  return values;
}

// One Triton kernel that a host function in C++ launches, from any thread and without the GIL. Its
// Python half is KernelForCpp in cpp/launches.py. Like the host function's library, it is never
// freed.
class HostKernel {
 public:
  explicit HostKernel(py::dict fields)
      : name_(fields["name"].cast<std::string>()),
        rules_(FromPython(fields["rules"]).cast<RuleRecords>()),
        on_miss_(fields["on_miss"]),
        on_wrapper_miss_(fields["on_wrapper_miss"]),
        native_calls_(fields["native_calls"]),
        graph_calls_(fields["graph_calls"]),
        has_wrappers_(!on_wrapper_miss_.is_none()) {
    if (const py::object runner = fields["wrapper_runner"]; !runner.is_none()) {
      wrapper_runner_ = FromPython(runner).cast<ffi::Function>();
    }
    for (py::handle name : fields["positions"]) names_.push_back(name.cast<std::string>());
    parameter_count_ = py::len(fields["names"]);
  }

  void Launch(const LaunchRequest& request) {
    if (!has_wrappers_) return LaunchBeneathWrappers(request);
    ChosenArguments chosen;
    const std::optional<Miss> miss = wrapper_runner_ && !TritonMustLaunch()
                                         ? RunWrapperPlan(*wrapper_runner_, request, chosen)
                                         : Miss{Miss::kNotTried};
    if (miss && !WrappersInPython(request, *miss, chosen)) return;
    LaunchRequest completed = request;
    completed.arguments = chosen.data();
    completed.count = chosen.size();
    LaunchBeneathWrappers(completed);
  }

  // Needs the GIL. The old cache is leaked, because another thread's launch may still be using it.
  void Forget() {
    if (std::exchange(has_cached_, false)) cache_ = new Cache(rules_);
  }

 private:
  struct Cached : KnownLaunch {
    // What a grid function sees besides the arguments: defaults, options and an autotuner's choice.
    NamedValues grid_values;
  };
  using Cache = VariantCache<Cached>;

  void LaunchBeneathWrappers(const LaunchRequest& request) {
    ValueReader reader;
    Cache& cache = *cache_.load();
    const bool has_key = !TritonMustLaunch() && Read(request, cache, reader);
    const Cached* known = has_key ? cache.Find(reader.key.span()) : nullptr;
    if (known == nullptr) return InPython(request, has_key ? &reader.key : nullptr, cache);

    const DLDevice device = *reader.device;
    void* const stream = request.stream ? *request.stream : CurrentStream(device);
    // Scratch memory from torch's allocator is safe to use only on torch's current stream.
    const bool lacks_scratch = known->needs_scratch && stream != TorchStream(device);
    if (lacks_scratch || !reader.UndeclaredWrite(*known).empty()) {
      return InPython(request, nullptr, cache);
    }
    const Grid grid = GridOf(request, known->grid_values, known->grid_limits);
    CountIn(native_calls_);
    if (known->Run(grid, reader, stream)) CountIn(graph_calls_);
  }

  bool Read(const LaunchRequest& request, const Cache& cache, ValueReader& reader) const {
    const Meta::Item* items = request.arguments;
    size_t positional_count = 0;
    while (positional_count < request.count && items[positional_count].name.empty()) {
      ++positional_count;
    }
    const auto position_of = [&](size_t i) -> size_t {
      // Most keywords are given in the order of the parameters.
      if (i < names_.size() && names_[i] == items[i].name) return i;
      return std::ranges::find(names_, items[i].name) - names_.begin();
    };
    const auto read = [&](size_t i, const auto& rule) { return reader.Read(items[i].value, rule); };
    return positional_count <= parameter_count_ &&
           reader.ReadAll(cache.rules(), positional_count, request.count, position_of, read) &&
           (reader.device->device_type == kDLCPU || !request.device_id ||
            *request.device_id == reader.device->device_id);
  }

  Grid GridOf(const LaunchRequest& request, const NamedValues& others, const Grid& limits) const {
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
    return CheckedGrid(size, limits, name_);
  }

  // Converts an argument for the miss handler. A tensor becomes a new view, which is also added to
  // `read_only` if it must not be written, and to `unowned` if it cannot keep its memory alive.
  static py::object ForPython(const ffi::AnyView& value, py::list read_only,
                              std::vector<at::Tensor>& unowned) {
    if (const auto items = value.as<ffi::Array<ffi::Any>>()) {
      py::list converted;
      for (const ffi::Any& item : *items) converted.append(ForPython(item, read_only, unowned));
      return py::tuple(converted);
    }
    const DLTensor* tensor = DlTensorOf(value);
    if (tensor == nullptr) return ToPython(value);
    const at::Tensor view = ViewOf(value);
    if (value.type_index() != kTVMFFITensor) unowned.push_back(view);
    py::object object = Unbox(view);
    const std::string what = DescribeReadOnly(FirstElement(*tensor));
    if (!what.empty()) read_only.append(py::make_tuple(object, what));
    return object;
  }

  // A traceback holds the views that Python was given, and may outlive the memory that they borrow.
  static void MoveToOwnMemory(const at::Tensor& tensor) try {
    const c10::Storage& storage = tensor.storage();
    const auto count = static_cast<int64_t>(storage.nbytes() / tensor.itemsize());
    const at::Tensor copy = tensor.as_strided({count}, {1}).clone();
    storage.set_data_ptr_noswap(copy.storage().set_data_ptr({nullptr, tensor.device()}));
  } catch (const c10::Error&) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({0});
  }

  // Calls `handler(first, ...)` with a description of the launch. Needs the GIL.
  py::object PassToPython(py::handle handler, py::handle first,
                          const LaunchRequest& request) const {
    py::list arguments, read_only;
    std::vector<at::Tensor> unowned;
    for (const auto& [name, value] : std::span(request.arguments, request.count)) {
      arguments.append(
          py::make_tuple(py::str(name.data(), name.size()), ForPython(value, read_only, unowned)));
    }
    const py::cpp_function grid([&](py::dict others) {
      try {
        const auto [x, y, z] = GridOf(request, ReadNamedValues(others), kGridLimits);
        return py::make_tuple(x, y, z);
      } catch (...) {
        RethrowForPython("kernel " + name_);
      }
    });
    try {
      return handler(
          first, grid, arguments, read_only, request.device_id,
          request.stream ? py::object(py::int_(AddressOf(*request.stream))) : py::none());
    } catch (const py::error_already_set&) {
      std::ranges::for_each(unowned, MoveToOwnMemory);
      throw;
    }
  }

  // Has Python run the wrappers. Returns true if it has filled `chosen` and left the launch to us.
  bool WrappersInPython(const LaunchRequest& request, const Miss& miss,
                        ChosenArguments& chosen) const {
    py::gil_scoped_acquire gil;
    const py::object returned = PassToPython(on_wrapper_miss_, ToPython(miss), request);
    if (returned.is_none()) return false;
    std::vector<ffi::Any> results;
    for (py::handle number : returned) results.push_back(FromPython(number));
    AddChoices(request, results, chosen);
    return true;
  }

  // Has Triton make the launch. If there is a key, caches how to repeat the launch under it.
  void InPython(const LaunchRequest& request, const VariantKey* key, Cache& cache) {
    py::gil_scoped_acquire gil;
    const py::object known = PassToPython(on_miss_, py::bool_(key != nullptr), request);
    if (known.is_none()) return;
    has_cached_ = true;
    cache.Insert(key->span(),
                 {KnownLaunch::From(known), ReadNamedValues(known.attr("grid_values"))});
  }

  std::string name_;
  // The names of the parameters, and then those of the launch options.
  std::vector<std::string> names_;
  size_t parameter_count_;
  RuleRecords rules_;
  py::object on_miss_, on_wrapper_miss_, native_calls_, graph_calls_;
  // Whether the kernel has wrappers that the cache cannot stand for, such as `triton.heuristics`.
  bool has_wrappers_;
  // The plan runner for those wrappers, unless they are of a kind that always runs as Python.
  std::optional<ffi::Function> wrapper_runner_;
  std::atomic<Cache*> cache_ = new Cache(rules_);
  bool has_cached_ = false;  // guarded by the GIL
};

// Returns `launch(x, y, z, *arguments)` for tff.launch_kernel, which has checked the types.
// `must_be_aligned` has the name of each argument that must be a multiple of 16, and "" for others.
ffi::Function BinaryLaunchFunction(ffi::Function variant, std::string kernel, DLDevice device,
                                   ffi::Array<int> written,
                                   ffi::Array<ffi::String> must_be_aligned) {
  const KnownLaunch known{variant, {written.begin(), written.end()}};
  return ffi::Function::FromPacked([=](ffi::PackedArgs values, ffi::Any*) {
    ValueReader reader;
    for (int i = 3; i < values.size(); ++i) {
      TVM_FFI_ICHECK(reader.Read(values[i], {}));
      if (reader.arguments.back().bits % 16 == 0 || must_be_aligned[i - 3].empty()) continue;
      TVM_FFI_THROW(ValueError) << "expected '" << must_be_aligned[i - 3] << "' of kernel "
                                << kernel
                                << " to be a multiple of 16, as its signature says, but it is not. "
                                << "Build the kernel without that ':16'.";
    }
    if (const std::string what = reader.UndeclaredWrite(known); !what.empty()) {
      TVM_FFI_THROW(RuntimeError) << "kernel " << kernel << " writes to " << what;
    }
    const GridSize size{values[0].cast<int64_t>(), values[1].cast<int64_t>(),
                        values[2].cast<int64_t>()};
    known.Run(CheckedGrid(size, known.grid_limits, kernel), reader, CurrentStream(device));
  });
}

}  // namespace

// Returns `launch`, a TVM-FFI function that takes a LaunchRequest's address, and `forget`.
py::object MakeHostKernel(py::dict fields) {
  auto* kernel = new HostKernel(fields);
  const auto launch = [=](void* request) { kernel->Launch(*static_cast<LaunchRequest*>(request)); };
  return py::make_tuple(ThroughTvmFfi(ffi::Function::FromTyped(launch)),
                        py::cpp_function([=] { kernel->Forget(); }));
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("tff.torch.binary_launch_function", BinaryLaunchFunction);
}

}  // namespace tff
