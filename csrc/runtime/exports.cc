// The functions on plans and bundles in TVM-FFI's global registry.
#include <tvm/ffi/reflection/registry.h>

#include "bundle/bundle.h"
#include "bundle/targets.h"
#include "plan/plan_runner.h"

namespace tff {
namespace {

using Words = ffi::Array<int64_t>;

void Admit(Ref<KeySet> set, Words key) {
  set->keys.Insert(std::vector<int64_t>(key.begin(), key.end()), true);
}

// Runs a plan's program, and returns the registers before the first instruction that fails.
Words EvaluateUntilFailure(Record plan, Words inputs, Words addresses, Words storages) {
  Registers registers;
  for (int64_t input : inputs) registers.push_back(input);
  for (int64_t address : addresses) registers.addresses.push_back(address);
  for (int64_t storage : storages) registers.storages.push_back(storage);
  TVM_FFI_ICHECK_EQ(Field<size_t>(plan, "input_count"), registers.size());
  const size_t count = Program(plan).RunUntilFailure(registers);
  return Words(registers.data(), registers.data() + count);
}

// Returns every register of a plan's program, or nothing if an instruction fails.
ffi::Optional<Words> Evaluate(Record plan, Words inputs, Words addresses, Words storages) {
  const Words registers = EvaluateUntilFailure(plan, inputs, addresses, storages);
  const size_t instruction_count = Field<ffi::Array<ffi::Any>>(plan, "instructions").size();
  if (registers.size() < inputs.size() + instruction_count) return std::nullopt;
  return registers;
}

// Wraps a plan that this process has traced, which runs only on `its_device`.
Ref<PrecompiledPlan> PrecompileOwnPlan(Record description, DLDevice its_device, Record plan) {
  return Ref<PrecompiledPlan>::New(description, [=](DLDevice device) {
    const bool is_its = std::bit_cast<int64_t>(device) == std::bit_cast<int64_t>(its_device);
    return is_its ? std::optional(plan) : std::nullopt;
  });
}

ffi::Function AsFunction(Ref<PlanRunner> runner) {
  return ffi::Function::FromPacked(
      [runner](ffi::PackedArgs arguments, ffi::Any*) { runner->Call(arguments); });
}

void Install(Ref<PlanRunner> runner, Words key, Record plan) {
  runner->Install(std::vector<int64_t>(key.begin(), key.end()), plan);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<KeySet>();
  ffi::reflection::ObjectDef<PlanCaptures>();
  ffi::reflection::ObjectDef<PlanRunner>();
  ffi::reflection::ObjectDef<PrecompiledPlan>();
  ffi::reflection::ObjectDef<BundledKernel>();
  ffi::reflection::ObjectDef<Bundle>();
  ffi::reflection::GlobalDef()
      .def("tff.plan.key_set", [] { return Ref<KeySet>::New(); })
      .def("tff.plan.admit", Admit)
      .def("tff.plan.captures", [] { return Ref<PlanCaptures>::New(); })
      .def_method("tff.plan.reasons_not_captured", &PlanCaptures::Reasons)
      .def("tff.plan.evaluate", Evaluate)
      .def("tff.plan.evaluate_until_failure", EvaluateUntilFailure)
      .def("tff.plan.precompiled", PrecompileOwnPlan)
      .def("tff.bundle.cpu_target", [] { return CpuTargets().front(); })
      .def("tff.bundle.open", [](ffi::Bytes path) { return Ref<Bundle>::New(path); })
      .def_method("tff.bundle.manifest", &Bundle::manifest_text)
      .def_method("tff.bundle.functions", &Bundle::functions)
      .def_method("tff.bundle.check_targets", &Bundle::CheckTargets)
      .def_method("tff.bundle.plans", &Bundle::Plans)
      .def("tff.plan_runner.create",
           [](ffi::Optional<bool> graphs) { return Ref<PlanRunner>::New(GraphModeOf(graphs)); })
      .def("tff.plan_runner.as_function", AsFunction)
      .def("tff.plan_runner.install", Install)
      .def_method("tff.plan_runner.set_precompiled", &PlanRunner::SetPrecompiled)
      .def_method("tff.plan_runner.stop_all_misses", &PlanRunner::StopAllMisses)
      .def_method("tff.plan_runner.stop_unrepeated_misses", &PlanRunner::StopUnrepeatedMisses)
      .def_method("tff.plan_runner.forget_plans", &PlanRunner::ForgetPlans)
      .def_method("tff.plan_runner.native_calls", &PlanRunner::native_calls)
      .def_method("tff.plan_runner.graph_calls", &PlanRunner::graph_calls);
}

}  // namespace tff
