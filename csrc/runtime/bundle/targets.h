// The targets that a bundle's code is compiled for, such as "sm_90" or "x86-64-v3".
#pragma once

#include <dlpack/dlpack.h>

#include <string>
#include <vector>

namespace tff {

// The targets whose code runs on this CPU, or on `device`, the best first. The list is never empty.
std::vector<std::string> CpuTargets();
std::vector<std::string> TargetsOf(DLDevice device);

// Whether code for `target` runs on `device`, or on any device of this machine.
bool RunsOn(const std::string& target, DLDevice device);
bool CanRun(const std::string& target);

inline bool IsGpuTarget(const std::string& target) { return target.starts_with("sm_"); }

}  // namespace tff
