// Runs the programs of a kernel that was compiled for the CPU.
#pragma once

#include <tff/detail/kernel_call.h>

#include "record.h"

namespace tff {

// The entry point of a compiled kernel. Whoever loaded its library must keep that loaded. It is
// immutable, so any thread may launch it.
class CpuFunction {
 public:
  explicit CpuFunction(const Record& variant);

  // Returns when every program has run. Each of `cells` holds one parameter. Throws a RuntimeError
  // if an assertion in the kernel fails, or if there is no memory for its blocks.
  void Launch(const Grid& grid, ParallelFor parallel_for, const int64_t* cells) const;

 private:
  // Runs one program, with its blocks in `arena`. Returns 0, or a failed assertion's number from 1.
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
