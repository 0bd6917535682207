// Tensors that a host function uses although they are not its arguments, such as a module's
// weights. See torch_triton_ffi/trace/outside_tensors.py.
#include "python/python_call.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include "framework/torch_framework.h"

namespace at::autocast {
// From ATen/autocast_mode.h, which includes every operator's header.
TORCH_API bool is_autocast_cache_enabled();
}  // namespace at::autocast

namespace tff {
namespace {

// Makes the function for a plan's call step that puts each of `tensors` in a slot. The operands are
// the framework and then the slots. The plan's Python form keeps the tensors alive.
py::object LoadTensors(py::list tensors) {
  const auto items = ItemsOf(tensors.ptr());
  // These are Python objects, because `torch.utils.swap_tensors` gives one another TensorImpl.
  const std::vector<PyObject*> objects(items.begin(), items.end());
  return ThroughTvmFfi(ffi::Function::FromPacked([objects](ffi::PackedArgs operands, ffi::Any*) {
    TorchFramework& framework = TorchFramework::From(operands[0]);
    for (size_t i = 0; i < objects.size(); ++i) {
      framework.Escape(operands[i + 1].cast<int>()) = THPVariable_Unpack(objects[i]);
    }
  }));
}

// The settings that decide which nodes autograd makes for a function, and what those save.
int64_t AutogradSettings(py::handle /*holder*/) {
  return HashOfLibrarySettings() << 3 | at::SavedTensorDefaultHooks::get_hooks().has_value() << 2 |
         torch::autograd::AnomalyMode::is_enabled() << 1 |
         at::autocast::is_autocast_cache_enabled();
}

}  // namespace

bool IsCastOnce(const at::Tensor& tensor) {
  return tensor.requires_grad() && tensor.is_leaf() && !tensor.is_view();
}

TensorMetadata MetadataOf(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  TensorMetadata words{static_cast<int64_t>(impl.key_set().raw_repr()),
                       static_cast<int64_t>(tensor.scalar_type()), tensor.device().index(),
                       tensor.requires_grad() | IsCastOnce(tensor) << 1 | HasTangent(tensor) << 2 |
                           IsPlain(impl) << 3};
  if (tensor.is_nested()) return words;
  words.append(tensor.sizes().begin(), tensor.sizes().end());
  if (tensor.layout() != at::kStrided) return words;
  words.append(tensor.strides().begin(), tensor.strides().end());
  words.push_back(tensor.storage_offset());
  return words;
}

void DefineOutsideTensorFunctions(py::module_& module) {
  module.def("load_tensors", LoadTensors);
  module.def("autograd_settings", AutogradSettings);
}

}  // namespace tff
