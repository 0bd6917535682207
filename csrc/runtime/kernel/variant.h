// Launches one compilation of a kernel, on a GPU or on the CPU.
#pragma once

#include <tvm/ffi/function.h>

#include <variant>

#include "cpu/cpu_function.h"
#include "cuda/cuda_driver.h"
#include "kernel/parameters.h"

namespace tff {

// A loaded variant, built from the record that a back end's `describe` returns. Any thread may
// launch it. A failure to load or to launch throws ffi::Error.
class Variant {
 public:
  Variant(const Record& record, DLDevice device);

  // The positions of the arguments that the kernel may write through.
  const std::vector<int>& written() const { return written_; }
  void Launch(const KernelCall& call) const;

  // Sets, for the whole process, whether a launch first asks its record's `allocator(bytes,
  // stream)` for scratch memory. If that returns zero instead of an address, the framework
  // allocates.
  static void AskAllocators(bool ask) { asks_allocators_ = ask; }

 private:
  void LaunchOnGpu(const CudaFunction& function, const KernelCall& call,
                   Parameters::Cells& cells) const;
  int64_t Scratch(const KernelCall& call, void* stream) const;

  static inline std::atomic<bool> asks_allocators_ = false;

  std::variant<CudaFunction, CpuFunction> function_;
  DLDevice device_;
  Parameters parameters_;
  std::vector<int> written_;
  int64_t scratch_bytes_per_program_;
  ffi::Optional<ffi::Function> allocator_;
};

}  // namespace tff
