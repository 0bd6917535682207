// Note [Undefined ops]
// A plan that calls a dispatcher op has that op's schema, defaults and result shapes built in, so
// it is stale once the op's library is destroyed, which is also how an op is defined again.
//
// The dispatcher tells us of this while it holds its own lock, where no plan can be freed. So the
// op's name is only noted then, and the next call to reach one of our entries or kernels has Python
// forget the plans that use it. A plan that is already running, or that came from a bundle, is
// protected by the check in op_call.cc.
#pragma once

#include <atomic>
#include <string>

namespace tff {

// A lock-free list, so that a forked child cannot find it locked.
struct UndefinedOp {
  std::string name;
  UndefinedOp* next;
};
inline std::atomic<UndefinedOp*> undefined_ops = nullptr;

// Empties the list and passes its names to Python. It takes the GIL if the caller lacks it.
void ReportUndefinedOps();

// Call this before looking up a plan. It is one load unless an op has been undefined.
inline void ForgetStalePlans() {
  if (undefined_ops.load(std::memory_order_relaxed) != nullptr) [[unlikely]] {
    ReportUndefinedOps();
  }
}

}  // namespace tff
