// The cache from a launch's arguments to the variant that serves them. A variant is one compilation
// of a Triton kernel, for one choice of types, constexprs and alignments.
//
// Every native launch looks its variant up here: a plan's (runtime/kernel/kernel.h), and those of
// tff.jit and of host functions in C++ (torch/python/direct_launch.h).
#pragma once

#include <tff/detail/kernel_call.h>
#include <tff/detail/table.h>
#include <tvm/ffi/container/array.h>

#include <cmath>

namespace tff {

// Two launches that have equal keys can use the same variant.
using VariantKey = SmallVector<int64_t, 128>;

// How Triton specialises a kernel on one parameter. Mirrors ParameterRule in kernel/parameters.py.
struct ParameterRule {
  bool is_constexpr = false;
  bool on_value = false;
  bool on_alignment = false;
  // The range of numbers that the parameter's type annotation can hold.
  double lowest = -INFINITY, highest = INFINITY;

  bool Holds(double number) const { return !(number < lowest || number > highest); }

  // Appends to `key` everything about `argument` that Triton would specialise on. Inlining removes
  // most of the tests, because a caller usually knows the argument's kind.
  [[gnu::always_inline]] void Append(KernelArgument argument, VariantKey& key) const {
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

// The rules as Python passes them.
using RuleRecords = tvm::ffi::Array<tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>>;

// One kernel's rules, and a table of values under the keys that those rules make. Any thread may
// call Find and Insert without a lock, and a value lives as long as the cache.
template <typename Value>
class VariantCache : public Table<Value> {
 public:
  explicit VariantCache(const RuleRecords& records) {
    for (const auto& rule : records) {
      rules_.push_back({rule["is_constexpr"].cast<bool>(), rule["on_value"].cast<bool>(),
                        rule["on_alignment"].cast<bool>(), rule["lowest"].cast<double>(),
                        rule["highest"].cast<double>()});
    }
  }

  std::span<const ParameterRule> rules() const { return rules_; }

 private:
  std::vector<ParameterRule> rules_;
};

}  // namespace tff
