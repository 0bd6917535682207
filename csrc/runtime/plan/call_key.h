// Reads a call's arguments into the two forms that a plan runner works with.
#pragma once

#include <tff/framework.h>
#include <tvm/ffi/function.h>

#include "plan/program.h"

namespace tff {

using CallKey = SmallVector<int64_t, 64>;

// Splits a call into its key and its inputs. The key has what a plan is specialised on, such as
// dtypes, ranks and global settings. The inputs are the sizes, strides, offsets and numbers that a
// plan computes with.
void ReadCall(Framework& framework, ffi::PackedArgs arguments, CallKey& key, Registers& inputs);

// Appends a string's length and bytes to a key.
void ReadText(std::string_view text, CallKey& key);

}  // namespace tff
