// Calls the ops of the bundle that ship.py wrote, with no Python and no libtorch.
//
//   c++ -std=c++17 plain.cc $(python -m torch_triton_ffi sdk sdk) -ldl -o plain
//   ./plain FOLDER/ops.tff [cuda]
#include <dlfcn.h>
#include <tff/bundle.h>
#include <tvm/ffi/container/tensor.h>

#include <cmath>
#include <cstring>
#include <iostream>
#include <vector>

namespace ffi = tvm::ffi;

// A real program would include cuda.h. This one builds where there is none.
template <typename... Args>
void Cuda(const char* name, Args... args) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver == nullptr ? nullptr : dlsym(driver, name);
  if (function == nullptr || reinterpret_cast<int (*)(Args...)>(function)(args...) != 0) {
    throw std::runtime_error(std::string(name) + " failed");
  }
}

// A contiguous matrix of floats.
class Matrix {
 public:
  Matrix(std::vector<float> values, int64_t width, DLDevice device)
      : values_(std::move(values)), shape_{static_cast<int64_t>(values_.size()) / width, width} {
    tensor_ = {values_.data(), device, 2, {kDLFloat, 32, 1}, shape_, /*strides=*/nullptr, 0};
    if (device.device_type == kDLCPU) return;
    Cuda("cuMemAlloc_v2", &tensor_.data, values_.size() * sizeof(float));
    Cuda("cuMemcpy", tensor_.data, values_.data(), values_.size() * sizeof(float));
  }

  DLTensor* tensor() { return &tensor_; }

 private:
  std::vector<float> values_;
  int64_t shape_[2];
  DLTensor tensor_;
};

std::vector<float> Read(ffi::TensorView tensor) {
  std::vector<float> values(tensor.numel());
  if (tensor.device().device_type == kDLCPU) {
    std::memcpy(values.data(), tensor.data_ptr(), values.size() * sizeof(float));
  } else {
    Cuda("cuMemcpy", values.data(), tensor.data_ptr(), values.size() * sizeof(float));
  }
  return values;
}

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: plain BUNDLE [cuda]");
  const DLDevice device{argc > 2 && argv[2] == std::string("cuda") ? kDLCUDA : kDLCPU, 0};
  if (device.device_type == kDLCUDA) {
    void* context = nullptr;
    Cuda("cuInit", 0);
    Cuda("cuDevicePrimaryCtxRetain", &context, 0);
    Cuda("cuCtxSetCurrent", context);
  }

  ffi::Module ops = tff::LoadBundle(argv[1]);
  const ffi::Function blend = ops->GetFunction("shop::blend").value();
  const ffi::Function softmax = ops->GetFunction("tff::softmax").value();

  constexpr int kRows = 7, kWidth = 99;
  std::vector<float> left, right;
  for (int i = 0; i < kRows * kWidth; ++i) left.push_back(std::sin(i)), right.push_back(i % 5);
  Matrix x(left, kWidth, device), y(right, kWidth, device), out(left, kWidth, device);

  const auto mixed = blend(x.tensor(), y.tensor(), 0.25).cast<ffi::Tensor>();  // it allocates
  softmax(mixed, -1, out.tensor());                                            // it writes `out`

  const std::vector<float> scores = Read(out.tensor());
  const auto weight = [&](int i) { return std::exp(0.75 * left[i] + 0.25 * right[i]); };
  for (int start = 0; start < kRows * kWidth; start += kWidth) {
    double total = 0;
    for (int i = start; i < start + kWidth; ++i) total += weight(i);
    for (int i = start; i < start + kWidth; ++i) {
      if (!(std::abs(scores[i] - weight(i) / total) < 1e-6))
        throw std::runtime_error("wrong score");
    }
  }
  std::cout << kRows << " x " << kWidth << " matches plain C++\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
