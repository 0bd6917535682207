#include "framework/ambient_modes.h"

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace at::autocast {
// From ATen/autocast_mode.h, which includes every operator's header.
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}  // namespace at::autocast

namespace tff {

int64_t AmbientState() {
  const at::Context& context = at::globalContext();
  const c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  int64_t state = 0;
  const auto append = [&](auto value, int bits) {
    state = state << bits | static_cast<int64_t>(value);
  };
  append(c10::GradMode::is_enabled(), 1);
  append(c10::InferenceMode::is_enabled(), 1);
  append(c10::get_default_dtype_as_scalartype(), 8);
  append(excluded.has(c10::DispatchKey::AutocastCUDA), 1);
  append(excluded.has(c10::DispatchKey::AutocastCPU), 1);
  append(at::autocast::get_autocast_dtype(c10::kCUDA), 8);
  append(at::autocast::get_autocast_dtype(c10::kCPU), 8);
  append(context.deterministicAlgorithms(), 1);
  append(context.deterministicAlgorithmsWarnOnly(), 1);
  append(context.deterministicFillUninitializedMemory(), 1);
  append(context.allowFP16AccumulationCuBLAS(), 1);
  const auto matmul = context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  append(matmul, 3);
  append(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV), 3);
  // Only this tells the matmul precision "high" from "medium". Each lookup is a few hash probes.
  append(matmul == at::Float32Precision::TF32 &&
             context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) ==
                 at::Float32Precision::BF16,
         1);
  return state;
}

Modes AmbientModes() {
  const at::Context& context = at::globalContext();
  const auto on = [](bool is_on) { return is_on ? "on" : "off"; };
  const auto name = [](at::ScalarType dtype) {
    return std::string(c10::getDtypeNames(dtype).first);
  };
  const auto autocast = [&](c10::DispatchKey key, c10::DeviceType device) -> std::string {
    if (c10::impl::tls_is_dispatch_key_excluded(key)) return "off";
    return name(at::autocast::get_autocast_dtype(device));
  };
  using Backend = at::Float32Backend;
  using Precision = at::Float32Precision;
  const Precision matmul = context.float32Precision(Backend::CUDA, at::Float32Op::MATMUL);
  const Precision cpu_matmul = context.float32Precision(Backend::MKLDNN, at::Float32Op::MATMUL);
  const Precision convolution = context.float32Precision(Backend::CUDA, at::Float32Op::CONV);
  return {{"grad mode", on(c10::GradMode::is_enabled())},
          {"inference mode", on(c10::InferenceMode::is_enabled())},
          {"the default dtype", name(c10::get_default_dtype_as_scalartype())},
          {"CUDA autocast", autocast(c10::DispatchKey::AutocastCUDA, c10::kCUDA)},
          {"CPU autocast", autocast(c10::DispatchKey::AutocastCPU, c10::kCPU)},
          {"determinism", !context.deterministicAlgorithms()          ? "off"
                          : context.deterministicAlgorithmsWarnOnly() ? "warn only"
                                                                      : "on"},
          {"the filling of new memory", on(context.deterministicFillUninitializedMemory())},
          {"float16 accumulation", on(context.allowFP16AccumulationCuBLAS())},
          {"matmul precision", matmul != Precision::TF32       ? "highest"
                               : cpu_matmul == Precision::BF16 ? "medium"
                                                               : "high"},
          {"TF32 convolution", on(convolution == Precision::TF32)}};
}

}  // namespace tff
