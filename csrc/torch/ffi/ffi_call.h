// Calls a user's TVM-FFI function, such as a host function in C++, from torch.
#pragma once

#include "ffi/ffi_values.h"

namespace tff {

// Collects the arguments of one call, and runs it with torch's device, stream and allocator set in
// TVM-FFI's environment. The device is that of the first CUDA argument. It is used by one thread,
// for one call.
class FfiCall {
 public:
  // Each converts a value for Add, and notes its device. The function may keep a shared tensor.
  ffi::Any Share(const at::Tensor& tensor);
  ffi::Any Share(c10::Device device);

  void Add(ffi::Any argument) { arguments_.push_back(owned_.emplace_back(std::move(argument))); }
  // Adds a tensor with no allocation, for a function that cannot keep it. `tensor` must outlive the
  // call.
  void AddBorrowed(const at::Tensor& tensor);

  // Needs no GIL. Whatever the function throws becomes a Python exception that begins with `name`.
  ffi::Any Run(const ffi::Function& function, std::string_view name);

 private:
  void NoteDevice(c10::Device device) {
    names_device_ = true;
    if (device.is_cuda() && !device_) device_ = device;
  }

  SmallVector<ffi::AnyView, 16> arguments_;
  c10::SmallVector<ffi::Any, 16> owned_;
  DLTensor borrowed_[16];
  size_t borrowed_count_ = 0;
  std::optional<c10::Device> device_;
  bool names_device_ = false;
};

// The stream on which to launch work for `device`, whether or not an FfiCall is running.
void* CurrentStream(DLDevice device);

// Rethrows the current exception as the matching Python one, with `name` before its message.
// Torch's and Python's own exceptions pass unchanged. Call it only from a catch block.
[[noreturn]] void RethrowForPython(std::string_view name);

}  // namespace tff
