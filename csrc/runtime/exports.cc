// The functions on plans and bundles in TVM-FFI's global registry.
#include <tvm/ffi/reflection/registry.h>

#include "bundle/bundle.h"
#include "bundle/targets.h"
#include "plan/plan_runner.h"

namespace tff {
namespace {

using Words = ffi::Array<int64_t>;

void Admit(KeySetRef set, Words key) {
  set->keys.Insert(std::vector<int64_t>(key.begin(), key.end()), true);
}

void ReadInputs(const Record& plan, const Words& inputs, Registers& registers) {
  for (int64_t input : inputs) registers.push_back(input);
  TVM_FFI_ICHECK_EQ(Field<size_t>(plan, "input_count"), registers.size());
}

// Every register of a plan's program, or nothing if a guard fails.
ffi::Optional<Words> Evaluate(Record plan, Words inputs) {
  Registers registers;
  ReadInputs(plan, inputs, registers);
  if (!Program(plan).Run(registers)) return std::nullopt;
  return Words(registers.span().begin(), registers.span().end());
}

// The registers before the first that fails.
Words EvaluateUntilFailure(Record plan, Words inputs) {
  Registers registers;
  ReadInputs(plan, inputs, registers);
  const size_t count = Program(plan).RunUntilFailure(registers);
  return Words(registers.data(), registers.data() + count);
}

// Of a plan that this process has made for one device.
PrecompiledPlanRef PrecompileOwnPlan(Record description, DLDevice its_device, Record plan) {
  return PrecompiledPlanRef(ffi::make_object<PrecompiledPlan>(description, [=](DLDevice device) {
    const bool is_its = std::bit_cast<int64_t>(device) == std::bit_cast<int64_t>(its_device);
    return is_its ? std::optional(plan) : std::nullopt;
  }));
}

ffi::Function AsFunction(PlanRunnerRef runner) {
  return ffi::Function::FromPacked(
      [runner](ffi::PackedArgs arguments, ffi::Any*) { runner->Call(arguments); });
}

void Install(PlanRunnerRef runner, Words key, Record plan) {
  runner->Install(std::vector<int64_t>(key.begin(), key.end()), plan);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<KeySet>();
  ffi::reflection::ObjectDef<PlanRunner>();
  ffi::reflection::ObjectDef<PrecompiledPlan>();
  ffi::reflection::ObjectDef<BundledKernel>();
  ffi::reflection::ObjectDef<Bundle>();
  ffi::reflection::GlobalDef()
      .def("tff.plan.key_set", [] { return KeySetRef(ffi::make_object<KeySet>()); })
      .def("tff.plan.admit", Admit)
      .def("tff.plan.evaluate", Evaluate)
      .def("tff.plan.evaluate_until_failure", EvaluateUntilFailure)
      .def("tff.plan.precompiled", PrecompileOwnPlan)
      .def("tff.bundle.cpu_target", [] { return CpuTargets().front(); })
      .def("tff.bundle.open",
           [](ffi::Bytes path) { return BundleRef(ffi::make_object<Bundle>(path)); })
      .def("tff.bundle.manifest",
           [](BundleRef bundle) { return ffi::String(std::string(bundle->manifest_text())); })
      .def("tff.bundle.functions", [](BundleRef bundle) { return bundle->functions(); })
      .def("tff.bundle.check_targets", [](BundleRef bundle) { bundle->CheckTargets(); })
      .def("tff.bundle.plans",
           [](BundleRef bundle, int64_t function, std::string role, Record bindings,
              int64_t first_id) {
             return bundle->Plans(function, role.c_str(), bindings, first_id);
           })
      .def("tff.plan_runner.set_precompiled",
           [](PlanRunnerRef runner, ffi::Array<PrecompiledPlanRef> plans) {
             runner->SetPrecompiled(plans);
           })
      .def("tff.plan_runner.create", [] { return PlanRunnerRef(ffi::make_object<PlanRunner>()); })
      .def("tff.plan_runner.as_function", AsFunction)
      .def("tff.plan_runner.install", Install)
      .def("tff.plan_runner.stop_all_misses",
           [](PlanRunnerRef runner, int64_t entry_id) { runner->StopAllMisses(entry_id); })
      .def("tff.plan_runner.stop_unrepeated_misses",
           [](PlanRunnerRef runner, int64_t entry_id, int64_t until_native_calls) {
             runner->StopUnrepeatedMisses(entry_id, until_native_calls);
           })
      .def("tff.plan_runner.forget_plans", [](PlanRunnerRef runner) { runner->ForgetPlans(); })
      .def("tff.plan_runner.native_calls",
           [](PlanRunnerRef runner) { return runner->native_calls(); });
}

}  // namespace tff
