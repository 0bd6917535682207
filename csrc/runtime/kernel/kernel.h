#ifndef TFF_RUNTIME_KERNEL_H_
#define TFF_RUNTIME_KERNEL_H_

#include <tff/detail/kernel_call.h>
#include <tff/detail/table.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/object.h>

#include <span>
#include <vector>

#include "kernel/variant.h"
#include "record.h"

namespace tff {

// The variants of one Triton kernel, told apart by Triton's specialisation rules.
class Kernel : public ffi::Object {
 public:
  // There is one rule for each argument. `pipeline`, if given, is asked at each launch for a number
  // that also tells variants apart: Triton asks its stages hook in the same way.
  Kernel(const ffi::Array<Record>& rules, ffi::Optional<ffi::Function> pipeline);

  void MakeKey(DLDevice device, std::span<const KernelArgument> arguments, VariantKey& key) const;

  // `compile(device, arguments)` gives the record of a variant that is missing. No lock is held
  // while it runs, so threads that miss together each call it, and the first result is kept in use.
  const Variant& Resolve(DLDevice device, std::span<const KernelArgument> arguments,
                         const ffi::Function& compile);

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.Kernel", Kernel, ffi::Object);

 private:
  std::vector<Specialization> rules_;
  ffi::Optional<ffi::Function> pipeline_;
  Table<Variant> variants_;
};

class KernelRef : public ffi::ObjectRef {
 public:
  explicit KernelRef(ffi::ObjectPtr<Kernel> kernel) : ObjectRef(std::move(kernel)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(KernelRef, ffi::ObjectRef, Kernel);
};

}  // namespace tff

#endif  // TFF_RUNTIME_KERNEL_H_
