#pragma once

#include <tff/framework.h>

namespace tff {

// Packs into one word every global setting of torch's that a host function can branch on, or that
// changes what its torch calls do. The word is part of each call's key.
int64_t AmbientState();

// The same settings by name. Bundles store these names and values, so never change their spelling
// or their meaning.
Modes AmbientModes();

}  // namespace tff
