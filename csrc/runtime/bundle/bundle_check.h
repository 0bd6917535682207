// Validates a bundle's manifest before any of it is used.
#pragma once

#include "bundle/bundle_file.h"

namespace tff {

// Throws unless every index and length in the manifest is in range. The rest of the runtime relies
// on this check, and does not repeat it. What a kernel does with its arguments cannot be checked.
void CheckManifest(const Record& manifest, const BundleFile& file);

// The fields in which a function lists its plans: for calls that need no gradient, for the forward
// of calls that do, and for their backward.
inline constexpr const char* kRoles[] = {"plans", "forward_plans", "backward_plans"};

}  // namespace tff
