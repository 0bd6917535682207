#ifndef TFF_RUNTIME_REPLAY_H_
#define TFF_RUNTIME_REPLAY_H_

#include <tff/framework.h>

#include <vector>

#include "kernel/variant.h"
#include "plan/call_key.h"

namespace tff {

// The launches of a call that allocated nothing, ready for a call that differs only in addresses.
// That skips the guards, the layouts and the choice of variants, which are most of our time.
class Replay {
 public:
  // Of the call's tensors: the arguments, and then the outputs.
  using Addresses = SmallVector<uint64_t, 16>;

  // Gives all that a call says but its addresses, of which only the alignment counts. False if it
  // has a list or an object.
  static bool Read(ffi::PackedArgs values, CallKey& key, Addresses& addresses);

  // `roots` has the tensor that each slot is a view of.
  Replay(std::span<const uint64_t> addresses, std::span<const int> roots)
      : addresses_(addresses.begin(), addresses.end()), roots_(roots.begin(), roots.end()) {}

  // `slots` has one for each argument, which counts only for a pointer.
  void Add(const Variant& variant, const KernelCall& call, std::span<const int> slots);
  void Run(LaunchServices& framework, std::span<const uint64_t> addresses) const;

 private:
  struct Pointer {
    size_t argument;
    int tensor;
  };
  struct Launch {
    const Variant* variant;
    Grid grid;
    // A pointer has its distance from its tensor's address.
    std::vector<KernelArgument> arguments;
    std::vector<Pointer> pointers;
  };

  std::vector<Launch> launches_;
  std::vector<uint64_t> addresses_;
  std::vector<int> roots_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_REPLAY_H_
