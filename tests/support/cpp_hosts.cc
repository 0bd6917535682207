// Many host functions in one, chosen by the first argument, so that tests share one compile.
#include <tff/launch.h>
#include <tvm/ffi/tvm_ffi.h>

#include <map>
#include <stdexcept>
#include <thread>

namespace ffi = tvm::ffi;
using Arguments = ffi::Array<ffi::Any>;
using Keywords = ffi::Map<ffi::String, ffi::Any>;
using tff::Named;
using tff::Tensor;

void* StreamOf(DLDevice device) { return TVMFFIEnvGetStream(device.device_type, device.device_id); }

void Affine(tff::TensorView x, tff::TensorView out, double factor,
            ffi::Optional<Tensor> bias = {}) {
  TFF_KERNEL(affine_kernel)
      .Launch({tff::CeilDiv(x.numel(), 1024)}, x, bias, out, factor, x.numel(),
              Named("BLOCK", 1024));
}

Tensor Scaled(Tensor x, double factor, ffi::Optional<Tensor> bias) {
  const Tensor out = tff::EmptyLike(x);
  Affine(x, out, factor, bias);
  return out;
}

// Launches kernel `which` through its macro. With no extents, a grid function covers `count`.
ffi::Any ByMacro(int which, ffi::Any extents, Arguments args, Arguments names_and_values) {
  Keywords kwargs, seen;
  for (size_t i = 0; i < names_and_values.size(); i += 2) {
    kwargs.Set(names_and_values[i].cast<ffi::String>(), names_and_values[i + 1]);
  }
  const ffi::Any grid = extents != nullptr ? extents : ffi::Function::FromTyped([&](Keywords meta) {
    seen = {};
    for (const auto& [name, value] : meta) {
      seen.Set(name, value.as<Tensor>() ? ffi::Any("tensor") : value);
    }
    const int32_t programs = tff::CeilDiv(meta["count"].cast<int>(), meta["BLOCK"].cast<int>());
    return ffi::Tuple<int32_t, int32_t, int32_t>(programs, 1, 1);
  });
  const DLDevice device = args[0].cast<Tensor>().device();
  if (which == 0) AFFINE_KERNEL_STUB(grid, device.device_id, StreamOf(device), args, kwargs);
  if (which == 1) _TUNED_KERNEL_STUB(grid, device.device_id, StreamOf(device), args, kwargs);
  if (which == 2) GUESSED_KERNEL_STUB(grid, device.device_id, StreamOf(device), args, kwargs);
  return seen;
}

void Accumulate(Tensor x, Tensor total, ffi::String mode, ffi::Optional<int64_t> stream) {
  const auto grid = [](const tff::Meta& meta) {
    return tff::GridSize{tff::CeilDiv(meta.Get("count"), meta.Get("BLOCK"))};
  };
  const tff::TritonKernel kernel = TFF_KERNEL(_tuned_kernel);
  (stream.has_value() ? kernel.On(reinterpret_cast<void*>(stream.value())) : kernel)
      .Launch(grid, x, total, x.numel(), Named("MODE", mode));
}

void Throw(int kind) {
  if (kind == 0) TVM_FFI_THROW(ValueError) << "größe";
  if (kind == 1) throw std::out_of_range("größe");
  if (kind == 2) throw std::logic_error("größe");
  throw kind;
}

void Host(ffi::PackedArgs args, ffi::Any* result) {
  static const std::map<std::string, ffi::Function> hosts{
      {"scaled", ffi::Function::FromTyped(Scaled)},
      {"scale into", ffi::Function::FromTyped([](Tensor x, Tensor out) { Affine(x, out, 2); })},
      {"two", ffi::Function::FromTyped([](Tensor x) {
         return ffi::Tuple<Tensor, Tensor>(Scaled(x, 2, {}), Scaled(x, 3, {}));
       })},
      {"on a thread", ffi::Function::FromTyped([](Tensor x, Tensor out) {
         std::thread([&] { Affine(x, out, 2); }).join();
       })},
      {"by macro", ffi::Function::FromTyped(ByMacro)},
      {"accumulate", ffi::Function::FromTyped(Accumulate)},
      {"echo", ffi::Function::FromTyped([](ffi::Any value) { return value; })},
      {"view", ffi::Function::FromTyped(
                   [](Tensor x) { return x.as_strided(ffi::Shape{2}, ffi::Shape{1}, 1); })},
      {"stream",
       ffi::Function::FromTyped([] { return reinterpret_cast<int64_t>(StreamOf({kDLCUDA, 0})); })},
      {"failing", ffi::Function::FromTyped([](Tensor like, bool as_view) {
         const Tensor out = Scaled(like, 2, {});
         const auto launch = [](const auto& x) {
           TFF_KERNEL(affine_kernel).Launch({1}, x, nullptr, x, 1.0, 1, 5);
         };
         as_view ? launch(tff::TensorView(out)) : launch(out);
       })},
      {"throw", ffi::Function::FromTyped(Throw)},
  };
  hosts.at(args[0].cast<std::string>()).CallPacked(args.Slice(1), result);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def_packed(_HOST_NAME, Host).def("tests.throw", Throw);
}
