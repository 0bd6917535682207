// A Triton kernel whose compiled variants come from a bundle.
#pragma once

#include "bundle/bundle_file.h"
#include "kernel/variant.h"
#include "ref.h"

namespace tff {

// The variants of one kernel in a bundle. Each variant lists its assumptions about the arguments,
// such as a constexpr's value or a pointer's alignment. The first whose assumptions hold is
// launched.
class BundledKernel : public ffi::Object {
 public:
  BundledKernel(const Record& kernel, std::shared_ptr<const BundleFile> file);
  BundledKernel(const BundledKernel&) = delete;

  // Whether a variant fits the arguments. `bits_of(index)` returns the 64 bits of one argument. If
  // no variant fits, `miss_reason` receives the reason, unless it is null.
  template <typename BitsOf>
  bool Has(BitsOf&& bits_of, std::string* miss_reason) const {
    if (Find(bits_of) != nullptr) return true;
    if (miss_reason != nullptr) *miss_reason = MissReason(bits_of);
    return false;
  }

  // The variant for these arguments. Its code is loaded on first use. Throws if no variant fits.
  const Variant& Resolve(DLDevice device, std::span<const KernelArgument> arguments);

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.BundledKernel", BundledKernel, ffi::Object);

 private:
  struct Assumption {
    enum Test { kEquals, kEqualsFloat, kIs32Bits, kNeeds64Bits, kIsOne, kMultipleOf16 };

    bool Holds(int64_t bits) const {
      if (test <= kEqualsFloat) return bits == value;
      if (test == kMultipleOf16) return bits % 16 == 0;
      return test == kIsOne ? bits == 1
                            : (bits == static_cast<int32_t>(bits)) == (test == kIs32Bits);
    }

    Test test;
    int argument;
    int64_t value;
  };
  // One variant as the bundle describes it, and its loaded code for each device.
  struct Entry {
    std::vector<Assumption> assumptions;
    Record record;
    mutable Table<Variant, 2> by_device;
  };

  template <typename BitsOf>
  const Entry* Find(BitsOf&& bits_of) const {
    const auto holds = [&](const Assumption& one) { return one.Holds(bits_of(one.argument)); };
    for (const auto& entry : entries_) {
      if (std::ranges::all_of(entry->assumptions, holds)) return entry.get();
    }
    return nullptr;
  }

  // Names the arguments that break the assumptions of the variant that comes closest to fitting.
  std::string MissReason(const std::function<int64_t(int)>& bits_of) const;

  std::shared_ptr<const BundleFile> file_;
  std::string name_;
  bool is_for_gpu_;
  std::vector<std::string> names_;
  std::vector<std::unique_ptr<Entry>> entries_;
};

}  // namespace tff
