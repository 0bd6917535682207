#include "ffi/ffi_call.h"

#include <c10/util/ScopeExit.h>
#include <cxxabi.h>
#include <tff/detail/table.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/reflection/registry.h>

#include <mutex>

namespace tff {
namespace {

// The GPU that the innermost call on this thread has made current, and the stream it set for that.
struct Place {
  std::optional<c10::Device> device;
  void* stream = nullptr;
};
thread_local Place call_place;

ffi::Tensor NewSharedTensor(DLTensor* prototype) {
  const at::IntArrayRef sizes(prototype->shape, prototype->ndim);
  const c10::DimVector strides = c10::contiguous_strides(sizes);
  return ToFfi(NewTensor({prototype->dtype, prototype->device, sizes, strides}, call_place.device));
}

int AllocateForDlPack(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                      void (*set_error)(void*, const char*, const char*)) {
  try {
    *out = NewSharedTensor(prototype).ToDLPackVersioned();
    return 0;
  } catch (const c10::Error& error) {
    set_error(context, "RuntimeError", error.what_without_backtrace());
  } catch (const std::exception& error) {
    set_error(context, "RuntimeError", error.what());
  }
  return -1;
}

bool IsCudaInitialized() {
  py::gil_scoped_acquire gil;
  return py::module_::import("torch.cuda").attr("is_initialized")().cast<bool>();
}

[[noreturn]] void RaiseInPython(const std::string& kind, std::string_view name,
                                std::string_view message) {
  py::gil_scoped_acquire gil;
  // A class given to tvm_ffi.register_error comes first, as it does in a call from Python.
  const py::object registered = py::module_::import("tvm_ffi.core").attr("ERROR_NAME_TO_TYPE");
  py::object type = registered.attr("get")(
      kind, py::getattr(py::module_::import("builtins"), kind.c_str(), py::none()));
  if (!PyExceptionClass_Check(type.ptr())) type = py::handle(PyExc_RuntimeError).cast<py::object>();
  const std::string text = std::string(name).append(": ").append(message);
  PyErr_SetObject(type.ptr(),
                  Steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")).ptr());
  throw py::error_already_set();
}

// The "borrowers": functions whose parameter types cannot keep a tensor after the call (see
// kOnlyBorrows in launch.h). Like their libraries, they are never freed.
Table<ffi::Function>& borrowers = *new Table<ffi::Function>;

void NoteBorrower(ffi::Function function) {
  const int64_t key[] = {AddressOf(function.get())};
  borrowers.Insert(key, function);
}

// Returns three functions. The first calls the function that `load()` returns, which it loads on
// first use. The second counts those calls. The third says whether the function is known to be a
// borrower.
ffi::Array<ffi::Function> LoadOnFirstUse(ffi::Function load) {
  struct State {
    std::atomic<bool> is_loaded = false, borrows = false;
    std::once_flag once;
    ffi::Function function;
    std::atomic<int64_t> calls = 0;
  };
  const auto state = std::make_shared<State>();
  const auto call = [state, load](ffi::PackedArgs arguments, ffi::Any* result) {
    if (!state->is_loaded) {
      const auto loaded = load().cast<ffi::Function>();  // under no lock, as it takes the GIL
      std::call_once(state->once, [&] { state->function = loaded; });
      const int64_t key[] = {AddressOf(loaded.get())};
      state->borrows = borrowers.Find(key) != nullptr;
      state->is_loaded = true;
    }
    state->calls.fetch_add(1, std::memory_order_relaxed);
    state->function.CallPacked(arguments, result);
  };
  return {ffi::Function::FromPacked(call),
          ffi::Function::FromTyped([state] { return state->calls.load(); }),
          ffi::Function::FromTyped([state] { return state->borrows.load(); })};
}

}  // namespace

ffi::Any FfiCall::Share(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  NoteDevice(tensor.device());
  return ToFfi(tensor);
}

void FfiCall::AddBorrowed(const at::Tensor& tensor) {
  if (!tensor.defined() || borrowed_count_ == std::size(borrowed_)) return Add(Share(tensor));
  borrowed_[borrowed_count_] = Describe(tensor);
  arguments_.push_back(&borrowed_[borrowed_count_++]);
  NoteDevice(tensor.device());
}

ffi::Any FfiCall::Share(c10::Device device) {
  if (device.is_cuda() && !device.has_index()) device = CudaGuards().getDevice();
  NoteDevice(device);
  return ToDlDevice(device);
}

ffi::Any FfiCall::Run(const ffi::Function& function, std::string_view name) {
  c10::OptionalDeviceGuard guard;
  if (!names_device_ && IsCudaInitialized()) {
    device_ = CudaGuards().getDevice();
  }
  void *stream = nullptr, *outer_stream = nullptr;
  if (device_) {
    if (*device_ != CudaGuards().getDevice()) guard.reset_device(*device_);
    stream = TorchStream(ToDlDevice(*device_));
    TVMFFIEnvSetStream(kDLCUDA, device_->index(), stream, &outer_stream);
  }
  DLPackManagedTensorAllocator outer_allocator = nullptr;
  TVMFFIEnvSetDLPackManagedTensorAllocator(AllocateForDlPack, 0, &outer_allocator);
  Place& place = call_place;
  const auto restore = c10::make_scope_exit([&, outer = std::exchange(place, {device_, stream})] {
    place = outer;
    TVMFFIEnvSetDLPackManagedTensorAllocator(outer_allocator, 0, nullptr);
    if (device_) TVMFFIEnvSetStream(kDLCUDA, device_->index(), outer_stream, nullptr);
  });
  ffi::Any result;
  try {
    function.CallPacked(arguments_.data(), static_cast<int32_t>(arguments_.size()), &result);
  } catch (...) {
    RethrowForPython(name);
  }
  return result;
}

void* CurrentStream(DLDevice device) {
  // The function may have switched streams through either TVM-FFI or torch.
  if (call_place.device == ToTorchDevice(device)) {
    void* const stream = TVMFFIEnvGetStream(kDLCUDA, device.device_id);
    if (stream != call_place.stream) return stream;
  }
  return TorchStream(device);
}

void RethrowForPython(std::string_view name) {
  try {
    throw;
  } catch (const ffi::Error& error) {
    RaiseInPython(error.kind(), name, error.message());
  } catch (const c10::Error&) {
    throw;
  } catch (const py::error_already_set&) {
    throw;
  } catch (const python_error&) {
    throw;
  } catch (const std::invalid_argument& error) {
    RaiseInPython("ValueError", name, error.what());
  } catch (const std::out_of_range& error) {
    RaiseInPython("IndexError", name, error.what());
  } catch (const std::bad_alloc& error) {
    RaiseInPython("MemoryError", name, error.what());
  } catch (const std::exception& error) {
    RaiseInPython("RuntimeError", name, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    RaiseInPython("RuntimeError", name, "its C++ threw something that is no std::exception.");
  }
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("tff.torch.allocate", NewSharedTensor)
      .def("tff.torch.note_borrower", NoteBorrower)
      .def("tff.torch.load_on_first_use", LoadOnFirstUse);
}

}  // namespace tff
