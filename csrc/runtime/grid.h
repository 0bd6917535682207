#ifndef TFF_RUNTIME_GRID_H_
#define TFF_RUNTIME_GRID_H_

#include <array>
#include <cstdint>

namespace tff {

// How many Triton programs a launch has on each axis: positive, and within CUDA's limits.
using Grid = std::array<int64_t, 3>;

}  // namespace tff

#endif  // TFF_RUNTIME_GRID_H_
