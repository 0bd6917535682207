#pragma once

#include <tff/detail/small_vector.h>

#include "record.h"

namespace tff {

// Floats are held as their bits. A call's inputs fill the first registers.
struct Registers : SmallVector<int64_t, 512> {
  // Where each tensor argument starts. These are no inputs, because they differ on every call and
  // few programs read them.
  SmallVector<int64_t, 32> addresses;
  // Where each tensor argument's storage starts. It is null for a storage with no bytes.
  SmallVector<int64_t, 32> storages;
};

// A plan's guards and size arithmetic, as straight-line code. Each instruction writes the next
// register. torch_triton_ffi/plan/expr.py builds the expressions that it computes.
class Program {
 public:
  explicit Program(const Record& plan);

  // Computes every register. Returns false if a guard fails, or if 64-bit arithmetic cannot give
  // Python's answer, as for an overflow, a division by zero or a complex power. The call is then
  // left to Python.
  bool Run(Registers& registers) const { return RunUntilFailure(registers) == register_count(); }
  // Returns the register of the first instruction that fails, or register_count() if none does.
  size_t RunUntilFailure(Registers& registers) const;

  size_t register_count() const { return input_count_ + instructions_.size(); }

 private:
  enum class Op : uint8_t;
  struct Instruction {
    Op op;
    // Register numbers, except that `a` is a constant's value, a variable's address or the position
    // of a tensor argument.
    int64_t a, b, c;
  };

  static bool Execute(const Instruction& instruction, const Registers& call, int64_t& result);

  size_t input_count_;
  std::vector<Instruction> instructions_;
};

}  // namespace tff
