#ifndef TFF_RUNTIME_BUNDLE_CHECK_H_
#define TFF_RUNTIME_BUNDLE_CHECK_H_

#include "bundle/bundle_file.h"

namespace tff {

// Throws unless every index and length in the manifest is within what it refers to. The rest of the
// runtime relies on that. What a kernel does with its arguments cannot be checked.
void CheckManifest(const Record& manifest, const BundleFile& file);

// The plans of a function's hidden ops come after its own.
inline constexpr const char* kRoles[] = {"plans", "forward_plans", "backward_plans"};

}  // namespace tff

#endif  // TFF_RUNTIME_BUNDLE_CHECK_H_
