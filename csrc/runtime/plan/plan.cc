// The kinds of step, and how a plan is built from its record and run.
#include "plan/plan.h"

#include "bundle/bundled_kernel.h"
#include "kernel/kernel.h"
#include "plan/replay.h"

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

// Allocates a slot's tensor, or gives the one that an op left there the expected strides.
template <auto kMethod>
Step LayoutStep(const Record& record) {
  const int slot = Field<int>(record, "slot");
  const LayoutTemplate layout_template(record);
  return [=](Framework& framework, const int64_t* registers) {
    layout_template.With(registers,
                         [&](const Layout& layout) { (framework.*kMethod)(slot, layout); });
  };
}

// Puts a view of one slot's tensor into another slot.
template <auto kMethod>
Step ViewStep(const Record& record) {
  const int slot = Field<int>(record, "slot");
  const int base = Field<int>(record, "base");
  const int offset = Field<int>(record, "byte_offset");
  const LayoutTemplate layout_template(record);
  return [=](Framework& framework, const int64_t* registers) {
    layout_template.With(registers, [&](const Layout& layout) {
      (framework.*kMethod)(slot, base, layout, registers[offset]);
    });
  };
}

// Calls `function(framework, operands...)`, which runs a torch op or a TVM-FFI function. A tensor
// is passed as the number of its slot.
Step CallStep(const Record& record) {
  const auto function = Field<ffi::Function>(record, "function");
  const auto records = ListField<Record>(record, "operands");
  const std::vector<Operand> operands(records.begin(), records.end());
  return [=](Framework& framework, const int64_t* registers) {
    SmallVector<ffi::AnyView, 32> arguments;
    arguments.push_back(static_cast<void*>(&framework));
    for (const Operand& operand : operands) arguments.push_back(operand.Value(registers));
    ffi::Any ignored;
    function.CallPacked(arguments.data(), static_cast<int32_t>(arguments.size()), &ignored);
  };
}

// A step with one integer operand: it releases a slot, marks one as written, or groups results.
template <auto kMethod>
Step CountStep(const Record& record) {
  const int value = Field<int>(record, "value");
  return [=](Framework& framework, const int64_t*) { (framework.*kMethod)(value); };
}

// Appends a tensor, a scalar or None to the call's results.
Step ReturnStep(const Record& record) {
  const Operand result(record);
  return [=](Framework& framework, const int64_t* registers) {
    if (result.kind == Operand::kTensor) return framework.ReturnTensor(result.index);
    framework.ReturnScalar(result.Value(registers));
  };
}

}  // namespace

