#ifndef TFF_RUNTIME_CALL_KEY_H_
#define TFF_RUNTIME_CALL_KEY_H_

#include <tff/host.h>
#include <tvm/ffi/function.h>

#include "program.h"

namespace tff {

using CallKey = SmallVector<int64_t, 64>;

// Splits a call into what a plan is made for (the key) and what it computes with (the inputs).
void ReadCall(Host& host, ffi::PackedArgs arguments, CallKey& key, Registers& inputs);

void ReadText(std::string_view text, CallKey& key);

}  // namespace tff

#endif  // TFF_RUNTIME_CALL_KEY_H_
