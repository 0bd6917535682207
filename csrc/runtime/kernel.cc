#include "kernel.h"

#include <bit>

namespace tff {

static_assert(std::endian::native == std::endian::little,
              "a narrow parameter is read from the first bytes of its 64-bit cell");

Variant::Variant(const Record& record, DLDevice device)
    : function_(record.count("cpu_entry") ? decltype(function_)(CpuFunction(record))
                                          : CudaFunction(record, device.device_id)),
      device_(device),
      written_(ListField<int>(record, "written")),
      scratch_bytes_per_program_(Field<int64_t>(record, "scratch_bytes")) {
  for (const Record& parameter : ListField<Record>(record, "parameters")) {
    parameters_.push_back(
        {Field<int>(parameter, "argument"), Field<ffi::String>(parameter, "type") == "fp32"});
  }
}

int64_t Variant::ScratchBytes(const Grid& grid) const {
  int64_t bytes = scratch_bytes_per_program_;
  for (int64_t extent : grid) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return INT64_MAX;
  }
  return bytes;
}

void Variant::Launch(const Grid& grid, std::span<const KernelArgument> arguments, void* scratch,
                     Host& host) const {
  SmallVector<int64_t, 64> cells;
  for (const Parameter& parameter : parameters_) {
    const int64_t bits = arguments[parameter.argument].bits;
    cells.push_back(parameter.is_float32
                        ? std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(bits)))
                        : bits);
  }
  if (const auto* cpu = std::get_if<CpuFunction>(&function_)) {
    return cpu->Launch(grid, host.ThreadPool(), cells.data());
  }
  // Every cubin ends with its global and its profile scratch pointer.
  cells.push_back(reinterpret_cast<int64_t>(scratch));
  cells.push_back(0);

  SmallVector<void*, 64> addresses(cells.size());
  for (size_t i = 0; i < cells.size(); ++i) addresses[i] = &cells[i];
  std::get<CudaFunction>(function_).Launch(grid, host.Stream(device_), addresses.data());
}

Kernel::Kernel(const ffi::Array<Record>& rules) {
  for (const Record& rule : rules) {
    rules_.push_back({Field<bool>(rule, "is_constexpr"), Field<bool>(rule, "specialize"),
                      Field<bool>(rule, "on_alignment")});
  }
}

void Kernel::MakeKey(DLDevice device, std::span<const KernelArgument> arguments, Key& key) const {
  constexpr int64_t kIsOne = 1 << 8, kMultipleOf16 = 1 << 9, kNeeds64Bits = 1 << 10;
  key.push_back(std::bit_cast<int64_t>(device));
  for (size_t i = 0; i < rules_.size(); ++i) {
    const auto [kind, element_type, bits] = arguments[i];
    const Rule& rule = rules_[i];
    int64_t word = kind | int64_t{element_type} << 32;
    if (rule.is_constexpr || kind == KernelArgument::kConstant) {
      key.push_back(word);
      key.push_back(bits);
      continue;
    }
    if (kind == KernelArgument::kInt) {
      if (bits != static_cast<int32_t>(bits)) word |= kNeeds64Bits;
      if (rule.specialize && bits == 1) word |= kIsOne;
    }
    if (kind == KernelArgument::kInt || kind == KernelArgument::kPointer) {
      if (rule.specialize && rule.on_alignment && bits % 16 == 0) word |= kMultipleOf16;
    }
    key.push_back(word);
  }
}

const Variant& Kernel::Resolve(DLDevice device, std::span<const KernelArgument> arguments,
                               const ffi::Function& compile) {
  Key key;
  MakeKey(device, arguments, key);
  if (const Variant* found = variants_.Find(key.span(), [](const Variant&) { return true; })) {
    return *found;
  }
  ffi::Array<ffi::Array<int64_t>> triples;
  for (const auto& [kind, element_type, bits] : arguments) {
    triples.push_back({kind, element_type, bits});
  }
  return variants_.Insert(key.span(), Variant(compile(device, triples).cast<Record>(), device));
}

}  // namespace tff
