// Reads and makes TVM-FFI's values. Each reader's result borrows from the value that was read.
#pragma once

#include <tff/detail/small_vector.h>
#include <tff/framework.h>
#include <tvm/ffi/container/tensor.h>

#include <optional>
#include <string_view>

namespace tff {

// Returns a string's text, or nothing for another type. A short string is stored inside `value`
// itself, so that very object must outlive the result.
inline std::optional<std::string_view> TextOf(const tvm::ffi::AnyView& value) {
  const auto& raw = reinterpret_cast<const TVMFFIAny&>(value);
  if (raw.type_index == kTVMFFIRawStr) return raw.v_c_str;
  if (raw.type_index == kTVMFFISmallStr) return {{raw.v_bytes, raw.small_str_len}};
  if (raw.type_index != kTVMFFIStr) return std::nullopt;
  const TVMFFIByteArray* text = TVMFFIBytesGetByteArrayPtr(raw.v_obj);
  return {{text->data, text->size}};
}

// The tensor behind a Tensor or a DLTensor*, or null.
inline const DLTensor* DlTensorOf(tvm::ffi::AnyView value) {
  const TVMFFIAny raw = value.CopyToTVMFFIAny();
  if (raw.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(raw.v_obj);
  return raw.type_index == kTVMFFIDLTensorPtr ? static_cast<const DLTensor*>(raw.v_ptr) : nullptr;
}

// Adds `bytes` to an address. The null address of an empty tensor stays null.
inline void* Advance(void* data, uint64_t bytes) {
  return data ? reinterpret_cast<void*>(reinterpret_cast<uint64_t>(data) + bytes) : nullptr;
}

inline void* FirstElement(const DLTensor& tensor) {
  return Advance(tensor.data, tensor.byte_offset);
}

// Returns a DLTensor that borrows the layout's sizes and strides.
inline DLTensor DlTensorAt(void* first_element, const Layout& layout) {
  return {.data = first_element,
          .device = layout.device,
          .ndim = static_cast<int32_t>(layout.sizes.size()),
          .dtype = layout.dtype,
          .shape = const_cast<int64_t*>(layout.sizes.data()),
          .strides = const_cast<int64_t*>(layout.strides.data()),
          .byte_offset = 0};
}

// A TVM-FFI tensor over memory that `owner` keeps alive. It has its own copy of the sizes and
// strides, because the owner's may change while the tensor lives.
template <typename Owner>
struct OwningTensor final : tvm::ffi::TensorObj {
  OwningTensor(const DLTensor& described, Owner&& memory)
      : owner(std::move(memory)), sizes_then_strides(2 * described.ndim) {
    static_cast<DLTensor&>(*this) = described;
    shape = sizes_then_strides.data();
    strides = shape + ndim;
    for (int32_t dim = 0; dim < ndim; ++dim) {
      shape[dim] = described.shape[dim];
      strides[dim] = described.strides[dim];
    }
  }

  Owner owner;
  SmallVector<int64_t, 10> sizes_then_strides;
};

}  // namespace tff
