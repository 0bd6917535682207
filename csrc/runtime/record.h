#ifndef TFF_RUNTIME_RECORD_H_
#define TFF_RUNTIME_RECORD_H_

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

// Plans and kernel variants arrive as maps from field names to values.
using Record = ffi::Map<ffi::String, ffi::Any>;

template <typename T>
T Field(const Record& record, const char* name) {
  const auto found = record.find(name);
  if (found == record.end()) TVM_FFI_THROW(ValueError) << "'" << name << "' is missing";
  return (*found).second.cast<T>();
}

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

// A stored step names only a kind of device.
inline void LinkDevice(Record& step, DLDevice gpu) {
  step.Set("device", Field<std::string>(step, "device") == "cuda" ? gpu : DLDevice{kDLCPU, 0});
}

}  // namespace tff

#endif  // TFF_RUNTIME_RECORD_H_
