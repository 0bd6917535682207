#ifndef TFF_RUNTIME_STANDALONE_FRAMEWORK_H_
#define TFF_RUNTIME_STANDALONE_FRAMEWORK_H_

#include <tff/framework.h>
#include <tvm/ffi/container/tensor.h>

#include <vector>

#include "plan/plan.h"

namespace tff {

// A tensor that a plan returns.
struct Output {
  // Of the plan's steps.
  static std::vector<Output> ListOf(const Record& plan, DLDevice device);

  LayoutTemplate layout;
  // The allocation that it is, or is a view of.
  int root_slot;  // or negative, if it is a view of a view
  LayoutTemplate root_layout;
  int byte_offset;  // a register, or negative for none
};

// The bytes that each tensor argument spans, and then each output that is passed in.
using Spans = SmallVector<int64_t, 16>;

// Throws unless each output has memory of its own: the kernels were written for a new one.
void CheckApart(std::span<const uint64_t> addresses, std::span<const int64_t> spans,
                size_t output_count);

// Serves one call with no framework: on TVM-FFI's current stream, and with its current allocator or
// else the system's.
class StandaloneFramework final : public Framework {
 public:
  // Adds the next argument, which must outlive the host.
  void Add(const ffi::AnyView& argument, bool wants_float);
  ffi::PackedArgs Arguments();

  // Has the plan write its tensors into `given`, which must have the outputs' very layouts. Or, if
  // there are none, has it return new ones.
  void Expect(const std::vector<Output>& outputs, ffi::PackedArgs given, const int64_t* registers,
              Spans& spans);
  // Whether the plan has needed no memory and given no result.
  bool has_only_launched() const { return !has_allocated_ && results_.empty(); }
  // For each slot, the argument or passed output that it is a view of, if it is one.
  std::span<const int> roots() const { return roots_.span(); }
  // Nothing, the one result, or an array of them.
  ffi::Any TakeResults();

  std::span<const int64_t> Context() override { return {}; }
  Modes NamedModes() override;
  DLDevice Device() override { return device_; }
  bool OnlyAsking() override { return false; }
  void Decline(const Miss&) override {}
  void* Stream(DLDevice device) override;
  ParallelFor ThreadPool() override { return nullptr; }
  void ReserveSlots(int count) override;
  void Allocate(int slot, const Layout& layout) override;
  void View(int slot, int base, const Layout& layout, int64_t byte_offset) override;
  void TrackedView(int slot, int base, const Layout& layout, int64_t byte_offset) override {
    View(slot, base, layout, byte_offset);
  }
  void MarkWritten(int) override {}
  void Conform(int, const Layout&) override {}
  void* Data(int slot) override { return data_[slot]; }
  void Release(int slot) override;
  void ReturnTensor(int slot) override;
  void ReturnScalar(ffi::AnyView value) override { results_.emplace_back(value); }
  void GroupReturned(int count) override;

 private:
  struct Given {
    int slot;
    char* data;
  };

  void AddTensor(const DLTensor& tensor);
  void Measure(const std::vector<Output>& outputs, ffi::PackedArgs given, Spans& spans) const;

  DLDevice device_{kDLCPU, 0};
  SmallVector<ffi::AnyView, 32> arguments_;
  SmallVector<const DLTensor*, 16> tensors_;
  SmallVector<char*, 32> data_;
  SmallVector<int, 32> roots_;
  SmallVector<Given, 4> given_;
  const std::vector<Output>* outputs_ = nullptr;
  const int64_t* registers_ = nullptr;
  size_t returned_ = 0;
  bool has_allocated_ = false;
  // None of these touches the heap in a plain call that is given its outputs.
  std::vector<ffi::Any> kept_, owners_, results_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_PLAIN_HOST_H_
