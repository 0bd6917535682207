#pragma once

#include "kernel/variant.h"
#include "plan/call_key.h"

namespace tff {

// The recorded launches of a call that allocated nothing, for a bundle that is called without
// torch. A later call that differs only in its addresses repeats them. That skips the guards, the
// layouts and the choice of variants, which take most of a call's time.
class Replay {
 public:
  // The addresses of a call's tensors: the arguments, and then the outputs.
  using Addresses = SmallVector<uint64_t, 16>;

  // Splits a call into its addresses and a key that has everything else, including their alignment.
  // Returns false if the call cannot be replayed, because it has a list, an object or an empty
  // tensor.
  static bool Read(ffi::PackedArgs values, CallKey& key, Addresses& addresses);

  // `roots` gives, for each slot, the index in `addresses` of the tensor that it is a view of.
  Replay(std::span<const uint64_t> addresses, std::span<const int> roots)
      : addresses_(addresses.begin(), addresses.end()), roots_(roots.begin(), roots.end()) {}

  // Records a launch. `slots` gives each kernel argument's slot, which matters only for pointers.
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
    // A pointer is stored as its byte offset from its tensor's address.
    std::vector<KernelArgument> arguments;
    std::vector<Pointer> pointers;
  };

  std::vector<Launch> launches_;
  std::vector<uint64_t> addresses_;
  std::vector<int> roots_;
};

}  // namespace tff
