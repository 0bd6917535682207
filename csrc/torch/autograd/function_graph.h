// What a launcher of an autograd.Function needs from autograd.cc.
#ifndef TFF_TORCH_FUNCTION_GRAPH_H_
#define TFF_TORCH_FUNCTION_GRAPH_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <memory>
#include <span>

namespace tff {

struct Formula;
using Tensors = c10::SmallVector<const at::Tensor*, 16>;

// Empty if Python must build every graph. Else either "error", which is what a backward raises,
// or the fields that HiddenForward and Formula are made from.
using Gradient = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;

// See Note [Packed context] in torch_triton_ffi/autograd/layout.py.
struct PackedContext {
  c10::ArrayRef<c10::IValue> intermediates;
  c10::ArrayRef<c10::IValue> header;  // ContextLayout.header
  c10::ArrayRef<c10::IValue> numbers;
};

class FunctionGraph {
 public:
  explicit FunctionGraph(const Gradient& gradient);

  // Treats the outputs as Function.apply does, which may replace them. Grad mode must be off.
  void Attach(const Tensors& inputs, std::span<at::Tensor> outputs, const PackedContext& context,
              bool needs_gradient) const;

 private:
  std::shared_ptr<const Formula> formula_;
};

}  // namespace tff

#endif  // TFF_TORCH_FUNCTION_GRAPH_H_
