// Reads the fields of records, the maps in which plans and kernel variants reach the runtime. The
// readers throw if a field is missing or has the wrong type.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/string.h>

#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

namespace tff {

namespace ffi = tvm::ffi;

// A map from field names to values, built in Python or parsed from a bundle's manifest.
using Record = ffi::Map<ffi::String, ffi::Any>;

template <typename T>
T Field(const Record& record, const char* name) {
  const auto found = record.find(name);
  if (found == record.end()) TVM_FFI_THROW(ValueError) << "'" << name << "' is missing";
  return (*found).second.cast<T>();
}

// Returns `index` if it is in [0, count), and throws otherwise.
inline int64_t CheckIndex(const char* name, int64_t index, uint64_t count) {
  if (static_cast<uint64_t>(index) >= count) {
    TVM_FFI_THROW(ValueError) << "'" << name << "' is " << index << ", and must be 0 or more and "
                              << "less than " << count;
  }
  return index;
}

template <typename T>
std::vector<T> ListField(const Record& record, const char* name) {
  std::vector<T> items;
  for (const ffi::Any& item : Field<ffi::Array<ffi::Any>>(record, name)) {
    items.push_back(item.cast<T>());
  }
  return items;
}

// Reads a text field, and returns the value that `choices` pairs with that text.
template <typename Enum>
Enum EnumField(const Record& record, const char* name,
               std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  const auto text = Field<ffi::String>(record, name);
  for (const auto& [spelling, value] : choices) {
    if (spelling == std::string_view(text.data(), text.size())) return value;
  }
  TVM_FFI_THROW(ValueError) << "unknown " << name << " '" << text << "'";
  __builtin_unreachable();
}

inline Record CopyOf(const Record& record) { return Record(record.begin(), record.end()); }

// A step in a bundle names only a type of device, "cuda" or "cpu". Replaces that name with a real
// device, which is `gpu` for "cuda".
inline void LinkDevice(Record& step, DLDevice gpu) {
  step.Set("device", Field<std::string>(step, "device") == "cuda" ? gpu : DLDevice{kDLCPU, 0});
}

}  // namespace tff
