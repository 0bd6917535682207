#ifndef TFF_TORCH_TORCH_HOST_H_
#define TFF_TORCH_TORCH_HOST_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>
#include <tff/host.h>
#include <tff/small_vector.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <optional>
#include <string>
#include <vector>

namespace tff {

namespace ffi = tvm::ffi;

// A Miss that outlives its call.
struct Declined {
  std::vector<int64_t> key;
  std::vector<int64_t> inputs;
  int64_t plan_id;
};

// Lends one call of a launcher torch's allocator, stream and tensors.
class TorchHost final : public Host {
 public:
  explicit TorchHost(bool only_asking);

  // Adds an argument of the op, which must outlive the host. False if no launcher can take it.
  // `is_enum` marks a dtype, layout or memory format, which the dispatcher boxes as an int.
  bool Add(const c10::IValue& argument, bool is_enum);
  // The device of the first tensor, or else of the first device argument, that is not the CPU.
  std::optional<c10::Device> accelerator() const {
    return tensor_device_ ? tensor_device_ : named_device_;
  }
  // Afterwards either declined() is set, or results() holds the op's results.
  void Call(const ffi::Function& launcher, std::optional<c10::Device> current_device);

  std::optional<Declined>& declined() { return declined_; }
  c10::SmallVectorImpl<c10::IValue>& results() { return results_; }
  at::Tensor& slot(int index) { return slots_[index]; }

  std::span<const int64_t> Context() override { return context_.span(); }
  bool OnlyAsking() override { return only_asking_; }
  void Decline(const Miss& miss) override;
  void* Stream(DLDevice device) override;
  ParallelFor ThreadPool() override;
  void ReserveSlots(int count) override { slots_.resize(count); }
  void Allocate(int slot, const Layout& layout) override;
  void View(int slot, int base, const Layout& layout, int64_t byte_offset) override;
  void Conform(int slot, const Layout& layout) override;
  void* Data(int slot) override;
  void Release(int slot) override { slots_[slot].reset(); }
  void ReturnTensor(int slot) override { results_.emplace_back(std::move(slots_[slot])); }
  void ReturnScalar(ffi::AnyView value) override;
  void GroupReturned(int count) override;

 private:
  bool AddTensor(const at::Tensor& tensor);

  bool only_asking_;
  std::optional<c10::Device> tensor_device_;
  std::optional<c10::Device> named_device_;
  SmallVector<int64_t, 32> context_;
  SmallVector<ffi::AnyView, 32> arguments_;
  SmallVector<DLTensor, 12> tensors_;
  c10::SmallVector<at::Tensor, 16> slots_;
  c10::SmallVector<c10::IValue, 4> results_;
  std::optional<Declined> declined_;
};

at::ScalarType ToScalarType(DLDataType dtype);

// None, a bool, an int or a float.
c10::IValue ToIValue(ffi::AnyView scalar);

}  // namespace tff

#endif  // TFF_TORCH_TORCH_HOST_H_
