// One launch of a Triton kernel, in the form that a variant takes. These structs own nothing.
#pragma once

#include <tff/detail/small_vector.h>
#include <tff/framework.h>

#include <array>

namespace tff {

// How many Triton programs a launch has on each axis: positive, and within CUDA's limits.
using Grid = std::array<int64_t, 3>;

// One argument of a kernel, or one launch option. A tuple or a tensor descriptor is flattened into
// several of these.
struct KernelArgument {
  // Numbered as ArgumentKind in torch_triton_ffi/kernel/arguments.py.
  enum Kind : int32_t { kPointer, kInt, kFloat, kBool, kConstant };

  Kind kind;
  // Identifies a pointer's element type. Any numbering will do, because it only goes into a key.
  int32_t element_type;
  // An address, an integer, a double's bits, or the ID of a constant that only Python can read.
  int64_t bits;
};

// The grid and arguments of one launch, with the framework that supplies its stream.
struct KernelCall {
  LaunchServices& framework;
  Grid grid;
  std::span<const KernelArgument> arguments;
  // The framework's slot in which the launch may allocate the kernel's scratch memory.
  int scratch_slot;
};

}  // namespace tff
