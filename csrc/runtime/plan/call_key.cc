#include "plan/call_key.h"

#include <tff/detail/first_seen.h>
#include <tff/detail/values.h>

#include <algorithm>

namespace tff {
namespace {

// The order of a tensor's inputs is mirrored by torch_triton_ffi/trace/inputs.py.
void ReadTensor(const DLTensor& tensor, CallKey& key, Registers& inputs) {
  key.push_back(std::bit_cast<int32_t>(tensor.dtype) | int64_t{tensor.ndim} << 32);
  key.push_back(std::bit_cast<int64_t>(tensor.device));
  // Tracing treats sizes and strides of 0 and 1 as constants, and guards check them. They are in
  // the key as well, so that a lookup does not try the plans for other broadcasts and layouts.
  uint64_t zeros_and_ones = 0;
  for (const int64_t* values : {tensor.shape, tensor.strides}) {
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      inputs.push_back(values[dim]);
      zeros_and_ones = zeros_and_ones * 3 + std::min<uint64_t>(values[dim], 2);
    }
  }
  key.push_back(static_cast<int64_t>(zeros_and_ones));
  inputs.push_back(static_cast<int64_t>(tensor.byte_offset));
  inputs.addresses.push_back(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
  inputs.storages.push_back(reinterpret_cast<uintptr_t>(tensor.data));
}

}  // namespace

void ReadText(std::string_view text, CallKey& key) {
  key.push_back(static_cast<int64_t>(text.size()));
  for (size_t start = 0; start < text.size(); start += sizeof(int64_t)) {
    int64_t word = 0;
    text.copy(reinterpret_cast<char*>(&word), sizeof(word), start);
    key.push_back(word);
  }
}

void ReadCall(Framework& framework, ffi::PackedArgs arguments, CallKey& key, Registers& inputs) {
  const std::span<const int64_t> context = framework.Context();
  key.push_back(static_cast<int64_t>(context.size()));
  for (int64_t word : context) key.push_back(word);
  FirstSeen tensors;
  for (int i = 0; i < arguments.size(); ++i) {
    const TVMFFIAny value = arguments[i].CopyToTVMFFIAny();
    key.push_back(value.type_index);
    switch (value.type_index) {
      case kTVMFFINone:
        break;
      case kTVMFFIBool:
      case kTVMFFIOpaquePtr:
      case kTVMFFIDevice:
        key.push_back(value.v_int64);
        break;
      case kTVMFFIDataType:
        key.push_back(std::bit_cast<int32_t>(value.v_dtype));
        break;
      case kTVMFFIRawStr:
      case kTVMFFISmallStr:
      case kTVMFFIStr:
        key.back() = kTVMFFIStr;
        ReadText(*TextOf(arguments.data()[i]), key);
        break;
      case kTVMFFIInt:
      case kTVMFFIFloat:
        inputs.push_back(value.v_int64);
        break;
      case kTVMFFIDLTensorPtr: {
        const auto* tensor = static_cast<const DLTensor*>(value.v_ptr);
        key.back() |= static_cast<int64_t>(tensors.Add(tensor)) << 32;
        ReadTensor(*tensor, key, inputs);
        break;
      }
      default:
        TVM_FFI_THROW(TypeError)
            << "expected tensors, numbers, strings, dtypes, devices and lists of "
            << "them, but got " << arguments[i].GetTypeKey() << ".";
    }
  }
}

}  // namespace tff
