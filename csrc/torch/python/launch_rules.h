// What the launches of tff.jit and those of host functions in C++ have in common. The fields come
// from torch_triton_ffi/direct/launch.py.
#ifndef TFF_TORCH_LAUNCH_RULES_H_
#define TFF_TORCH_LAUNCH_RULES_H_

#include "python/python_call.h"

#include <tff/detail/kernel_call.h>

#include <cmath>

#include "framework/torch_framework.h"

namespace tff {

struct ParameterRule {
  Specialization specialization;
  // The numbers that its annotation can hold. Triton deals with the others.
  double lowest = -INFINITY, highest = INFINITY;

  bool Holds(double number) const { return !(number < lowest || number > highest); }
};

inline std::vector<ParameterRule> ReadRules(py::handle records) {
  std::vector<ParameterRule> rules;
  for (py::handle rule : records) {
    const auto flag = [&](const char* name) { return rule[name].cast<bool>(); };
    rules.push_back({{flag("is_constexpr"), flag("on_value"), flag("on_alignment")},
                     rule["lowest"].cast<double>(),
                     rule["highest"].cast<double>()});
  }
  return rules;
}

inline std::vector<int> ReadWritten(py::handle target) {
  std::vector<int> written;
  for (py::handle index : target["written"]) written.push_back(index.cast<int>());
  return written;
}

inline void AppendText(std::string_view text, VariantKey& key) {
  key.push_back(static_cast<int64_t>(text.size()));
  for (char letter : text) key.push_back(letter);
}

inline Grid GridLimits(int64_t blocks_per_program) {
  return {INT32_MAX / blocks_per_program, 65535, 65535};
}

// Lends a launch that no plan makes all that it can need: a stream, threads and scratch memory.
class TorchLaunchServices final : public LaunchServices {
 public:
  explicit TorchLaunchServices(void* stream) : stream_(stream) {}

  void* Stream(DLDevice) override { return stream_; }
  ParallelFor ThreadPool() override { return OnTorchThreads; }
  void Allocate(int, const Layout& layout) override { scratch_ = NewTensor(layout, std::nullopt); }
  void* Data(int) override { return scratch_->mutable_data_ptr(); }
  void Release(int) override { scratch_.reset(); }

 private:
  void* stream_;
  std::optional<at::Tensor> scratch_;
};

// `variant` is what tff.kernel.variant_launcher gives.
inline void LaunchVariant(const ffi::Function& variant, const Grid& grid,
                          std::span<const KernelArgument> arguments, void* stream) {
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return;
  TorchLaunchServices framework(stream);
  KernelCall call{framework, grid, arguments, /*scratch_slot=*/0};
  variant(static_cast<void*>(&call));
}

}  // namespace tff

#endif  // TFF_TORCH_LAUNCH_RULES_H_
