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
  const std::vector<std::string> gpus = GpuTargets();
  return {static_cast<size_t>(device.device_id) < gpus.size() ? gpus[device.device_id] : "no GPU"};
}

bool RunsOn(const std::string& target, DLDevice device) {
  return IsGpuTarget(target) == (device.device_type == kDLCUDA) &&
         std::ranges::count(TargetsOf(device), target) != 0;
}

bool CanRun(const std::string& target) {
  return std::ranges::count(IsGpuTarget(target) ? GpuTargets() : CpuTargets(), target) != 0;
}

}  // namespace tff
