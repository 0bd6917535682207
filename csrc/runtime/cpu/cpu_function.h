#ifndef TFF_RUNTIME_CPU_FUNCTION_H_
#define TFF_RUNTIME_CPU_FUNCTION_H_

#include <tff/detail/kernel_call.h>

#include <string>
#include <vector>

#include "record.h"

namespace tff {

// A kernel that torch_triton_ffi/cpu has compiled, and keeps loaded.
class CpuFunction {
 public:
  explicit CpuFunction(const Record& variant);

  // Returns when every program has run. `cells` holds one parameter in each 64 bits.
  void Launch(const Grid& grid, ParallelFor parallel_for, const int64_t* cells) const;

 private:
  // Runs one program, whose blocks live in `arena`. Gives 0, or the number of a failed assertion.
  using Entry = int (*)(const int64_t* cells, const int64_t* program, const int64_t* grid,
                        char* arena);
  struct Job;

  static void RunPrograms(int64_t begin, int64_t end, void* job) noexcept;

  std::string name_;
  Entry entry_;
  size_t arena_bytes_;
  int64_t programs_per_thread_;
  std::vector<std::string> assertions_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_CPU_FUNCTION_H_
