#include "cpu/cpu_function.h"

#include <algorithm>
#include <atomic>
#include <memory>

namespace tff {
namespace {

// Waking another thread pays only if it gets at least this many elements to work on.
constexpr int64_t kWorkPerThread = 32768;
constexpr size_t kKeptArenaBytes = 4 << 20;
constexpr size_t kArenaAlignment = 64;
constexpr int kOutOfMemory = -1;

using Memory = std::unique_ptr<char, decltype([](char* memory) { std::free(memory); })>;

// Returns memory for a program's blocks, which can be far larger than a stack, or null. Each thread
// keeps its arena for the next launch, unless the arena is large: then `large` owns it.
char* Arena(size_t bytes, Memory& large) {
  thread_local Memory kept;
  thread_local size_t kept_bytes = 0;
  if (bytes <= kept_bytes) return kept.get();
  Memory& memory = bytes > kKeptArenaBytes ? large : kept;
  memory.reset(static_cast<char*>(std::aligned_alloc(kArenaAlignment, bytes)));
  if (&memory == &kept) kept_bytes = kept ? bytes : 0;
  return memory.get();
}

}  // namespace

struct CpuFunction::Job {
  const CpuFunction& function;
  const Grid& grid;
  const int64_t* cells;
  std::atomic<int> failure = 0;
  Grid failed_program{};
};

CpuFunction::CpuFunction(const Record& variant)
    : name_(Field<std::string>(variant, "name")),
      entry_(reinterpret_cast<Entry>(Field<int64_t>(variant, "cpu_entry"))),
      arena_bytes_((Field<size_t>(variant, "arena_bytes") / kArenaAlignment + 1) * kArenaAlignment),
      programs_per_thread_(std::max<int64_t>(kWorkPerThread / Field<int64_t>(variant, "work"), 1)),
      assertions_(ListField<std::string>(variant, "assertions")) {}

void CpuFunction::RunPrograms(int64_t begin, int64_t end, void* context) noexcept {
  Job& job = *static_cast<Job*>(context);
  const Grid& grid = job.grid;
  Memory large;
  char* arena = Arena(job.function.arena_bytes_, large);
  Grid program{begin % grid[0], begin / grid[0] % grid[1], begin / grid[0] / grid[1]};
  for (int64_t i = begin; i < end; ++i) {
    const int failure = arena == nullptr
                            ? kOutOfMemory
                            : job.function.entry_(job.cells, program.data(), grid.data(), arena);
    // The programs after a failed one still run, because another thread may be waiting for them.
    if (int none = 0; failure != 0 && job.failure.compare_exchange_strong(none, failure)) {
      job.failed_program = program;
    }
    for (int axis = 0; axis < 3 && ++program[axis] == grid[axis]; ++axis) program[axis] = 0;
  }
}

void CpuFunction::Launch(const Grid& grid, ParallelFor parallel_for, const int64_t* cells) const {
  Job job{*this, grid, cells};
  const int64_t count = grid[0] * grid[1] * grid[2];
  if (count <= programs_per_thread_ || parallel_for == nullptr) {
    RunPrograms(0, count, &job);
  } else {
    parallel_for(count, programs_per_thread_, RunPrograms, &job);
  }
  if (job.failure == kOutOfMemory) {
    TVM_FFI_THROW(RuntimeError) << "cannot allocate " << arena_bytes_ << " bytes for the blocks of "
                                << "kernel " << name_ << ". Use smaller blocks.";
  }
  if (job.failure != 0) {
    const auto [x, y, z] = job.failed_program;
    TVM_FFI_THROW(RuntimeError) << "an assertion failed in program (" << x << ", " << y << ", " << z
                                << ") of kernel " << name_ << ": "
                                << assertions_.at(job.failure - 1);
  }
}

}  // namespace tff
