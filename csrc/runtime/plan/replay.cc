#include "plan/replay.h"

#include <tff/detail/first_seen.h>
#include <tff/detail/values.h>

namespace tff {

bool Replay::Read(ffi::PackedArgs values, CallKey& key, Addresses& addresses) {
  FirstSeen tensors;
  for (const ffi::AnyView& value : std::span(values.data(), values.size())) {
    if (const DLTensor* tensor = DlTensorOf(value)) {
      const int rank = tensor->ndim;
      // A plan knows an empty tensor by its null address.
      if (rank < 0 || tensor->data == nullptr) return false;
      const uint64_t address = reinterpret_cast<uint64_t>(tensor->data) + tensor->byte_offset;
      addresses.push_back(address);
      const auto first_same = static_cast<int64_t>(tensors.Add(tensor));
      const int stride_count = tensor->strides ? rank : 0;
      int64_t* word = key.extend(size_t{4} + rank + stride_count);
      *word++ = ~(first_same << 36 | static_cast<int64_t>(address % 16) << 32 | stride_count);
      *word++ = int64_t{rank} << 32 | std::bit_cast<uint32_t>(tensor->dtype);
      *word++ = std::bit_cast<int64_t>(tensor->device);
      *word++ = static_cast<int64_t>(tensor->byte_offset);
      for (int dim = 0; dim < rank; ++dim) *word++ = tensor->shape[dim];
      for (int dim = 0; dim < stride_count; ++dim) *word++ = tensor->strides[dim];
    } else if (const auto text = TextOf(value)) {
      key.push_back(kTVMFFIStr);
      ReadText(*text, key);
    } else {
      const TVMFFIAny raw = value.CopyToTVMFFIAny();
      if (raw.type_index >= kTVMFFIStaticObjectBegin) return false;
      key.push_back(raw.type_index);
      key.push_back(raw.v_int64);
    }
  }
  return true;
}

void Replay::Add(const Variant& variant, const KernelCall& call, std::span<const int> slots) {
  Launch launch{&variant, call.grid, {call.arguments.begin(), call.arguments.end()}, {}};
  for (size_t i = 0; i < slots.size(); ++i) {
    KernelArgument& argument = launch.arguments[i];
    if (argument.kind != KernelArgument::kPointer) continue;
    const int tensor = roots_.at(slots[i]);
    argument.bits = static_cast<int64_t>(argument.bits - addresses_.at(tensor));
    launch.pointers.push_back({i, tensor});
  }
  launches_.push_back(std::move(launch));
}

void Replay::Run(LaunchServices& framework, std::span<const uint64_t> addresses) const {
  for (const Launch& launch : launches_) {
    SmallVector<KernelArgument, 48> arguments(launch.arguments.size());
    std::ranges::copy(launch.arguments, arguments.data());
    for (const auto [argument, tensor] : launch.pointers) {
      arguments[argument].bits = static_cast<int64_t>(arguments[argument].bits + addresses[tensor]);
    }
    launch.variant->Launch({framework, launch.grid, arguments.span(), /*scratch_slot=*/-1});
  }
}

}  // namespace tff
