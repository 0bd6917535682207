#ifndef TFF_RUNTIME_BUNDLED_KERNEL_H_
#define TFF_RUNTIME_BUNDLED_KERNEL_H_

#include <tff/detail/kernel_call.h>
#include <tff/detail/table.h>

#include <algorithm>
#include <memory>

#include "bundle/bundle_file.h"
#include "kernel/variant.h"

namespace tff {

// The variants that a bundle has of one kernel. Each says what it assumes of the arguments, and
// the first whose assumptions hold is launched.
class BundledKernel : public ffi::Object {
 public:
  BundledKernel(const Record& kernel, std::shared_ptr<const BundleFile> file);
  BundledKernel(const BundledKernel&) = delete;

  // `bits_of(index)` gives an argument. If there is no variant, `lack` gets the reason.
  template <typename BitsOf>
  bool Has(BitsOf&& bits_of, std::string* miss_reason) const {
    if (Find(bits_of) != nullptr) return true;
    if (miss_reason != nullptr) *miss_reason = MissReason(bits_of);
    return false;
  }

  // Loads the variant's code on first use.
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

  std::string MissReason(const std::function<int64_t(int)>& bits_of) const;

  std::shared_ptr<const BundleFile> file_;
  std::string name_;
  bool is_for_gpu_;
  std::vector<std::string> names_;
  std::vector<std::unique_ptr<Entry>> entries_;
};

class BundledKernelRef : public ffi::ObjectRef {
 public:
  explicit BundledKernelRef(ffi::ObjectPtr<BundledKernel> kernel) : ObjectRef(std::move(kernel)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(BundledKernelRef, ffi::ObjectRef, BundledKernel);
};

}  // namespace tff

#endif  // TFF_RUNTIME_BUNDLED_KERNEL_H_
