// Our C++ kernels sit on top of an op's Python kernels in torch's dispatcher.
//
// Each C++ kernel keeps the Python kernel that it hides, and passes it the calls that it cannot
// serve. The kernels are boxed: an op's N arguments are the last N values on the stack, and the
// values below them belong to the caller.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "framework/torch_framework.h"

namespace tff {

inline c10::OperatorHandle FindOp(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

// Registers `kernel` over the op's present one, and returns a function that removes it again.
ffi::Function Register(const c10::OperatorHandle& op, c10::DispatchKey key,
                       c10::BoxedKernel kernel);

// Constructs a `Kernel` from `args`, and registers it as Register does.
template <typename Kernel, typename... Args>
ffi::Function Attach(const c10::OperatorHandle& op, c10::DispatchKey key, Args&&... args) {
  auto kernel = std::make_unique<Kernel>(std::forward<Args>(args)...);
  return Register(op, key, c10::BoxedKernel::makeFromFunctor(std::move(kernel)));
}

// Note [Handoff]
// A dispatcher kernel reaches Python by calling the Python kernel beneath it, so that torch does
// the conversions, takes the GIL and carries exceptions. That call can have only the op's own
// arguments. So while a Handoff lives, its Miss waits in a thread-local, and the Python kernel
// takes it from there before it does anything else.
class Handoff {
 public:
  explicit Handoff(Miss miss) : miss_(std::move(miss)) { waiting_ = &miss_; }
  Handoff(const Handoff&) = delete;
  ~Handoff() { waiting_ = nullptr; }

  // The miss that waits on this thread, or null. Each miss is given out once.
  static const Miss* Take() { return std::exchange(waiting_, nullptr); }

 private:
  static inline thread_local const Miss* waiting_ = nullptr;
  Miss miss_;
};

// Protects the arguments that are not in an op's `mutates_args` while its host function runs with
// no plan. Native launches on this thread check each pointer that they write against it.
class ReadOnlyScope {
 public:
  ReadOnlyScope(const c10::FunctionSchema& schema, const torch::jit::Stack& stack);
  ReadOnlyScope(const ReadOnlyScope&) = delete;
  ~ReadOnlyScope();

 private:
  friend bool IsReadOnly(const c10::TensorImpl& tensor);
  friend std::string DescribeReadOnly(const void* address);

  const c10::FunctionSchema& schema_;
  // The read-only storages, each with the position of its argument.
  c10::SmallVector<std::pair<const c10::StorageImpl*, size_t>, 8> storages_;
  const ReadOnlyScope* outer_;
};

bool IsReadOnly(const c10::TensorImpl& tensor);

// The end of an error message that begins "kernel k writes to", or an empty string if `address`
// may be written.
std::string DescribeReadOnly(const void* address);

inline const c10::StorageImpl* StorageOf(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline bool Holds(const c10::StorageImpl& storage, const void* address) {
  const auto start = reinterpret_cast<uintptr_t>(storage.data());
  return start != 0 && reinterpret_cast<uintptr_t>(address) - start < storage.nbytes();
}

}  // namespace tff
