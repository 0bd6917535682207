#include "launcher.h"

#include <algorithm>
#include <bit>

namespace tff {
namespace {

using Key = SmallVector<int64_t, 64>;

class InUse {
 public:
  explicit InUse(std::atomic<int>& users) : users_(users) { ++users_; }
  ~InUse() { --users_; }

 private:
  std::atomic<int>& users_;
};

// The order of a tensor's inputs is mirrored by torch_triton_ffi/trace/inputs.py.
void ReadTensor(const DLTensor& tensor, Key& key, Registers& inputs) {
  key.push_back(std::bit_cast<int32_t>(tensor.dtype) | int64_t{tensor.ndim} << 32);
  key.push_back(std::bit_cast<int64_t>(tensor.device));
  // Tracing treats 0 and 1 as constants. Guards check them; keying on them as well keeps the
  // plans for different broadcasts and layouts out of each other's way.
  uint64_t zeros_and_ones = 0;
  for (const int64_t* values : {tensor.shape, tensor.strides}) {
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      inputs.push_back(values[dim]);
      zeros_and_ones = zeros_and_ones * 3 + std::min<int64_t>(values[dim], 2);
    }
  }
  key.push_back(static_cast<int64_t>(zeros_and_ones));
  inputs.push_back(static_cast<int64_t>(tensor.byte_offset));
}

// Splits arguments into what a plan is made for (the key) and what it computes with (the inputs).
void ReadArguments(ffi::PackedArgs arguments, Key& key, Registers& inputs) {
  SmallVector<const DLTensor*, 16> tensors;
  for (int i = 0; i < arguments.size(); ++i) {
    const TVMFFIAny value = arguments[i].CopyToTVMFFIAny();
    key.push_back(value.type_index);
    switch (value.type_index) {
      case kTVMFFINone:
        break;
      case kTVMFFIBool:
        key.push_back(value.v_int64);
        break;
      case kTVMFFIInt:
      case kTVMFFIFloat:
        inputs.push_back(value.v_int64);
        break;
      case kTVMFFIDLTensorPtr: {
        const auto* tensor = static_cast<const DLTensor*>(value.v_ptr);
        tensors.push_back(tensor);
        key.back() |= (std::ranges::find(tensors.span(), tensor) - tensors.span().begin()) << 32;
        ReadTensor(*tensor, key, inputs);
        break;
      }
      default:
        TVM_FFI_THROW(TypeError) << "a launcher takes None, bool, int, float or DLTensor*, but "
                                 << "argument " << i << " is " << arguments[i].GetTypeKey();
    }
  }
}

}  // namespace

void Launcher::Call(ffi::PackedArgs arguments) {
  Host& host = *static_cast<Host*>(arguments[0].cast<void*>());
  Key key;
  const std::span<const int64_t> context = host.Context();
  key.push_back(static_cast<int64_t>(context.size()));
  for (int64_t word : context) key.push_back(word);
  Registers registers;
  ReadArguments(arguments.Slice(1), key, registers);
  const size_t input_count = registers.size();

  InUse in_use(users_);
  const Plan* plan = plans_.load()->Find(
      key.span(), [&](const Plan& candidate) { return candidate.Serves(registers); });
  if (plan == nullptr || !plan->is_native() || host.OnlyAsking()) {
    host.Decline({key.span(), registers.span().first(input_count), plan ? plan->id() : kNoPlan});
    return;
  }
  native_calls_.fetch_add(1, std::memory_order_relaxed);
  plan->Run(host, registers.data());
}

int64_t Launcher::native_calls() const { return native_calls_.load(std::memory_order_relaxed); }

void Launcher::Install(std::span<const int64_t> key, const Record& plan) {
  InUse in_use(users_);
  plans_.load()->Insert(key, Plan(plan));
}

void Launcher::ForgetPlans() {
  // Plans hold Python callbacks, whose release takes the GIL: free them after unlocking.
  std::vector<std::unique_ptr<Table<Plan>>> unused;
  std::lock_guard lock(retired_mutex_);
  retired_.emplace_back(plans_.exchange(new Table<Plan>));
  if (users_.load() == 0) unused.swap(retired_);
}

}  // namespace tff
