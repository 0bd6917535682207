// The contract between a plan runner and the framework that calls it.
//
// A plan runner holds the plans of one host function. It knows neither PyTorch nor Python, so it
// borrows tensors, an allocator and a stream from a Framework. There are two of those:
// TorchFramework, and StandaloneFramework for programs that have no torch.
//
// A plan runner is a tvm::ffi::Function called as `runner(framework, arguments...)`. `framework` is
// a tff::Framework* passed as an opaque pointer. Each argument is None, a bool, an int, a float, a
// string, a DLDataType, a DLDevice, a Token or a DLTensor*. A DLTensor has strides, its `data` is
// the start of its storage, and its `byte_offset` leads to its first element. Arguments that are
// the same tensor pass the same DLTensor*. A GPU with no index means the GPU of the call.
//
// Ownership: the framework owns every tensor, in numbered slots. The tensor arguments fill the
// first slots, in order. Pointers and spans passed to a method are valid until it returns.
// Threading: a framework serves one call on one thread. A plan runner serves any number at once.
// Failure: any method may throw. The exception reaches the plan runner's caller unchanged, and the
// framework frees whatever its slots still hold.
#pragma once

#include <dlpack/dlpack.h>
#include <tvm/ffi/any.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tff {

// Everything about a tensor except where its data is. Strides count elements.
struct Layout {
  DLDataType dtype;
  DLDevice device;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

// An argument that is only ever compared: the address of an object, or the number of an enum.
inline void* Token(int64_t word) { return reinterpret_cast<void*>(word); }

// A list is passed as a ListToken of its size, followed by its items.
inline constexpr int64_t kListTag = int64_t{1} << 56;
inline void* ListToken(size_t size) { return Token(kListTag | static_cast<int64_t>(size)); }

// A framework's global settings by name, such as the default dtype.
using Modes = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::String>;

inline constexpr int64_t kNoEntry = -1;

// Why no plan ran a call. torch_triton_ffi/_native/miss.py mirrors this and describes each field.
struct Miss {
  enum Kind { kNoEntryMatches, kFallback, kLookedUp, kUnsupported, kFailed, kNotTried, kDiverted };

  Kind kind;
  std::string text = {};
  int64_t entry_id = kNoEntry;
  std::vector<int64_t> key = {};
  std::vector<int64_t> registers = {};
  std::string error_kind = {};
};

// Calls `body` on ranges that cover [0, count), on as many threads as leave each about `grain` or
// more, and returns when all are done. `body` does not throw.
using ParallelFor = void (*)(int64_t count, int64_t grain,
                             void (*body)(int64_t begin, int64_t end, void* context),
                             void* context);

// The part of a framework that one kernel launch uses.
class LaunchServices {
 public:
  // The CUstream on which work for `device` is queued, or null for the CPU.
  virtual void* Stream(DLDevice device) = 0;
  // The threads for CPU kernels. If this is null, they run on the calling thread.
  virtual ParallelFor ThreadPool() = 0;
  // Puts a new, uninitialised tensor in `slot`.
  virtual void Allocate(int slot, const Layout& layout) = 0;
  // The address of the first element of the tensor in `slot`. It is null for an empty tensor.
  virtual void* Data(int slot) = 0;
  // Empties `slot`. The memory stays valid for the work that is already queued on the stream.
  virtual void Release(int slot) = 0;
  // If the tensor in `released` has this layout and only kernels have seen it, moves it to `slot`
  // and returns true. That takes the place of releasing the one slot and allocating the other.
  virtual bool Reuse(int /*slot*/, int /*released*/, const Layout&) { return false; }
  // False while kernels must be launched one by one, as they must for a profiler to attribute them.
  virtual bool AllowsGraphs() { return true; }

 protected:
  ~LaunchServices() = default;
};

class Framework;

// The part of a framework that capturing its library calls in a CUDA graph uses. See Note
// [Segments] in runtime/capture/segment.h.
class CaptureServices {
 public:
  // The layout of the tensor in `slot`, which is valid until that slot changes, or nothing.
  virtual std::optional<Layout> LayoutOf(int slot) = 0;
  // Returns a function that says whether the memory of the tensor in `slot` is still allocated.
  virtual std::function<bool()> WatchMemory(int slot) = 0;
  // A hash of the global settings by which the libraries choose their kernels.
  virtual int64_t LibrarySettings() = 0;
  // Calls `capture` with a second framework, whose slots start as copies of this one's. It has a
  // stream of its own, and allocates from the arena that belongs to the stream with this ID.
  // Returns an object that keeps the arena's memory reserved, or None if the capture must not be
  // used.
  virtual tvm::ffi::Any InArena(int64_t stream_id, bool uses_cublas,
                                const std::function<void(Framework&)>& capture) = 0;

 protected:
  ~CaptureServices() = default;
};

// Everything that one call of a plan runner needs from its caller.
class Framework : public LaunchServices {
 public:
  // The words that decide which plan is right, besides the arguments. They stand for the
  // framework's global settings, and have a meaning in this process only.
  virtual std::span<const int64_t> Context() = 0;
  // The same settings by name, which is how a precompiled plan records them.
  virtual Modes NamedModes() = 0;
  // The device on which the call's kernels run.
  virtual DLDevice Device() = 0;
  // If this is true, the plan runner reports the call's cache entry as a Miss and runs nothing.
  virtual bool OnlyLooksUp() = 0;
  // Called in place of running a plan. The plan runner has had no side effect.
  virtual void Decline(Miss miss) = 0;

  // Null if this call's library calls cannot be captured.
  virtual CaptureServices* Capturing() { return nullptr; }

  // Called before the first step, with the number of slots that the plan uses.
  virtual void ReserveSlots(int count) = 0;
  // Puts a view of the tensor in `base` into `slot`. `byte_offset` counts from the first element
  // of that tensor, whose dtype may differ from the view's.
  virtual void View(int slot, int base, const Layout& layout, int64_t byte_offset) = 0;
  // As View, for a result that autograd must know to be a view of `base`.
  virtual void TrackedView(int slot, int base, const Layout& layout, int64_t byte_offset) = 0;
  // Tells autograd that the plan writes the argument in `slot`.
  virtual void MarkWritten(int slot) = 0;
  // Gives the tensor that an op has left in `slot` the strides that later steps assume, by
  // copying it if need be. It throws if the sizes, dtype or device differ.
  virtual void Conform(int slot, const Layout& layout) = 0;

  // These two mark a range for the framework's profiler, if it has one. Ranges nest.
  virtual void EnterRange(const std::string& /*name*/) {}
  virtual void ExitRange() {}

  // These two append a value to the call's results.
  virtual void ReturnTensor(int slot) = 0;
  virtual void ReturnScalar(tvm::ffi::AnyView value) = 0;
  // Turns the last `count` returned values into one list.
  virtual void GroupReturned(int count) = 0;

 protected:
  ~Framework() = default;
};

}  // namespace tff
