#ifndef TFF_RUNTIME_PROGRAM_H_
#define TFF_RUNTIME_PROGRAM_H_

#include <tff/detail/small_vector.h>

#include <cstdint>
#include <vector>

#include "record.h"

namespace tff {

// Floats are held as their bits. A call's inputs fill the first registers.
using Registers = SmallVector<int64_t, 512>;

// A plan's guards and arithmetic: straight-line code that writes one register an instruction.
class Program {
 public:
  explicit Program(const Record& plan);

  // False if a guard fails, or if Python would give a result that this cannot: an overflow, a
  // division by zero, a complex power. The call is then left to Python, which knows the answer.
  bool Run(Registers& registers) const { return RunUntilFailure(registers) == register_count(); }
  // The register of the first instruction that fails, or register_count().
  size_t RunUntilFailure(Registers& registers) const;

  size_t register_count() const { return input_count_ + instructions_.size(); }

 private:
  enum class Op : uint8_t;
  struct Instruction {
    Op op;
    int64_t a, b, c;  // register numbers, except that `a` is a constant's value
  };

  static bool Execute(const Instruction& instruction, const int64_t* registers, int64_t& result);

  size_t input_count_;
  std::vector<Instruction> instructions_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_PROGRAM_H_
