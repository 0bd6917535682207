#include "bundle/targets.h"

#include "cuda/cuda_driver.h"

namespace tff {

// Each name is a value for the compiler's -march flag.
std::vector<std::string> CpuTargets() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return {"x86-64-v3", "x86-64"};
  }
  return {"x86-64"};
#elif defined(__aarch64__)
  return {"armv8-a"};
#else
  return {"native"};
#endif
}

std::vector<std::string> TargetsOf(DLDevice device) {
  if (device.device_type == kDLCPU) return CpuTargets();
  const std::vector<int> architectures = GpuArchitectures();
  if (static_cast<size_t>(device.device_id) >= architectures.size()) return {"no GPU"};
  return {"sm_" + std::to_string(architectures[device.device_id])};
}

}  // namespace tff
