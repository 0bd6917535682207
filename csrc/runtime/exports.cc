// The runtime's functions in TVM-FFI's global registry.
#include <tvm/ffi/reflection/registry.h>

#include "kernel.h"
#include "launcher.h"

namespace tff {
namespace {

using Words = ffi::Array<int64_t>;

std::vector<KernelArgument> ReadKernelArguments(const ffi::Array<Words>& triples) {
  std::vector<KernelArgument> arguments;
  for (const Words& triple : triples) {
    arguments.push_back(
        {static_cast<KernelArgument::Kind>(triple[0]), static_cast<int32_t>(triple[1]), triple[2]});
  }
  return arguments;
}

Words KeyOfVariant(KernelRef kernel, DLDevice device, ffi::Array<Words> arguments) {
  VariantKey key;
  kernel->MakeKey(device, ReadKernelArguments(arguments), key);
  return Words(key.span().begin(), key.span().end());
}

void LoadVariant(KernelRef kernel, DLDevice device, ffi::Array<Words> arguments,
                 ffi::Function compile) {
  kernel->Resolve(device, ReadKernelArguments(arguments), compile);
}

// For launches that no plan makes: gives a function of a ParallelFor, a grid and the cells.
ffi::Function CpuLauncher(Record variant) {
  return ffi::Function::FromTyped(
      [function = CpuFunction(variant)](void* pool, Words grid, Words cells) {
        function.Launch({grid[0], grid[1], grid[2]}, reinterpret_cast<ParallelFor>(pool),
                        std::vector<int64_t>(cells.begin(), cells.end()).data());
      });
}

// Gives a function of a KernelCall's address.
ffi::Function VariantLauncher(Record variant, DLDevice device) {
  return ffi::Function::FromTyped([loaded = Variant(variant, device)](void* call) {
    loaded.Launch(*static_cast<const KernelCall*>(call));
  });
}

void Admit(KeySetRef set, Words key) {
  set->keys.Insert(std::vector<int64_t>(key.begin(), key.end()), true);
}

// Every register of a plan's program, or nothing if a guard fails.
ffi::Optional<Words> Evaluate(Record plan, Words inputs) {
  Registers registers;
  for (int64_t input : inputs) registers.push_back(input);
  TVM_FFI_ICHECK_EQ(Field<size_t>(plan, "input_count"), registers.size());
  if (!Program(plan).Run(registers)) return std::nullopt;
  return Words(registers.span().begin(), registers.span().end());
}

ffi::Function AsFunction(LauncherRef launcher) {
  return ffi::Function::FromPacked(
      [launcher](ffi::PackedArgs arguments, ffi::Any*) { launcher->Call(arguments); });
}

void Install(LauncherRef launcher, Words key, Record plan) {
  launcher->Install(std::vector<int64_t>(key.begin(), key.end()), plan);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<Kernel>();
  ffi::reflection::ObjectDef<KeySet>();
  ffi::reflection::ObjectDef<Launcher>();
  ffi::reflection::GlobalDef()
      .def("tff.kernel.create",
           [](ffi::Array<Record> rules) { return KernelRef(ffi::make_object<Kernel>(rules)); })
      .def("tff.kernel.variant_key", KeyOfVariant)
      .def("tff.kernel.load_variant", LoadVariant)
      .def("tff.kernel.cpu_launcher", CpuLauncher)
      .def("tff.kernel.variant_launcher", VariantLauncher)
      .def("tff.kernel.ask_allocators", Variant::AskAllocators)
      .def("tff.plan.key_set", [] { return KeySetRef(ffi::make_object<KeySet>()); })
      .def("tff.plan.admit", Admit)
      .def("tff.plan.evaluate", Evaluate)
      .def("tff.launcher.create", [] { return LauncherRef(ffi::make_object<Launcher>()); })
      .def("tff.launcher.as_function", AsFunction)
      .def("tff.launcher.install", Install)
      .def("tff.launcher.forget_plans", [](LauncherRef launcher) { launcher->ForgetPlans(); })
      .def("tff.launcher.native_calls",
           [](LauncherRef launcher) { return launcher->native_calls(); });
}

}  // namespace tff
