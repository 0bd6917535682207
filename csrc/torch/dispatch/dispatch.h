// Our C++ kernels sit on top of an op's Python kernels in torch's dispatcher.
//
// Each keeps the Python kernel that it hides, and hands it whatever it cannot do. A boxed kernel
// owns only the last N values of the stack.
#ifndef TFF_TORCH_DISPATCH_H_
#define TFF_TORCH_DISPATCH_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include "framework/torch_framework.h"

namespace tff {

inline c10::OperatorHandle FindOp(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

// Gives a function that removes the kernel again.
ffi::Function Register(const c10::OperatorHandle& op, c10::DispatchKey key,
                       c10::BoxedKernel kernel);

template <typename Kernel, typename... Args>
ffi::Function Attach(const c10::OperatorHandle& op, c10::DispatchKey key, Args&&... args) {
  auto kernel = std::make_unique<Kernel>(std::forward<Args>(args)...);
  return Register(op, key, c10::BoxedKernel::makeFromFunctor(std::move(kernel)));
}

// Note [Handoff]
// C++ reaches Python only through a Python kernel, which leaves conversions, the GIL and exceptions
// to torch. That kernel begins by taking this note of why no plan ran.
class Handoff {
 public:
  explicit Handoff(const TorchFramework& framework);
  explicit Handoff(const ffi::Error& error);
  Handoff(const Handoff&) = delete;
  ~Handoff();
};

// While it lives, the launches that no plan makes on this thread must not write the arguments that
// an op has promised to leave alone.
class ReadOnlyScope {
 public:
  ReadOnlyScope(const c10::FunctionSchema& schema, const torch::jit::Stack& stack);
  ReadOnlyScope(const ReadOnlyScope&) = delete;
  ~ReadOnlyScope();

 private:
  friend bool IsReadOnly(const c10::TensorImpl& tensor);
  friend bool IsReadOnly(const void* address);
  friend std::string DescribeReadOnly(const void* address);

  const c10::FunctionSchema& schema_;
  // Each with the position of its argument.
  c10::SmallVector<std::pair<const c10::StorageImpl*, size_t>, 8> storages_;
  const ReadOnlyScope* outer_;
};

bool IsReadOnly(const c10::TensorImpl& tensor);
bool IsReadOnly(const void* address);

// What follows "writes to" in an error, or nothing if `address` may be written.
std::string DescribeReadOnly(const void* address);

inline const c10::StorageImpl* StorageOf(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline bool Holds(const c10::StorageImpl& storage, const void* address) {
  const auto start = reinterpret_cast<uintptr_t>(storage.data());
  return start != 0 && reinterpret_cast<uintptr_t>(address) - start < storage.nbytes();
}

}  // namespace tff

#endif  // TFF_TORCH_DISPATCH_H_
