// Reads TVM-FFI's values without copying them. Each result borrows from the value that was read.
#ifndef TFF_VALUES_H_
#define TFF_VALUES_H_

#include <tvm/ffi/any.h>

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

}  // namespace tff

#endif  // TFF_VALUES_H_
