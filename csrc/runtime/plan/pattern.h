// Matches calls against precompiled plans. A call's key holds addresses and numbers that differ
// between processes, so a precompiled plan describes its calls in words instead.
#pragma once

#include <tff/framework.h>
#include <tvm/ffi/function.h>

#include "record.h"

namespace tff {

// A call's key in words, such as "a 2-D float16 tensor on cuda". Bundles store these spellings, and
// torch_triton_ffi/trace/pattern.py must write the same ones.
struct SpelledCall {
  SpelledCall(Framework& framework, ffi::PackedArgs arguments);

  std::vector<std::string> arguments;
  // For each argument, the position of the first argument that is the same tensor.
  std::vector<size_t> first_same;
  Modes modes;
};

// The calls that a plan was made for.
class Pattern {
 public:
  explicit Pattern(const Record& description);

  struct Difference {
    std::string text;
    size_t agreed;  // How many checks passed. The closest pattern has the most.
  };
  // Returns the first way in which the call differs, or nothing if it matches.
  std::optional<Difference> Compare(const SpelledCall& call) const;

  // Lists the sizes, strides and numbers of a matching call, for an error message.
  std::string Values(ffi::PackedArgs arguments) const;

 private:
  struct Argument {
    std::string name;
    // The argument must match one of these. A spelling that ends in * matches as a prefix.
    std::vector<std::string> spellings;
    size_t first_same;
  };

  std::vector<Argument> arguments_;
  bool compares_tensors_;
  Modes modes_;
};

std::string DtypeName(DLDataType dtype);
std::string ListText(std::span<const int64_t> values);

}  // namespace tff
