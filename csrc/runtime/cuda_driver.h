#ifndef TFF_RUNTIME_CUDA_DRIVER_H_
#define TFF_RUNTIME_CUDA_DRIVER_H_

#include <tff/kernel_call.h>

#include <functional>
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

// A cubin's entry point, loaded on one device. It is never unloaded: a captured CUDA graph may
// outlive every plan.
class CudaFunction {
 public:
  CudaFunction(const Record& variant, int device);

  const std::string& name() const { return name_; }
  // Calls `prepare` first, with the function's context current.
  void Launch(const Grid& grid, void* stream, void** parameters,
              const std::function<void()>& prepare) const;

 private:
  std::string name_;
  unsigned threads_;
  unsigned shared_bytes_;
  int cluster_size_;
  bool cooperative_;
  bool dependent_launch_;
  void* context_ = nullptr;
  void* function_ = nullptr;
};

// Such as 90, for each GPU. There are none without a driver.
std::vector<int> GpuArchitectures();

// From the driver's pool, in the order of `stream`.
void* AllocateOnGpu(size_t bytes, int device, void* stream);
void FreeOnGpu(void* memory, int device, void* stream) noexcept;

}  // namespace tff

#endif  // TFF_RUNTIME_CUDA_DRIVER_H_
