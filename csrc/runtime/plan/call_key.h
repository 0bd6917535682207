#ifndef TFF_RUNTIME_CALL_KEY_H_
#define TFF_RUNTIME_CALL_KEY_H_

#include <tff/framework.h>
#include <tvm/ffi/function.h>

#include "plan/program.h"

namespace tff {

using CallKey = SmallVector<int64_t, 64>;

// Splits a call into what a plan is made for (the key) and what it computes with (the inputs).
void ReadCall(Framework& framework, ffi::PackedArgs arguments, CallKey& key, Registers& inputs);

void ReadText(std::string_view text, CallKey& key);

}  // namespace tff

#endif  // TFF_RUNTIME_CALL_KEY_H_
