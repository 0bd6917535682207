#ifndef TFF_RUNTIME_CUDA_DRIVER_H_
#define TFF_RUNTIME_CUDA_DRIVER_H_

#include <string>

#include "grid.h"
#include "record.h"

namespace tff {

// A cubin's entry point, loaded on one device. It is never unloaded: a captured CUDA graph may
// outlive every plan.
class CudaFunction {
 public:
  CudaFunction(const Record& variant, int device);

  void Launch(const Grid& grid, void* stream, void** parameters) const;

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

}  // namespace tff

#endif  // TFF_RUNTIME_CUDA_DRIVER_H_
