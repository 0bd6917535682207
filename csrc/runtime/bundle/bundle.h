#ifndef TFF_RUNTIME_BUNDLE_H_
#define TFF_RUNTIME_BUNDLE_H_

#include "bundle/bundled_kernel.h"
#include "plan/precompiled.h"

namespace tff {

// A file that tff.save wrote. Opening it checks all of it, and runs none of its code.
class Bundle : public ffi::Object {
 public:
  explicit Bundle(const std::string& path);

  std::string_view manifest_text() const { return file_->manifest_text(); }
  ffi::Array<Record> functions() const { return Field<ffi::Array<Record>>(manifest_, "functions"); }

  // Throws unless this machine can run one of its targets.
  void CheckTargets() const;

  // `role` is one of kRoles. `bindings` has this process's numbers and spellings for the names that
  // begin with @, and the plans get the ids from `first_id` on.
  ffi::Array<PrecompiledPlanRef> Plans(int64_t function, const char* role, const Record& bindings,
                                       int64_t first_id) const;

  [[noreturn]] void Refuse(const std::string& why) const;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.Bundle", Bundle, ffi::Object);

 private:
  std::string path_;
  std::shared_ptr<const BundleFile> file_;
  Record manifest_;
  ffi::Array<BundledKernelRef> kernels_;
};

class BundleRef : public ffi::ObjectRef {
 public:
  explicit BundleRef(ffi::ObjectPtr<Bundle> bundle) : ObjectRef(std::move(bundle)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(BundleRef, ffi::ObjectRef, Bundle);
};

// Whether this machine has a device of that target.
bool CanRun(const std::string& target);

}  // namespace tff

#endif  // TFF_RUNTIME_BUNDLE_H_
