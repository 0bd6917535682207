// Opens a bundle, and links its stored plans to this process's devices, kernels and torch ops.
#include "bundle/bundle.h"

#include "bundle/bundle_check.h"
#include "bundle/targets.h"

namespace tff {
namespace {

// Replaces the names and indices in a stored step with the device, kernel or op that they mean.
Record LinkStep(const Record& stored, DLDevice device,
                const ffi::Array<Ref<BundledKernel>>& kernels) {
  Record step = CopyOf(stored);
  const auto kind = Field<std::string>(step, "step");
  if (step.count("device") != 0) LinkDevice(step, device);
  if (kind == "launch") step.Set("kernel", kernels[Field<int64_t>(step, "kernel")]);
  if (kind == "call") {
    const ffi::Function bind = ffi::Function::GetGlobalRequired("tff.torch.bind_op");
    step.Set("function", bind(step.at("op"), step.at("overload"), step.at("recipes")));
  }
  return step;
}

// Converts a plan from its stored form to the record that Plan's constructor reads.
Record LinkPlan(const Record& stored, DLDevice device,
                const ffi::Array<Ref<BundledKernel>>& kernels, const Record& bindings, int64_t id) {
  ffi::Array<Record> steps;
  for (const Record& step : ListField<Record>(stored, "steps")) {
    steps.push_back(LinkStep(step, device, kernels));
  }
  auto instructions = Field<ffi::Array<Record>>(stored, "instructions");
  for (const Record& bound : ListField<Record>(stored, "bound")) {
    const auto number = Field<int64_t>(bindings, Field<std::string>(bound, "name").c_str());
    instructions.Set(Field<int64_t>(bound, "instruction"),
                     {{"op", "const"}, {"operands", ffi::Array<int64_t>{number}}});
  }
  return {{"id", id},
          {"is_native", true},
          {"input_count", stored.at("input_count")},
          {"slot_count", stored.at("slot_count")},
          {"instructions", instructions},
          {"steps", steps},
          {"tuning_key", ffi::Array<int64_t>()}};
}

// Copies a stored plan, and replaces each @ name among its arguments with this process's spellings.
Record WithBoundSpellings(const Record& stored, const Record& bindings) {
  ffi::Array<Record> arguments;
  for (const Record& argument : ListField<Record>(stored, "arguments")) {
    const auto spellings = bindings.Get(ListField<ffi::String>(argument, "is")[0]);
    Record bound = argument;
    if (spellings) bound.Set("is", *spellings);
    arguments.push_back(bound);
  }
  Record description = CopyOf(stored);
  description.Set("arguments", arguments);
  return description;
}

}  // namespace

Bundle::Bundle(const std::string& path) : path_(path) {
  const auto malformed = [&](const std::string& what) {
    Refuse(file_ ? "it is malformed: " + what.substr(0, 200) + ". Save it again." : what);
  };
  try {
    file_ = std::make_shared<BundleFile>(path);
    manifest_ = file_->ParseManifest();
    CheckManifest(manifest_, *file_);
    for (const Record& kernel : ListField<Record>(manifest_, "kernels")) {
      kernels_.push_back(Ref<BundledKernel>::New(kernel, file_));
    }
  } catch (const ffi::Error& error) {
    malformed(error.message());
  } catch (const std::exception& error) {
    malformed(error.what());
  }
}

void Bundle::Refuse(const std::string& why) const {
  TVM_FFI_THROW(ValueError) << "cannot load the bundle " << path_ << ": " << why;
  __builtin_unreachable();
}

void Bundle::CheckTargets() const {
  const auto targets = ListField<std::string>(manifest_, "targets");
  if (std::ranges::any_of(targets, CanRun)) return;
  std::string wanted, gpus;
  for (const std::string& target : targets) wanted += (wanted.empty() ? "" : " and ") + target;
  for (const std::string& target : GpuTargets()) gpus += target + ", ";
  Refuse("it is for " + wanted + ", and this machine has " + (gpus.empty() ? "no GPU, " : gpus) +
         "and an " + CpuTargets().front() +
         " CPU. Precompile for one of those, and save it again.");
}

ffi::Array<Ref<PrecompiledPlan>> Bundle::Plans(int64_t function, const std::string& role,
                                               const Record& bindings, int64_t first_id) const {
  ffi::Array<Ref<PrecompiledPlan>> plans;
  for (const Record& stored : ListField<Record>(functions()[function], role.c_str())) {
    const auto link = [=, kernels = kernels_,
                       id = first_id++](DLDevice device) -> std::optional<Record> {
      if (!RunsOn(Field<std::string>(stored, "target"), device)) return std::nullopt;
      return LinkPlan(stored, device, kernels, bindings, id);
    };
    plans.push_back(Ref<PrecompiledPlan>::New(WithBoundSpellings(stored, bindings), link));
  }
  return plans;
}

}  // namespace tff
