// The kinds of step that a plan has.
#pragma once

#include "bundle/bundled_kernel.h"
#include "kernel/kernel.h"

namespace tff {

// What the steps of one call work on.
struct PlanRun {
  Framework& framework;
  const int64_t* registers;
  LaunchQueue& queue;
};

// One action of a plan, such as an allocation or a launch.
using Step = std::function<void(PlanRun& run)>;

Step MakeStep(const Record& record);

// Launches a Triton kernel. The variant is chosen on each call, from the arguments' values.
class LaunchStep {
 public:
  // Returns null for a step of another kind.
  static const LaunchStep* In(const Step& step) { return step.target<LaunchStep>(); }

  explicit LaunchStep(const Record& record);

  void operator()(PlanRun& run) const;
  // Adds the launch to a captured graph's batch, where `address_of` says where a slot's tensor is.
  // Returns false if its grid is empty, or if its variant cannot be in such a graph.
  bool AddTo(LaunchBatch& batch, const std::function<void*(int)>& address_of,
             const int64_t* registers) const;
  // See Plan::HasVariants.
  bool HasVariant(const int64_t* registers, std::string* miss_reason) const;

 private:
  // Computes the arguments and the grid, finds the variant, and passes them to `use`. An empty grid
  // launches nothing.
  void WithCall(auto&& address_of, const int64_t* registers, auto&& use) const;

  // Where one of the kernel's arguments comes from.
  struct Source {
    KernelArgument::Kind kind;
    int32_t element_type;
    int slot;
    int value;  // The register of a scalar, or of a pointer's byte offset in its slot's tensor.
    std::string error_if_written;
    // Whether the value is an address, as it is for a pointer and for the int from `data_ptr()`.
    bool is_address;
  };

  // A traced plan has `kernel_` and `compile_`. A plan from a bundle has `bundled_` instead.
  Ref<Kernel> kernel_{ffi::UnsafeInit{}};
  ffi::Function compile_;
  Ref<BundledKernel> bundled_{ffi::UnsafeInit{}};
  DLDevice device_;
  std::vector<int> grid_;
  int scratch_slot_;
  std::vector<Source> sources_;
};

}  // namespace tff
