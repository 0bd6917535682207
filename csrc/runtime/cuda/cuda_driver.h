#ifndef TFF_RUNTIME_CUDA_DRIVER_H_
#define TFF_RUNTIME_CUDA_DRIVER_H_

#include <tff/detail/kernel_call.h>
#include <tff/detail/table.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "record.h"

namespace tff {

struct alignas(128) TensorMap {
  uint64_t words[16];
};

// What a compiled kernel assumes of a tensor descriptor that is made on the host.
class TensorMapFormat {
 public:
  explicit TensorMapFormat(const Record& record);

  // `cells` begins with the address, the sizes and the strides. A context must be current.
  void Encode(std::span<const int64_t> cells, TensorMap& map, const std::string& kernel) const;

 private:
  std::vector<uint32_t> box_;  // innermost first
  int element_type_;
  int element_bytes_;
  int swizzle_;
  bool fills_with_nan_;
  int innermost_scale_;
  bool patches_small_maps_;
};

struct Gpu {
  int handle;  // a CUdevice
  void* primary_context;
};

// A kernel's entry point on one device. If Triton has loaded the kernel there, this is Triton's own
// CUfunction, because a load hook may have set state in that module. Otherwise, as for a bundle,
// the cubin is loaded here. It is never unloaded: a captured CUDA graph may outlive every plan.
class CudaFunction {
 public:
  CudaFunction(const Record& variant, int device);

  const std::string& name() const { return name_; }
  // Calls `prepare` first, with the context of the launch current.
  void Launch(const Grid& grid, void* stream, void** parameters,
              const std::function<void()>& prepare) const;

 private:
  // A module belongs to one context, so a cubin is loaded again in each context that launches it.
  struct OwnModule {
    explicit OwnModule(ffi::Bytes image) : cubin(std::move(image)) {}
    ffi::Bytes cubin;
    Table<void*, 2> by_context;
  };

  // Loads the cubin in the current context, and gives its CUfunction.
  void* Load() const;
  void* InCurrentContext() const;
  void AllowLargeClusters(void* function) const;

  std::string name_;
  unsigned threads_;
  unsigned shared_bytes_;
  int cluster_size_;
  bool cooperative_;
  bool dependent_launch_;
  Gpu gpu_;
  // Triton's function, or ours in the primary context if that was current when this was made.
  void* function_ = nullptr;
  std::shared_ptr<OwnModule> own_module_;
};

// Such as 90, for each GPU. There are none without a driver.
std::vector<int> GpuArchitectures();

// From the driver's pool, in the order of `stream`.
void* AllocateOnGpu(size_t bytes, int device, void* stream);
void FreeOnGpu(void* memory, int device, void* stream) noexcept;

}  // namespace tff

#endif  // TFF_RUNTIME_CUDA_DRIVER_H_
