#ifndef TFF_RUNTIME_KERNEL_H_
#define TFF_RUNTIME_KERNEL_H_

#include <dlpack/dlpack.h>
#include <tff/small_vector.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/object.h>

#include <span>
#include <variant>
#include <vector>

#include "cpu_function.h"
#include "cuda_driver.h"
#include "record.h"
#include "table.h"

namespace tff {

// A kernel's argument, or a launch option, at one launch.
struct KernelArgument {
  // Numbered as ArgumentKind in torch_triton_ffi/kernel/arguments.py.
  enum Kind : int32_t { kPointer, kInt, kFloat, kBool, kConstant };

  Kind kind;
  // A pointer's element type: any number that tells types apart.
  int32_t element_type;
  // An address, a value, a double's bits, or the number of a constant that only Python can read.
  int64_t bits;
};

// One compilation of a kernel.
class Variant {
 public:
  Variant(const Record& record, DLDevice device);

  // The arguments that the kernel may store through.
  const std::vector<int>& written() const { return written_; }
  int64_t ScratchBytes(const Grid& grid) const;
  void Launch(const Grid& grid, std::span<const KernelArgument> arguments, void* scratch,
              Host& host) const;

 private:
  struct Parameter {
    int argument;
    bool is_float32;
  };

  std::variant<CudaFunction, CpuFunction> function_;
  DLDevice device_;
  std::vector<Parameter> parameters_;
  std::vector<int> written_;
  int64_t scratch_bytes_per_program_;
};

// The variants of one Triton kernel, told apart by Triton's specialisation rules.
class Kernel : public ffi::Object {
 public:
  using Key = SmallVector<int64_t, 64>;

  // One rule an argument.
  explicit Kernel(const ffi::Array<Record>& rules);

  void MakeKey(DLDevice device, std::span<const KernelArgument> arguments, Key& key) const;

  // `compile(device, arguments)` gives the record of a variant that is missing. No lock is held
  // while it runs, so threads that miss together each load a copy, and the first is kept in use.
  const Variant& Resolve(DLDevice device, std::span<const KernelArgument> arguments,
                         const ffi::Function& compile);

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.Kernel", Kernel, ffi::Object);

 private:
  struct Rule {
    bool is_constexpr;
    bool specialize;
    bool on_alignment;
  };

  std::vector<Rule> rules_;
  Table<Variant> variants_;
};

class KernelRef : public ffi::ObjectRef {
 public:
  explicit KernelRef(ffi::ObjectPtr<Kernel> kernel) : ObjectRef(std::move(kernel)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(KernelRef, ffi::ObjectRef, Kernel);
};

}  // namespace tff

#endif  // TFF_RUNTIME_KERNEL_H_
