// Torch's values as TVM-FFI's, and back, for functions that others wrote.
#ifndef TFF_TORCH_FFI_VALUES_H_
#define TFF_TORCH_FFI_VALUES_H_

#include "python/python_call.h"

#include <tff/detail/values.h>

#include "framework/torch_framework.h"

namespace tff {

// It points at the tensor's own sizes and strides. Throws for one that is not plain.
DLTensor Describe(const at::Tensor& tensor);

// It shares the tensor's memory and keeps it alive.
ffi::Tensor ToFfi(at::Tensor tensor);

inline void* FirstElement(const DLTensor& tensor) {
  return tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset;
}

// A new tensor over the same memory, whose storage ends by calling `release(owner)`.
at::Tensor ViewOf(const DLTensor& tensor, void* owner, c10::DeleterFnPtr release);
// Of a Tensor, which it keeps alive, or of a DLTensor*, which it cannot.
at::Tensor ViewOf(ffi::AnyView tensor);

// Of a Tensor. What ToFfi made gives its own tensor back.
at::Tensor FromFfi(ffi::AnyView tensor);

// An array becomes a tuple.
py::object ToPython(const ffi::AnyView& value);

}  // namespace tff

#endif  // TFF_TORCH_FFI_VALUES_H_