// Launches a Triton kernel. The variant is chosen on each call, from the arguments' values.
class LaunchStep {
 public:
  explicit LaunchStep(const Record& record)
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
      sources_.push_back({static_cast<KernelArgument::Kind>(Field<int>(argument, "kind")),
                          Field<int>(argument, "element_type"), Field<int>(argument, "slot"),
                          Field<int>(argument, "register"),
                          Field<ffi::String>(argument, "error_if_written")});
    }
  }

  bool HasVariant(const int64_t* registers, std::string* miss_reason) const {
    if (!bundled_.defined()) return true;
    // No tensor has been allocated yet, so the variant must accept an unaligned address.
    const auto bits_of = [&](int index) -> int64_t {
      const Source& source = sources_[index];
      return source.kind == KernelArgument::kPointer ? 1 : registers[source.value];
    };
    return bundled_->Has(bits_of, miss_reason);
  }

  void Run(Framework& framework, const int64_t* registers) const {
    WithCall(framework, registers,
             [](const Variant& variant, const KernelCall& call) { variant.Launch(call); });
  }

  void AddTo(Replay& replay, Framework& framework, const int64_t* registers) const {
    std::vector<int> slots;
    for (const Source& source : sources_) slots.push_back(source.slot);
    WithCall(framework, registers, [&](const Variant& variant, const KernelCall& call) {
      replay.Add(variant, call, slots);
    });
  }

 private:
  // Computes the arguments and the grid, finds the variant, and passes them to `use`. An empty grid
  // launches nothing.
  template <typename Use>
  void WithCall(Framework& framework, const int64_t* registers, Use&& use) const {
    SmallVector<KernelArgument, 48> arguments;
    for (const Source& source : sources_) {
      int64_t bits = registers[source.value];
      if (source.kind == KernelArgument::kPointer) {
        // An empty tensor has a null address, as in torch, and so have its views.
        const auto base = reinterpret_cast<uint64_t>(framework.Data(source.slot));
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
    use(variant, KernelCall{framework, grid, arguments.span(), scratch_slot_});
  }

  // Where one of the kernel's arguments comes from.
  struct Source {
    KernelArgument::Kind kind;
    int32_t element_type;
    int slot;
    int value;  // The register of a scalar, or of a pointer's byte offset in its slot's tensor.
    std::string error_if_written;
  };

  // A traced plan has `kernel_` and `compile_`. A plan from a bundle has `bundled_` instead.
  Ref<Kernel> kernel_{ffi::UnsafeInit{}};
  ffi::Function compile_;
  Ref<BundledKernel> bundled_{ffi::UnsafeInit{}};
  DLDevice device_;
  std::vector<int> grid_;
  int scratch_slot_;
  std::vector<Source> sources_;
};

Plan::Plan(const Record& record)
    : id_(Field<int64_t>(record, "id")),
      is_native_(Field<bool>(record, "is_native")),
      slot_count_(Field<int>(record, "slot_count")),
      program_(record),
      tuning_key_(ListField<int>(record, "tuning_key")) {
  if (record.count("state_holds") != 0) state_holds_ = Field<ffi::Function>(record, "state_holds");
  if (!tuning_key_.empty()) tuned_for_ = Field<Ref<KeySet>>(record, "tuned_for");
  for (const Record& step : ListField<Record>(record, "steps")) {
    if (Field<ffi::String>(step, "step") == "launch") {
      const auto launch = launches_.emplace_back(std::make_shared<LaunchStep>(step));
      steps_.push_back([launch](Framework& framework, const int64_t* registers) {
        launch->Run(framework, registers);
      });
      continue;
    }
    using MakeStep = Step (*)(const Record&);
    const auto make = EnumField<MakeStep>(step, "step",
                                          {{"allocate", LayoutStep<&Framework::Allocate>},
                                           {"conform", LayoutStep<&Framework::Conform>},
                                           {"view", ViewStep<&Framework::View>},
                                           {"tracked view", ViewStep<&Framework::TrackedView>},
                                           {"mark written", CountStep<&Framework::MarkWritten>},
                                           {"call", CallStep},
                                           {"release", CountStep<&Framework::Release>},
                                           {"return", ReturnStep},
                                           {"group", CountStep<&Framework::GroupReturned>}});
    steps_.push_back(make(step));
  }
}

bool Plan::Serves(Registers& registers) const {
  if (!StateHolds() || !program_.Run(registers)) return false;
  if (tuning_key_.empty()) return true;
  SmallVector<int64_t, 32> key;
  for (int index : tuning_key_) key.push_back(registers[index]);
  return tuned_for_.value()->keys.Find(key.span()) != nullptr;
}

bool Plan::HasVariants(const int64_t* registers, std::string* miss_reason) const {
  return std::ranges::all_of(
      launches_, [&](const auto& launch) { return launch->HasVariant(registers, miss_reason); });
}

void Plan::Run(Framework& framework, const int64_t* registers) const {
  framework.ReserveSlots(slot_count_);
  for (const Step& step : steps_) step(framework, registers);
}

void Plan::AddLaunchesTo(Replay& replay, Framework& framework, const int64_t* registers) const {
  for (const auto& launch : launches_) launch->AddTo(replay, framework, registers);
}

}  // namespace tff
