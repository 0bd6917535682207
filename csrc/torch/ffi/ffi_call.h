#ifndef TFF_TORCH_FFI_CALL_H_
#define TFF_TORCH_FFI_CALL_H_

#include "ffi/ffi_values.h"

namespace tff {

// One call of a TVM-FFI function that others wrote, on torch's device, stream and allocator.
class FfiCall {
 public:
  // Each gives an argument, and notes its device.
  ffi::Any Share(const at::Tensor& tensor);
  ffi::Any Share(c10::Device device);

  void Add(ffi::Any argument) { arguments_.push_back(owned_.emplace_back(std::move(argument))); }
  // Adds a view, for a function that cannot keep it. `tensor` must outlive the call.
  void Lend(const at::Tensor& tensor);

  // Needs no GIL. Whatever the function throws becomes a Python exception that begins with `name`.
  ffi::Any Run(const ffi::Function& function, std::string_view name);

 private:
  SmallVector<ffi::AnyView, 16> arguments_;
  c10::SmallVector<ffi::Any, 16> owned_;
  DLTensor lent_[16];
  size_t lent_count_ = 0;
  std::optional<c10::Device> device_;
  bool names_device_ = false;
};

// The stream that work on `device` belongs on, inside an FfiCall or not.
void* CurrentStream(DLDevice device);

// Call it while handling an exception.
[[noreturn]] void RethrowForPython(std::string_view name);

}  // namespace tff

#endif  // TFF_TORCH_FFI_CALL_H_
