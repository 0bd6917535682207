// Adds a call to the autograd graph. Launchers use this header, which spares them torch's autograd
// headers, and autograd.cc implements it. torch_triton_ffi/autograd/__init__.py has the overview.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <memory>
#include <span>

namespace tff {

struct Formula;
using Tensors = c10::SmallVector<const at::Tensor*, 16>;

// How to differentiate a function. NativeGradient, in torch_triton_ffi/autograd/native.py, lists
// the fields.
using Gradient = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;

// What a forward left on its ctx. See Note [Packed context] in torch_triton_ffi/autograd/layout.py.
struct PackedContext {
  c10::ArrayRef<c10::IValue> intermediates;
  c10::ArrayRef<c10::IValue> header;  // ContextLayout.header
  c10::ArrayRef<c10::IValue> numbers;
};

// Gives the calls of one launcher their autograd nodes.
class FunctionGraph {
 public:
  explicit FunctionGraph(const Gradient& gradient);

  // Sets the history of `outputs` as Function.apply does, which may replace some of them by views
  // or detached aliases. Grad mode must be off.
  void Attach(const Tensors& inputs, std::span<at::Tensor> outputs, const PackedContext& context,
              bool needs_gradient) const;
  // Sets the history of a plain function's flat `results`, and replaces those that are views of an
  // argument or of each other by views that autograd tracks.
  void AttachTape(std::span<c10::IValue> results, const PackedContext& context) const;

 private:
  std::shared_ptr<const Formula> formula_;
};

}  // namespace tff
