// One launch of a Triton kernel, and Triton's rules for which variant serves it.
#ifndef TFF_KERNEL_CALL_H_
#define TFF_KERNEL_CALL_H_

#include <tff/detail/small_vector.h>
#include <tff/framework.h>

#include <array>
#include <cstdint>
#include <span>

namespace tff {

// How many Triton programs a launch has on each axis: positive, and within CUDA's limits.
using Grid = std::array<int64_t, 3>;

// A kernel's argument, or a launch option. A tuple or a tensor descriptor is several.
struct KernelArgument {
  // Numbered as ArgumentKind in torch_triton_ffi/kernel/arguments.py.
  enum Kind : int32_t { kPointer, kInt, kFloat, kBool, kConstant };

  Kind kind;
  // A pointer's element type: any number that tells types apart.
  int32_t element_type;
  // An address, a value, a double's bits, or the number of a constant that only Python can read.
  int64_t bits;
};

using VariantKey = SmallVector<int64_t, 128>;

// What a parameter's declaration says about specialising on its argument.
struct Specialization {
  bool is_constexpr;
  bool on_value;
  bool on_alignment;

  void Append(const KernelArgument& argument, VariantKey& key) const {
    constexpr int64_t kIsOne = 1 << 8, kMultipleOf16 = 1 << 9, kNeeds64Bits = 1 << 10;
    const auto [kind, element_type, bits] = argument;
    int64_t word = kind | int64_t{element_type} << 32;
    if (kind == KernelArgument::kInt) {
      if (bits != static_cast<int32_t>(bits)) word |= kNeeds64Bits;
      if (on_value && bits == 1) word |= kIsOne;
    }
    if (kind == KernelArgument::kInt || kind == KernelArgument::kPointer) {
      if (on_value && on_alignment && bits % 16 == 0) word |= kMultipleOf16;
    }
    key.push_back(word);
    if (is_constexpr || kind == KernelArgument::kConstant) key.push_back(bits);
  }
};

struct KernelCall {
  LaunchServices& framework;
  Grid grid;
  std::span<const KernelArgument> arguments;
  // A reserved slot, for the kernel's scratch memory.
  int scratch_slot;
};

}  // namespace tff

#endif  // TFF_KERNEL_CALL_H_
