// Chooses the variant for each launch that a plan makes.
#pragma once

#include <tff/detail/variant_cache.h>

#include "kernel/variant.h"
#include "ref.h"

namespace tff {

// The variants of one Triton kernel. Plans share it by reference count, and any thread may use it.
// Its Python half is NativeKernel in torch_triton_ffi/backends/variants.py.
class Kernel : public ffi::Object {
 public:
  // There is one rule for each argument. `pipeline`, if given, is called at each launch, and the
  // number that it returns is part of the key. Triton calls its stages hook in the same way.
  Kernel(const RuleRecords& rules, ffi::Optional<ffi::Function> pipeline)
      : variants_(rules), pipeline_(std::move(pipeline)) {}

  void MakeKey(DLDevice device, std::span<const KernelArgument> arguments, VariantKey& key) const;

  // Returns the variant for `arguments`, which lives as long as this kernel. If there is none,
  // `compile(device, arguments)` must return its record, or throw. No lock is held meanwhile, so
  // threads that miss together each compile, and later launches use the first result.
  const Variant& Resolve(DLDevice device, std::span<const KernelArgument> arguments,
                         const ffi::Function& compile);

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.Kernel", Kernel, ffi::Object);

 private:
  VariantCache<Variant> variants_;
  ffi::Optional<ffi::Function> pipeline_;
};

}  // namespace tff
