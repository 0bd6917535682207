#include "kernel/variant.h"

namespace tff {

Variant::Variant(const Record& record, DLDevice device)
    : function_(record.count("cpu_entry") ? decltype(function_)(CpuFunction(record))
                                          : CudaFunction(record, device.device_id)),
      device_(device),
      parameters_(ListField<Record>(record, "parameters")),
      written_(ListField<int>(record, "written")),
      scratch_bytes_per_program_(Field<int64_t>(record, "scratch_bytes")) {
  if (record.count("allocator") != 0 && scratch_bytes_per_program_ != 0)
    allocator_ = Field<ffi::Function>(record, "allocator");
}

void Variant::Launch(const KernelCall& call) const {
  Parameters::Cells cells;
  parameters_.Fill(call.arguments, cells);
  if (const auto* cpu = std::get_if<CpuFunction>(&function_)) {
    return cpu->Launch(call.grid, call.framework.ThreadPool(), cells.data());
  }
  LaunchOnGpu(std::get<CudaFunction>(function_), call, cells);
}

int64_t Variant::Scratch(const KernelCall& call, void* stream) const {
  int64_t bytes = scratch_bytes_per_program_;
  for (int64_t extent : call.grid) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) bytes = INT64_MAX;
  }
  if (allocator_.has_value() && asks_allocators_.load(std::memory_order_relaxed)) {
    const auto address = allocator_.value()(bytes, reinterpret_cast<int64_t>(stream));
    if (address.cast<int64_t>() != 0) return address.cast<int64_t>();
  }
  const int64_t stride = 1;
  call.framework.Allocate(call.scratch_slot, {{kDLUInt, 8, 1}, device_, {&bytes, 1}, {&stride, 1}});
  return reinterpret_cast<int64_t>(call.framework.Data(call.scratch_slot));
}

void Variant::LaunchOnGpu(const CudaFunction& function, const KernelCall& call,
                          Parameters::Cells& cells) const {
  void* const stream = call.framework.Stream(device_);
  const bool needs_scratch = scratch_bytes_per_program_ != 0;
  // Every cubin ends with its global and its profile scratch pointer.
  cells.push_back(needs_scratch ? Scratch(call, stream) : 0);
  cells.push_back(0);
  SmallVector<void*, 64> addresses(cells.size());
  for (size_t i = 0; i < cells.size(); ++i) addresses[i] = &cells[i];
  if (parameters_.tensor_map_count() == 0) {
    function.Launch(call.grid, stream, addresses.data(), nullptr);
  } else {
    std::vector<TensorMap> maps(parameters_.tensor_map_count());
    function.Launch(call.grid, stream, addresses.data(), [&] {
      parameters_.FillTensorMaps(cells, maps.data(), addresses.data(), function.name());
    });
  }
  if (needs_scratch) call.framework.Release(call.scratch_slot);
}

}  // namespace tff
