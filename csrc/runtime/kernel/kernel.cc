#include "kernel/kernel.h"

#include <bit>

namespace tff {

void Kernel::MakeKey(DLDevice device, std::span<const KernelArgument> arguments,
                     VariantKey& key) const {
  key.push_back(std::bit_cast<int64_t>(device));
  const auto rules = variants_.rules();
  for (size_t i = 0; i < rules.size(); ++i) rules[i].Append(arguments[i], key);
  if (pipeline_.has_value()) key.push_back(pipeline_.value()().cast<int64_t>());
}

const Variant& Kernel::Resolve(DLDevice device, std::span<const KernelArgument> arguments,
                               const ffi::Function& compile) {
  VariantKey key;
  MakeKey(device, arguments, key);
  if (const Variant* found = variants_.Find(key.span())) return *found;
  ffi::Array<ffi::Array<int64_t>> triples;
  for (const auto& [kind, element_type, bits] : arguments) {
    triples.push_back({kind, element_type, bits});
  }
  return variants_.Insert(key.span(), Variant(compile(device, triples).cast<Record>(), device));
}

}  // namespace tff
