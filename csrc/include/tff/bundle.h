// Loads what tff.save wrote, with no Python. See docs/guide/deployment.md. It is C++17.
#ifndef TFF_BUNDLE_H_
#define TFF_BUNDLE_H_

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <string>
#include <vector>

namespace tff {

// A module with a function for each op, or for each that `only` names. It needs no libtorch.
//
// A function takes the op's arguments, and gives its results. If a tensor for each tensor result
// follows the last argument, it writes those and gives none. It runs on the stream that
// TVMFFIEnvSetStream has set, and may be called from any thread. Failures throw tvm::ffi::Error.
[[gnu::visibility("default")]] tvm::ffi::Module LoadBundle(
    const std::string& path, const std::vector<std::string>& only = {});

// Registers the ops with torch's dispatcher for the rest of the process, and gives their names.
// They have no gradients. If it throws, it has registered nothing. Link with -ltff_torch.
[[gnu::visibility("default")]] std::vector<std::string> LoadIntoTorch(const std::string& path);

}  // namespace tff

#endif  // TFF_BUNDLE_H_
