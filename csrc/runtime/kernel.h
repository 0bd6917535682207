#ifndef TFF_RUNTIME_KERNEL_H_
#define TFF_RUNTIME_KERNEL_H_

#include <tff/kernel_call.h>
#include <tff/table.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/object.h>

#include <span>
#include <vector>

#include "record.h"
#include "variant.h"

namespace tff {

// The variants of one Triton kernel, told apart by Triton's specialisation rules.
class Kernel : public ffi::Object {
 public:
  // One rule an argument.
  explicit Kernel(const ffi::Array<Record>& rules);

  void MakeKey(DLDevice device, std::span<const KernelArgument> arguments, VariantKey& key) const;

  // `compile(device, arguments)` gives the record of a variant that is missing. No lock is held
  // while it runs, so threads that miss together each load a copy, and the first is kept in use.
  const Variant& Resolve(DLDevice device, std::span<const KernelArgument> arguments,
                         const ffi::Function& compile);

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.Kernel", Kernel, ffi::Object);

 private:
  std::vector<Specialization> rules_;
  Table<Variant> variants_;
};

class KernelRef : public ffi::ObjectRef {
 public:
  explicit KernelRef(ffi::ObjectPtr<Kernel> kernel) : ObjectRef(std::move(kernel)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(KernelRef, ffi::ObjectRef, Kernel);
};

}  // namespace tff

#endif  // TFF_RUNTIME_KERNEL_H_
