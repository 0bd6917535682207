#ifndef TFF_RUNTIME_PARAMETERS_H_
#define TFF_RUNTIME_PARAMETERS_H_

#include <tff/detail/kernel_call.h>

#include <span>
#include <vector>

#include "cuda/cuda_driver.h"
#include "record.h"

namespace tff {

// Turns a launch's arguments into what a compiled kernel takes. The records' format is set by
// torch_triton_ffi/kernel/parameters.py.
class Parameters {
 public:
  // One parameter in the first bytes of each.
  using Cells = SmallVector<int64_t, 64>;

  explicit Parameters(const std::vector<Record>& records);

  void Fill(std::span<const KernelArgument> arguments, Cells& cells) const;

  size_t tensor_map_count() const { return tensor_maps_.size(); }
  // Encodes each into `maps`, and makes its entry in `addresses` point there.
  void FillTensorMaps(const Cells& cells, TensorMap* maps, void** addresses,
                      const std::string& kernel) const;

 private:
  enum class Conversion { kNone, kTwice, kFloat16, kBFloat16, kFloat32, kFloat64 };

  struct Parameter {
    int argument;  // or negative, for `constant`
    KernelArgument constant;
    Conversion conversion;
  };
  // Its cell holds the tensor's address, and those after it the sizes and the strides.
  struct TensorMapParameter {
    size_t cell;
    TensorMapFormat format;
  };

  static int64_t Convert(const KernelArgument& argument, Conversion conversion);

  std::vector<Parameter> parameters_;
  std::vector<TensorMapParameter> tensor_maps_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_PARAMETERS_H_
