// Our C++ kernels sit on top of an op's Python kernels in torch's dispatcher.
//
// Each keeps the Python kernel that it hides, and hands it whatever it cannot do. A boxed kernel
// owns only the last N values of the stack.
#ifndef TFF_TORCH_DISPATCH_H_
#define TFF_TORCH_DISPATCH_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include "torch_host.h"

namespace tff {

// Gives a function that removes the kernel again.
ffi::Function Register(const c10::OperatorHandle& op, c10::DispatchKey key,
                       c10::BoxedKernel kernel);

template <typename Kernel, typename... Args>
ffi::Function Attach(const c10::OperatorHandle& op, c10::DispatchKey key, Args&&... args) {
  auto kernel = std::make_unique<Kernel>(std::forward<Args>(args)...);
  return Register(op, key, c10::BoxedKernel::makeFromFunctor(std::move(kernel)));
}

}  // namespace tff

#endif  // TFF_TORCH_DISPATCH_H_
