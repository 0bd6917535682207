#ifndef TFF_RUNTIME_PATTERN_H_
#define TFF_RUNTIME_PATTERN_H_

#include <tff/framework.h>
#include <tvm/ffi/function.h>

#include <string>
#include <vector>

#include "record.h"

namespace tff {

// A call's key in words that mean the same in every process. Bundles store them, and
// torch_triton_ffi/trace/pattern.py writes them.
struct SpelledCall {
  SpelledCall(Framework& framework, ffi::PackedArgs arguments);

  std::vector<std::string> arguments;
  // For each argument, the first that is the same tensor.
  std::vector<size_t> first_same;
  Modes modes;
};

// The calls that a plan was made for.
class Pattern {
 public:
  explicit Pattern(const Record& description);

  struct Difference {
    std::string text;
    size_t agreed;  // how much of the call matches, to find the closest pattern by
  };
  std::optional<Difference> Compare(const SpelledCall& call) const;

  // The sizes, strides and numbers of a call that matches.
  std::string Values(ffi::PackedArgs arguments) const;

 private:
  struct Argument {
    std::string name;
    // Any of them will do. One that ends in * is a prefix.
    std::vector<std::string> spellings;
    size_t first_same;
  };

  std::vector<Argument> arguments_;
  bool compares_tensors_;
  std::vector<std::pair<ffi::String, ffi::String>> modes_;
};

std::string DtypeName(DLDataType dtype);
std::string ListText(std::span<const int64_t> values);

}  // namespace tff

#endif  // TFF_RUNTIME_PATTERN_H_
