// The C++ API for loading a bundle, the file that tff.save writes, in a program with no Python. See
// docs/guide/deployment.md. This header needs only C++17.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <string>
#include <vector>

namespace tff {

// Returns a module with one function for each op in the bundle, or for each op named in `only`.
// This does not need libtorch.
//
// A function takes the op's arguments and returns the op's results. To supply the outputs yourself,
// pass one tensor for each tensor result after the last argument. The function then writes to those
// tensors instead of returning new ones.
//
// A function runs on the stream set with TVMFFIEnvSetStream, and may be called from any thread.
// Failures throw tvm::ffi::Error.
[[gnu::visibility("default")]] tvm::ffi::Module LoadBundle(
    const std::string& path, const std::vector<std::string>& only = {});

// Registers the bundle's ops with torch's dispatcher for the rest of the process, and returns their
// names. The ops have no gradients. If this throws, no op has been registered. Link with
// -ltff_torch.
[[gnu::visibility("default")]] std::vector<std::string> LoadIntoTorch(const std::string& path);

}  // namespace tff
