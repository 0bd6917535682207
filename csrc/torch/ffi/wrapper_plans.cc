#include "ffi/wrapper_plans.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/reflection/registry.h>

#include "dispatch/dispatch.h"
#include "ffi/ffi_call.h"

namespace tff {
namespace {

// Gives a framework a launch's arguments, in the order of Inputs in trace/inputs.py.
class WrapperArguments {
 public:
  explicit WrapperArguments(TorchFramework& framework) : framework_(framework) {}

  // Returns false if no plan can serve the launch.
  bool ReadAll(const LaunchRequest& request) {
    for (const auto& [name, value] : std::span(request.arguments, request.count)) {
      framework_.AddText(name);
      if (!Read(value)) return false;
    }
    if (!device_) return false;
    if (device_->device_type == kDLCUDA && request.device_id &&
        *request.device_id != device_->device_id) {
      return false;
    }
    // A hook's torch calls go to torch's current stream, and only Python can change that.
    return (request.stream ? *request.stream : CurrentStream(*device_)) == TorchStream(*device_);
  }

 private:
  bool Read(const ffi::AnyView& value) {
    if (const DLTensor* tensor = DlTensorOf(value)) {
      if (!device_ || device_->device_type != kDLCUDA) device_ = tensor->device;
      framework_.AddTensor(ViewOf(value));
      // A plan's first call has shown that its hooks leave the read-only tensors alone.
      framework_.AddContext(DescribeReadOnly(FirstElement(*tensor)).empty());
      return true;
    }
    const TVMFFIAny raw = value.CopyToTVMFFIAny();
    switch (raw.type_index) {
      case kTVMFFINone:
      case kTVMFFIBool:
      case kTVMFFIInt:
      case kTVMFFIFloat:
        framework_.Add(ToIValue(value));
        return true;
      case kTVMFFIDataType:
        framework_.AddToken(std::bit_cast<int32_t>(raw.v_dtype));
        return true;
      case kTVMFFIArray: {
        const auto items = value.cast<ffi::Array<ffi::Any>>();
        framework_.AddList(items.size());
        return std::all_of(items.begin(), items.end(), [&](ffi::Any item) { return Read(item); });
      }
      default: {
        const auto text = TextOf(value);
        if (text) framework_.AddText(*text);
        return text.has_value();
      }
    }
  }

  TorchFramework& framework_;
  // The first GPU among the tensors' devices, or else the CPU.
  std::optional<DLDevice> device_;
};

// Like the host function's library, the choices are never freed.
int64_t KeepChoices(ffi::Array<ffi::String> names, ffi::Array<ffi::Any> values) {
  auto* choices = new NamedValues;
  for (size_t i = 0; i < names.size(); ++i) choices->emplace_back(names[i], values[i]);
  return AddressOf(choices);
}

ffi::Any NumberOf(const c10::IValue& number) {
  if (number.isBool()) return number.toBool();
  return number.isInt() ? ffi::Any(number.toInt()) : ffi::Any(number.toDouble());
}

}  // namespace

std::optional<Miss> RunWrapperPlan(const ffi::Function& runner, const LaunchRequest& request,
                                   ChosenArguments& chosen) {
  TorchFramework framework(runner);
  if (HasDispatchModes() || !WrapperArguments(framework).ReadAll(request)) {
    return Miss{Miss::kUnsupported};
  }
  if (!framework.Call()) return std::move(framework.miss());
  c10::SmallVector<ffi::Any, 16> results;
  // A launcher's first result is the number of the shape of the others.
  for (const c10::IValue& number : framework.TakeList().slice(1)) {
    results.push_back(NumberOf(number));
  }
  AddChoices(request, {results.data(), results.size()}, chosen);
  return std::nullopt;
}

void AddChoices(const LaunchRequest& request, std::span<const ffi::Any> results,
                ChosenArguments& chosen) {
  const auto& choices = *reinterpret_cast<const NamedValues*>(results[0].cast<int64_t>());
  for (const Meta::Item& given : std::span(request.arguments, request.count)) {
    const auto replaces = [&](const auto& choice) { return choice.first == given.name; };
    if (std::ranges::none_of(choices, replaces)) chosen.push_back(given);
  }
  const ffi::Any* number = results.data() + 1;
  for (const auto& [name, value] : choices) {
    chosen.push_back({name, value.type_index() == kTVMFFIInt ? *number++ : value});
  }
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("tff.torch.keep_choices", KeepChoices);
}

}  // namespace tff
