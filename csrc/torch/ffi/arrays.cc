// Makes torch tensors over the memory of other libraries' arrays, for direct/arrays.py.
#include "ffi/ffi_values.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>

namespace tff {

// Returns a tensor at `address` that keeps `owner` alive. `gpu` is negative for the CPU.
py::object TensorAt(py::handle owner, uintptr_t address, py::handle dtype, int gpu, py::tuple sizes,
                    py::tuple strides) {
  TORCH_CHECK_TYPE(THPDtype_Check(dtype.ptr()) && sizes.size() == strides.size(),
                   "expected a dtype, and a stride for each size");
  std::vector<int64_t> numbers;
  for (const py::tuple& part : {sizes, strides}) {
    for (py::handle number : part) numbers.push_back(number.cast<int64_t>());
  }
  const DLTensor tensor{reinterpret_cast<void*>(address),
                        gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, gpu},
                        static_cast<int>(sizes.size()),
                        ToDlType(reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type).value(),
                        numbers.data(),
                        numbers.data() + sizes.size(),
                        0};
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
  const at::IntArrayRef sizes(tensor.shape, tensor.ndim);
  const c10::DimVector contiguous = c10::contiguous_strides(sizes);
  py::tuple shape(sizes.size()), strides(sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    shape[dim] = sizes[dim];
    strides[dim] = tensor.strides == nullptr ? contiguous[dim] : tensor.strides[dim];
  }
  return py::make_tuple(AddressOf(FirstElement(tensor)), std::bit_cast<int32_t>(tensor.dtype),
                        shape, strides,
                        versioned && (versioned->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0);
}

}  // namespace tff
