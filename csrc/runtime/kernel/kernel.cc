#include "kernel/kernel.h"

#include <bit>

namespace tff {

Kernel::Kernel(const ffi::Array<Record>& rules, ffi::Optional<ffi::Function> pipeline)
    : pipeline_(std::move(pipeline)) {
  for (const Record& rule : rules) {
    rules_.push_back({Field<bool>(rule, "is_constexpr"), Field<bool>(rule, "on_value"),
                      Field<bool>(rule, "on_alignment")});
  }
}

void Kernel::MakeKey(DLDevice device, std::span<const KernelArgument> arguments,
                     VariantKey& key) const {
  key.push_back(std::bit_cast<int64_t>(device));
  for (size_t i = 0; i < rules_.size(); ++i) rules_[i].Append(arguments[i], key);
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
