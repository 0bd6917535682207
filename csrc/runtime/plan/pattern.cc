#include "plan/pattern.h"

#include <tff/detail/values.h>

#include <algorithm>
#include <sstream>

namespace tff {
namespace {

std::string DeviceName(DLDevice device, DLDevice calls_device) {
  if (device.device_type == kDLCPU) return "cpu";
  if (device.device_type != kDLCUDA) return "DLPack device " + std::to_string(device.device_type);
  const bool is_calls = device.device_id < 0 || device.device_id == calls_device.device_id;
  return is_calls ? "cuda" : "another GPU";
}

std::string Spell(const ffi::AnyView& value, DLDevice device) {
  if (const auto text = TextOf(value)) return std::string("'").append(*text).append("'");
  const TVMFFIAny raw = value.CopyToTVMFFIAny();
  switch (raw.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return raw.v_int64 != 0 ? "True" : "False";
    case kTVMFFIInt:
      return "an int";
    case kTVMFFIFloat:
      return "a float";
    case kTVMFFIDataType:
      return "dtype " + DtypeName(raw.v_dtype);
    case kTVMFFIDevice:
      return "device " + DeviceName(raw.v_device, device);
    case kTVMFFIOpaquePtr:
      if (raw.v_int64 & kListTag) return "a list of " + std::to_string(raw.v_int64 ^ kListTag);
      return "constant " + std::to_string(raw.v_int64);
    default: {
      const auto& tensor = *static_cast<const DLTensor*>(raw.v_ptr);
      return "a " + std::to_string(tensor.ndim) + "-D " + DtypeName(tensor.dtype) + " tensor on " +
             DeviceName(tensor.device, device);
    }
  }
}

bool IsSpelled(std::string_view given, std::string_view wanted) {
  return wanted.ends_with('*') ? given.starts_with(wanted.substr(0, wanted.size() - 1))
                               : given == wanted;
}

}  // namespace

std::string DtypeName(DLDataType dtype) {
  const std::string bits = std::to_string(dtype.bits);
  const std::pair<int, std::string> names[] = {{kDLInt, "int" + bits},
                                               {kDLUInt, "uint" + bits},
                                               {kDLFloat, "float" + bits},
                                               {kDLBfloat, "bfloat" + bits},
                                               {kDLComplex, "complex" + bits},
                                               {kDLBool, "bool"},
                                               {kDLFloat8_e4m3fn, "float8_e4m3fn"},
                                               {kDLFloat8_e5m2, "float8_e5m2"}};
  for (const auto& [code, name] : names) {
    if (code == dtype.code && dtype.lanes == 1) return name;
  }
  return "DLPack type " + std::to_string(dtype.code);
}

std::string ListText(std::span<const int64_t> values) {
  std::string text = "[";
  for (int64_t value : values)
    text.append(text.size() > 1 ? ", " : "").append(std::to_string(value));
  return text + "]";
}

SpelledCall::SpelledCall(Framework& framework, ffi::PackedArgs values)
    : modes(framework.NamedModes()) {
  for (int i = 0; i < values.size(); ++i) {
    arguments.push_back(Spell(values.data()[i], framework.Device()));
    int first = i;
    if (const auto tensor = values[i].as<DLTensor*>()) {
      for (first = 0; values[first].as<DLTensor*>() != tensor;) ++first;
    }
    first_same.push_back(first);
  }
}

Pattern::Pattern(const Record& description)
    : compares_tensors_(Field<bool>(description, "compares_tensors")),
      modes_(Field<Modes>(description, "modes")) {
  for (const Record& argument : ListField<Record>(description, "arguments")) {
    const auto first_same = Field<int64_t>(argument, "first_same");
    CheckIndex("first_same", first_same, arguments_.size() + 1);
    arguments_.push_back({Field<std::string>(argument, "name"),
                          ListField<std::string>(argument, "is"), static_cast<size_t>(first_same)});
    CheckIndex("is", 0, arguments_.back().spellings.size());
  }
}

std::optional<Pattern::Difference> Pattern::Compare(const SpelledCall& call) const {
  Difference difference{{}, 0};
  const auto expect = [&](bool holds, auto&& describe) {
    if (holds) ++difference.agreed;
    if (!holds && difference.text.empty()) difference.text = describe();
  };
  const size_t count = std::min(arguments_.size(), call.arguments.size());
  for (size_t i = 0; i < count; ++i) {
    const Argument& wanted = arguments_[i];
    const auto fits = [&](const std::string& one) { return IsSpelled(call.arguments[i], one); };
    expect(std::ranges::any_of(wanted.spellings, fits), [&] {
      return "expected '" + wanted.name + "' to be " + wanted.spellings[0] + ", but got " +
             call.arguments[i];
    });
    const bool is_shared = call.first_same[i] == call.first_same[wanted.first_same];
    expect(compares_tensors_ ? call.first_same[i] == wanted.first_same : is_shared, [&] {
      const size_t other = is_shared ? call.first_same[i] : wanted.first_same;
      return "expected '" + wanted.name + "' and '" + arguments_[other].name + "' to be " +
             (is_shared ? "two tensors, but got one" : "one tensor, but got two");
    });
  }
  expect(arguments_.size() == call.arguments.size(), [&] {
    return "expected " + std::to_string(arguments_.size()) + " values as arguments, but got " +
           std::to_string(call.arguments.size());
  });
  if (!difference.text.empty()) return difference;
  difference.agreed += 1000;  // Closer than any pattern whose arguments differ.
  for (const auto& mode : modes_) {
    const auto given = call.modes.Get(mode.first);
    expect(!given || *given == mode.second, [&] {
      return "expected " + std::string(mode.first) + " to be " + std::string(mode.second) +
             ", but it is " + std::string(*given);
    });
  }
  return difference.text.empty() ? std::nullopt : std::optional(difference);
}

std::string Pattern::Values(ffi::PackedArgs arguments) const {
  std::ostringstream text;
  for (int i = 0; i < arguments.size(); ++i) {
    const auto start = [&]() -> auto& {
      return text << (text.tellp() > 0 ? ", " : "") << arguments_[i].name;
    };
    if (const auto tensor = arguments[i].as<DLTensor*>()) {
      const auto rank = static_cast<size_t>((*tensor)->ndim);
      start() << " of shape " << ListText({(*tensor)->shape, rank}) << " and strides "
              << ListText({(*tensor)->strides, rank});
    } else if (const auto whole = arguments[i].as<int64_t>()) {
      start() << " = " << *whole;
    } else if (const auto number = arguments[i].as<double>()) {
      start() << " = " << *number;
    }
  }
  return text.str();
}

}  // namespace tff
