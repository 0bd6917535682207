#ifndef TFF_TORCH_AMBIENT_MODES_H_
#define TFF_TORCH_AMBIENT_MODES_H_

#include <tff/framework.h>

namespace tff {

// Every mode of torch's that a host function can branch on, or that changes what its calls do.
int64_t AmbientState();

// AmbientState in words. Bundles store them, so none may change its spelling or its meaning.
Modes AmbientModes();

}  // namespace tff

#endif  // TFF_TORCH_AMBIENT_MODES_H_
