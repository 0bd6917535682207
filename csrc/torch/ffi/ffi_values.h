// Converts between torch's values and TVM-FFI's, for calls of users' TVM-FFI functions. No tensor's
// data is copied. Only ToPython needs the GIL.
#pragma once

#include "python/python_call.h"

#include <tff/detail/values.h>

#include "framework/torch_framework.h"

namespace tff {

// Returns a DLTensor that borrows the tensor's data, sizes and strides. Throws a TypeError for a
// tensor that is not plain, or whose dtype DLPack lacks.
DLTensor Describe(const at::Tensor& tensor);

// Returns a TVM-FFI tensor that shares the tensor's memory and keeps it alive. Throws like
// Describe.
ffi::Tensor ToFfi(at::Tensor tensor);

// A DLTensor with no strides is contiguous.
inline c10::DimVector StridesOf(const DLTensor& tensor) {
  return tensor.strides ? c10::DimVector(tensor.strides, tensor.strides + tensor.ndim)
                        : c10::contiguous_strides(at::IntArrayRef(tensor.shape, tensor.ndim));
}

// Returns a new tensor over the same memory. `release(owner)` is called when its storage is freed,
// or if this throws, as it does for negative strides.
at::Tensor ViewOf(const DLTensor& tensor, void* owner, c10::DeleterFnPtr release);
// The same for an ffi::Tensor, which the view keeps alive, or a DLTensor*, which must outlive it.
at::Tensor ViewOf(ffi::AnyView tensor);

// Returns the original tensor if ToFfi made this ffi::Tensor, and otherwise a view.
at::Tensor FromFfi(ffi::AnyView tensor);

// Converts tensors and dtypes to torch's, and an array to a tuple.
py::object ToPython(const ffi::AnyView& value);

}  // namespace tff
