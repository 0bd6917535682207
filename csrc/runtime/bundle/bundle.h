// An opened bundle, which is the source of precompiled plans and their kernels.
#pragma once

#include "bundle/bundled_kernel.h"
#include "plan/precompiled.h"

namespace tff {

// A file that tff.save wrote. The constructor validates the whole file, and runs none of its code.
class Bundle : public ffi::Object {
 public:
  explicit Bundle(const std::string& path);

  std::string manifest_text() const { return std::string(file_->manifest_text()); }
  ffi::Array<Record> functions() const { return Field<ffi::Array<Record>>(manifest_, "functions"); }

  // Throws unless this machine can run at least one of the bundle's targets.
  void CheckTargets() const;

  // The plans of the function at index `function`, for `role`, which is one of kRoles. They get
  // consecutive IDs from `first_id` on.
  //
  // Some values in a plan are known only to the process that loads it, such as the number of an
  // autograd context. The bundle has names that begin with @ in their place, and `bindings` maps
  // each name to its number or its spellings in this process.
  ffi::Array<Ref<PrecompiledPlan>> Plans(int64_t function, const std::string& role,
                                         const Record& bindings, int64_t first_id) const;

  // Throws a ValueError that names the file, and says why it cannot be loaded.
  [[noreturn]] void Refuse(const std::string& why) const;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.Bundle", Bundle, ffi::Object);

 private:
  std::string path_;
  std::shared_ptr<const BundleFile> file_;
  Record manifest_;
  ffi::Array<Ref<BundledKernel>> kernels_;
};

}  // namespace tff
