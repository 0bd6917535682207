// The handle by which Python and records hold the runtime's objects.
#pragma once

#include <tvm/ffi/memory.h>
#include <tvm/ffi/object.h>

namespace tff {

// A counted reference to a T, which is a subclass of tvm::ffi::Object. TVM-FFI can pass it to
// Python and store it in its containers.
template <typename T>
class Ref : public tvm::ffi::ObjectRef {
 public:
  template <typename... Args>
  static Ref New(Args&&... args) {
    return Ref(tvm::ffi::make_object<T>(std::forward<Args>(args)...));
  }

  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(Ref, tvm::ffi::ObjectRef, T);

 private:
  explicit Ref(tvm::ffi::ObjectPtr<T> object) : ObjectRef(std::move(object)) {}
};

}  // namespace tff
