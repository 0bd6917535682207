// Makes torch tensors over the memory of other libraries' arrays, for direct/arrays.py.
#include "ffi/ffi_values.h"

namespace tff {

// Returns a tensor at `address` that keeps `owner` alive. `gpu` is negative for the CPU.
py::object TensorAt(py::handle owner, uintptr_t address, at::ScalarType dtype, int gpu,
                    const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
  TORCH_CHECK_TYPE(sizes.size() == strides.size(), "expected a stride for each size");
  const DLDevice device = gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, gpu};
  const DLTensor tensor = DlTensorAt(reinterpret_cast<void*>(address),
                                     {ToDlType(dtype).value(), device, sizes, strides});
  return Unbox(ViewOf(tensor, owner.inc_ref().ptr(), [](void* object) {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(object));
  }));
}

// Returns (address, dtype bits, sizes, strides, is read-only). The capsule is not marked as used,
// so it still owns the array, and the caller must keep it alive.
py::object ReadDlPack(py::capsule capsule) {
  const auto* versioned = PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")
                              ? capsule.get_pointer<DLManagedTensorVersioned>()
                              : nullptr;
  TORCH_CHECK_TYPE(versioned ? versioned->version.major == DLPACK_MAJOR_VERSION
                             : PyCapsule_IsValid(capsule.ptr(), "dltensor"),
                   "expected an unused capsule of DLPack 1 or earlier");
  const DLTensor& tensor =
      versioned ? versioned->dl_tensor : capsule.get_pointer<DLManagedTensor>()->dl_tensor;
  return py::make_tuple(AddressOf(FirstElement(tensor)), std::bit_cast<int32_t>(tensor.dtype),
                        ToTuple({tensor.shape, tensor.shape + tensor.ndim}),
                        ToTuple(StridesOf(tensor)),
                        versioned && (versioned->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0);
}

}  // namespace tff
