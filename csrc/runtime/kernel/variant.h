#ifndef TFF_RUNTIME_VARIANT_H_
#define TFF_RUNTIME_VARIANT_H_

#include <tff/detail/kernel_call.h>
#include <tvm/ffi/function.h>

#include <variant>
#include <vector>

#include "cpu/cpu_function.h"
#include "cuda/cuda_driver.h"
#include "kernel/parameters.h"
#include "record.h"

namespace tff {

// One compilation of a kernel.
class Variant {
 public:
  Variant(const Record& record, DLDevice device);

  // The arguments that the kernel may store through.
  const std::vector<int>& written() const { return written_; }
  void Launch(const KernelCall& call) const;

  // Whether to ask a variant's `allocator(bytes, stream)` for scratch memory before the host. It
  // gives an address, or zero.
  static void AskAllocators(bool ask);

 private:
  void LaunchOnGpu(const CudaFunction& function, const KernelCall& call,
                   Parameters::Cells& cells) const;
  int64_t Scratch(const KernelCall& call, void* stream) const;

  std::variant<CudaFunction, CpuFunction> function_;
  DLDevice device_;
  Parameters parameters_;
  std::vector<int> written_;
  int64_t scratch_bytes_per_program_;
  ffi::Optional<ffi::Function> allocator_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_VARIANT_H_
