// The contract between a launcher and the framework that calls it.
//
// A launcher is a tvm::ffi::Function called as `launcher(host, arguments...)`. `host` is a
// tff::Host* passed as an opaque pointer. Each argument is None, a bool, an int, a float, a string,
// a DLDataType, a DLDevice, a Token or a DLTensor* that has strides, whose `data` is the start of
// its storage and whose `byte_offset` leads to its first element. Arguments that are the same
// tensor pass the same DLTensor*. A GPU with no index is the call's own.
//
// Ownership: the host owns every tensor, in numbered slots. The tensor arguments fill the first
// slots, in order. Pointers and spans passed to a method are valid until it returns.
// Threading: a host serves one call on one thread. A launcher serves any number at once.
// Failure: any method may throw. The exception reaches the launcher's caller unchanged, and the
// host frees whatever its slots still hold.
#ifndef TFF_FRAMEWORK_H_
#define TFF_FRAMEWORK_H_

#include <dlpack/dlpack.h>
#include <tvm/ffi/any.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <cstdint>
#include <span>
#include <string>

namespace tff {

struct Layout {
  DLDataType dtype;
  DLDevice device;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

// An argument that is only ever compared: the address of an object, or the number of an enum.
inline void* Token(int64_t word) { return reinterpret_cast<void*>(word); }

// A list is this Token, and then its items.
inline constexpr int64_t kListTag = int64_t{1} << 56;
inline void* ListToken(size_t size) { return Token(kListTag | static_cast<int64_t>(size)); }

using Modes = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::String>;

inline constexpr int64_t kNoPlan = -1;

// Why a launcher did not run a call. It has had no side effect.
struct Miss {
  // What a plan for this call must be installed under.
  std::span<const int64_t> key;
  // The sizes, strides, offsets and scalars that a plan's expressions read.
  std::span<const int64_t> inputs;
  // The plan whose guards hold, if it leaves the call to the host or the host only asked.
  int64_t plan_id;
  // What the launcher's stock lacks, if it has one.
  std::string why;
};

// Calls `body` on ranges that cover [0, count), on as many threads as leave each about `grain` or
// more, and returns when all are done. `body` does not throw.
using ParallelFor = void (*)(int64_t count, int64_t grain,
                             void (*body)(int64_t begin, int64_t end, void* context),
                             void* context);

// The part of a host that one launch uses.
class LaunchServices {
 public:
  virtual void* Stream(DLDevice device) = 0;
  // For CPU kernels. Null runs them on the calling thread.
  virtual ParallelFor ThreadPool() = 0;
  virtual void Allocate(int slot, const Layout& layout) = 0;
  virtual void* Data(int slot) = 0;
  virtual void Release(int slot) = 0;

 protected:
  ~LaunchServices() = default;
};

class Framework : public LaunchServices {
 public:
  // Whatever besides the arguments decides which plan is right, such as the host's global modes.
  virtual std::span<const int64_t> Context() = 0;
  // The same in words that outlive the process. A plan's other modes are taken to hold.
  virtual Modes NamedModes() = 0;
  // Where the call's kernels run.
  virtual DLDevice Device() = 0;
  // True to learn, through Decline, which plan serves the call without running it.
  virtual bool OnlyAsking() = 0;
  virtual void Decline(const Miss& miss) = 0;

  virtual void ReserveSlots(int count) = 0;
  // `byte_offset` counts from the first element of `base`, whose dtype may be another.
  virtual void View(int slot, int base, const Layout& layout, int64_t byte_offset) = 0;
  // As View, for a result that the host's caller must know to be a view of `base`.
  virtual void TrackedView(int slot, int base, const Layout& layout, int64_t byte_offset) = 0;
  // Tells the host's caller that an argument has been written.
  virtual void MarkWritten(int slot) = 0;
  // Gives a tensor that a call produced the strides that later steps assume.
  virtual void Conform(int slot, const Layout& layout) = 0;

  virtual void ReturnTensor(int slot) = 0;
  virtual void ReturnScalar(tvm::ffi::AnyView value) = 0;
  // Turns the last `count` returned values into one list.
  virtual void GroupReturned(int count) = 0;

 protected:
  ~Framework() = default;
};

}  // namespace tff

#endif  // TFF_HOST_H_
