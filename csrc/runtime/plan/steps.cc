#include "plan/steps.h"

#include "layout.h"

namespace tff {
namespace {

// An argument of a call step, or a result: a tensor's slot, a scalar's register, or None.
struct Operand {
  enum Kind { kNone, kTensor, kInt, kFloat, kBool };

  explicit Operand(const Record& record)
      : kind(EnumField<Kind>(record, "type",
                             {{"none", kNone},
                              {"tensor", kTensor},
                              {"int", kInt},
                              {"float", kFloat},
                              {"bool", kBool}})),
        index(Field<int>(record, "index")) {}

  ffi::AnyView Value(const int64_t* registers) const {
    switch (kind) {
      case kTensor:
        return index;
      case kInt:
        return registers[index];
      case kFloat:
        return std::bit_cast<double>(registers[index]);
      case kBool:
        return registers[index] != 0;
      default:
        return nullptr;
    }
  }

  Kind kind;
  int index;
};

// Puts a new tensor in a slot.
Step AllocateStep(const Record& record) {
  const int slot = Field<int>(record, "slot");
  const LayoutTemplate layout_template(record);
  return [=](PlanRun& run) {
    layout_template.With(run.registers,
                         [&](const Layout& layout) { run.queue.Allocate(slot, layout); });
  };
}

// Gives the tensor that an op has left in a slot the expected strides.
Step ConformStep(const Record& record) {
  const int slot = Field<int>(record, "slot");
  const LayoutTemplate layout_template(record);
  return [=](PlanRun& run) {
    layout_template.With(run.registers,
                         [&](const Layout& layout) { run.framework.Conform(slot, layout); });
  };
}

// Empties a slot.
Step ReleaseStep(const Record& record) {
  const int slot = Field<int>(record, "value");
  return [=](PlanRun& run) { run.queue.Release(slot); };
}

// Puts a view of one slot's tensor into another slot.
template <auto kMethod>
Step ViewStep(const Record& record) {
  const int slot = Field<int>(record, "slot");
  const int base = Field<int>(record, "base");
  const int offset = Field<int>(record, "byte_offset");
  const LayoutTemplate layout_template(record);
  return [=](PlanRun& run) {
    layout_template.With(run.registers, [&](const Layout& layout) {
      (run.framework.*kMethod)(slot, base, layout, run.registers[offset]);
    });
  };
}

// Calls `function(framework, operands...)`, which runs a torch op or a TVM-FFI function. A tensor
// is passed as the number of its slot.
Step CallStep(const Record& record) {
  const auto function = Field<ffi::Function>(record, "function");
  const auto records = ListField<Record>(record, "operands");
  const std::vector<Operand> operands(records.begin(), records.end());
  return [=](PlanRun& run) {
    run.queue.Flush();
    SmallVector<ffi::AnyView, 32> arguments;
    arguments.push_back(static_cast<void*>(&run.framework));
    for (const Operand& operand : operands) arguments.push_back(operand.Value(run.registers));
    ffi::Any ignored;
    function.CallPacked(arguments.data(), static_cast<int32_t>(arguments.size()), &ignored);
  };
}

// A step with one integer operand: it marks a slot as written, or groups results.
template <auto kMethod>
Step CountStep(const Record& record) {
  const int value = Field<int>(record, "value");
  return [=](PlanRun& run) { (run.framework.*kMethod)(value); };
}

// Starts a named range for the framework's profiler.
Step EnterRangeStep(const Record& record) {
  const auto name = Field<std::string>(record, "name");
  return [=](PlanRun& run) { run.framework.EnterRange(name); };
}

Step ExitRangeStep(const Record&) {
  return [](PlanRun& run) { run.framework.ExitRange(); };
}

// Appends a tensor, a scalar or None to the call's results.
Step ReturnStep(const Record& record) {
  const Operand result(record);
  return [=](PlanRun& run) {
    if (result.kind == Operand::kTensor) return run.framework.ReturnTensor(result.index);
    run.framework.ReturnScalar(result.Value(run.registers));
  };
}

Step MakeLaunchStep(const Record& record) { return LaunchStep(record); }

}  // namespace

Step MakeStep(const Record& record) {
  using Make = Step (*)(const Record&);
  const auto make = EnumField<Make>(record, "step",
                                    {{"allocate", AllocateStep},
                                     {"conform", ConformStep},
                                     {"view", ViewStep<&Framework::View>},
                                     {"tracked view", ViewStep<&Framework::TrackedView>},
                                     {"mark written", CountStep<&Framework::MarkWritten>},
                                     {"launch", MakeLaunchStep},
                                     {"call", CallStep},
                                     {"release", ReleaseStep},
                                     {"enter range", EnterRangeStep},
                                     {"exit range", ExitRangeStep},
                                     {"return", ReturnStep},
                                     {"group", CountStep<&Framework::GroupReturned>}});
  return make(record);
}

LaunchStep::LaunchStep(const Record& record)
    : device_(Field<DLDevice>(record, "device")),
      grid_(ListField<int>(record, "grid")),
      scratch_slot_(Field<int>(record, "scratch_slot")) {
  if (record.count("compile") != 0) {
    kernel_ = Field<Ref<Kernel>>(record, "kernel");
    compile_ = Field<ffi::Function>(record, "compile");
  } else {
    bundled_ = Field<Ref<BundledKernel>>(record, "kernel");
  }
  for (const Record& argument : ListField<Record>(record, "arguments")) {
    const auto kind = static_cast<KernelArgument::Kind>(Field<int>(argument, "kind"));
    const bool is_address_as_int = !bundled_.defined() && argument.count("is_address") != 0;
    sources_.push_back({kind, Field<int>(argument, "element_type"), Field<int>(argument, "slot"),
                        Field<int>(argument, "register"),
                        Field<ffi::String>(argument, "error_if_written"),
                        kind == KernelArgument::kPointer || is_address_as_int});
  }
}

bool LaunchStep::HasVariant(const int64_t* registers, std::string* miss_reason) const {
  if (!bundled_.defined()) return true;
  // No tensor has been allocated yet, so the variant must accept an unaligned address.
  const auto bits_of = [&](int index) -> int64_t {
    const Source& source = sources_[index];
    return source.kind == KernelArgument::kPointer ? 1 : registers[source.value];
  };
  return bundled_->Has(bits_of, miss_reason);
}

void LaunchStep::WithCall(auto&& address_of, const int64_t* registers, auto&& use) const {
  SmallVector<KernelArgument, 48> arguments;
  for (const Source& source : sources_) {
    int64_t bits = registers[source.value];
    if (source.is_address) {
      // An empty tensor has a null address, as in torch, and so have its views.
      const auto base = reinterpret_cast<uint64_t>(address_of(source.slot));
      bits = base == 0 ? 0 : static_cast<int64_t>(base + bits);
    }
    arguments.push_back({source.kind, source.element_type, bits});
  }
  // A missing variant is compiled here, in mid-plan as Triton would do it, so that no earlier
  // step has to be repeated.
  const Variant& variant = bundled_.defined()
                               ? bundled_->Resolve(device_, arguments.span())
                               : kernel_->Resolve(device_, arguments.span(), compile_);
  for (int index : variant.written()) {
    const std::string& error = sources_[index].error_if_written;
    if (!error.empty()) TVM_FFI_THROW(SchemaViolation) << error;
  }

  // The plan's guards keep each extent between zero and CUDA's limit.
  const Grid grid{registers[grid_[0]], registers[grid_[1]], registers[grid_[2]]};
  if (grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0) return;
  use(variant, grid, arguments.span());
}

void LaunchStep::operator()(PlanRun& run) const {
  const auto address_of = [&](int slot) { return run.framework.Data(slot); };
  WithCall(address_of, run.registers,
           [&](const Variant& variant, const Grid& grid, auto arguments) {
             variant.Launch({run.framework, grid, arguments, scratch_slot_}, run.queue);
           });
}

bool LaunchStep::AddTo(LaunchBatch& batch, const std::function<void*(int)>& address_of,
                       const int64_t* registers) const {
  bool is_added = false;
  WithCall(address_of, registers, [&](const Variant& variant, const Grid& grid, auto arguments) {
    is_added = variant.AddTo(batch, grid, arguments);
  });
  return is_added;
}

}  // namespace tff
