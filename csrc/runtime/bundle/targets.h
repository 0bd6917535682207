#ifndef TFF_RUNTIME_TARGETS_H_
#define TFF_RUNTIME_TARGETS_H_

#include <dlpack/dlpack.h>

#include <string>
#include <vector>

namespace tff {

// Each gives the targets whose code runs there, the best first. There is always one.
std::vector<std::string> CpuTargets();
std::vector<std::string> TargetsOf(DLDevice device);

inline bool IsGpuTarget(const std::string& target) { return target.starts_with("sm_"); }

}  // namespace tff

#endif  // TFF_RUNTIME_TARGETS_H_
