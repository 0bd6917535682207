// Loads the bundle that `ship.py --package` wrote, and runs its AOTInductor package. No Python.
//
//   c++ -std=c++20 aoti.cc $(python -m torch_triton_ffi sdk sdk --with-torch) -o aoti
//   ./aoti FOLDER/ops.tff FOLDER/model.pt2 [cuda]
#include <ATen/ops/lerp.h>
#include <ATen/ops/randn.h>
#include <tff/bundle.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: aoti BUNDLE PACKAGE [cuda]");
  // First, because the package looks its ops up when it is loaded.
  for (const std::string& name : tff::LoadIntoTorch(argv[1]))
    std::cout << "registered " << name << "\n";
  torch::inductor::AOTIModelPackageLoader model(argv[2]);

  const at::Device device(argc > 3 ? argv[3] : "cpu");
  for (int64_t rows : {2, 37}) {
    const at::Tensor x = at::randn({rows, 100}, device), y = at::randn({rows, 100}, device);
    const at::Tensor scores = model.run({x, y}).at(0);
    if (!scores.allclose(at::lerp(x, y.mul(2), 0.25).softmax(-1), 1e-4, 1e-6)) {
      throw std::runtime_error("wrong scores");
    }
    std::cout << rows << " x 100 matches ATen\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
