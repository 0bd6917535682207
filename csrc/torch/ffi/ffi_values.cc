#include "ffi/ffi_values.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/DynamicTypes.h>
#include <tvm/ffi/container/array.h>

namespace tff {
namespace {

using SharedTensor = OwningTensor<at::Tensor>;

// Identifies a SharedTensor: all tensors have one type index, but each class has its own deleter.
std::atomic<decltype(TVMFFIObject::deleter)> shared_tensor_deleter = nullptr;

TVMFFIObject* HeaderOf(ffi::AnyView object) { return object.CopyToTVMFFIAny().v_obj; }

}  // namespace

DLTensor Describe(const at::Tensor& tensor) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const std::optional<DLDataType> dtype = ToDlType(tensor.scalar_type());
  if (!dtype || !IsPlain(impl)) [[unlikely]] {
    TVM_FFI_THROW(TypeError) << "expected a strided CUDA or CPU tensor of a common dtype, with "
                             << "memory of its own, but got a " << tensor.toString() << " on "
                             << tensor.device() << ". Convert it first.";
  }
  return DlTensorAt(impl.mutable_data(),
                    {*dtype, ToDlDevice(impl.device()), impl.sizes(), impl.strides()});
}

ffi::Tensor ToFfi(at::Tensor tensor) {
  const DLTensor described = Describe(tensor);
  ffi::Tensor shared(ffi::make_object<SharedTensor>(described, std::move(tensor)));
  if (shared_tensor_deleter.load(std::memory_order_relaxed) == nullptr) {
    shared_tensor_deleter = HeaderOf(shared)->deleter;
  }
  return shared;
}

at::Tensor ViewOf(const DLTensor& tensor, void* owner, c10::DeleterFnPtr release) {
  std::unique_ptr<void, c10::DeleterFnPtr> owned(owner, release);
  const at::IntArrayRef sizes(tensor.shape, tensor.ndim);
  const c10::DimVector strides = StridesOf(tensor);
  TORCH_CHECK_VALUE(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
                    "expected a tensor that torch can hold, but got negative strides. Copy it.");
  const caffe2::TypeMeta dtype = c10::scalarTypeToTypeMeta(ToScalarType(tensor.dtype));
  const c10::Device device = ToTorchDevice(tensor.device);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, dtype.itemsize());
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, bytes, c10::DataPtr(FirstElement(tensor), owned.release(), release, device)),
      c10::DispatchKeySet(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA), dtype);
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, at::IntArrayRef(strides));
  return view;
}

at::Tensor ViewOf(ffi::AnyView tensor) {
  const DLTensor& described = *DlTensorOf(tensor);
  if (tensor.type_index() != kTVMFFITensor) return ViewOf(described, nullptr, [](void*) {});
  TVMFFIObjectIncRef(HeaderOf(tensor));
  return ViewOf(described, HeaderOf(tensor), [](void* owner) { TVMFFIObjectDecRef(owner); });
}

at::Tensor FromFfi(ffi::AnyView tensor) {
  if (HeaderOf(tensor)->deleter != shared_tensor_deleter) return ViewOf(tensor);
  return static_cast<const SharedTensor*>(DlTensorOf(tensor))->owner;
}

py::object ToPython(const ffi::AnyView& value) {
  if (const auto text = TextOf(value)) return py::str(text->data(), text->size());
  switch (value.type_index()) {
    case kTVMFFINone:
    case kTVMFFIBool:
    case kTVMFFIInt:
    case kTVMFFIFloat:
      return Unbox(ToIValue(value));
    case kTVMFFITensor:
      return Unbox(FromFfi(value));
    case kTVMFFIDataType:
      return py::reinterpret_borrow<py::object>(
          reinterpret_cast<PyObject*>(torch::getTHPDtype(ToScalarType(value.cast<DLDataType>()))));
    case kTVMFFIArray: {
      py::list items;
      for (const ffi::Any& item : value.cast<ffi::Array<ffi::Any>>()) items.append(ToPython(item));
      return py::tuple(items);
    }
    default:
      return ThroughTvmFfi(value);
  }
}

}  // namespace tff
