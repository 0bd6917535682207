// Runs a kernel's heuristics and hooks as a plan, ahead of a launch from a host function in C++.
// The Python half is torch_triton_ffi/cpp/wrappers.py.
#pragma once

#include "ffi/ffi_values.h"

#include <tff/detail/launch_request.h>

namespace tff {

// A launch's arguments, once the wrappers have added theirs.
using ChosenArguments = SmallVector<Meta::Item, 64>;

// Values by the name of a parameter or a launch option.
using NamedValues = std::vector<std::pair<std::string, ffi::Any>>;

// Runs the plan of `runner` for a launch, and fills `chosen`, or else says why it has not. A miss
// of any kind but kFailed has had no effect. Needs no GIL.
std::optional<Miss> RunWrapperPlan(const ffi::Function& runner, const LaunchRequest& request,
                                   ChosenArguments& chosen);

// Fills `chosen` from what the traced function returns: the address of a NamedValues from
// tff.torch.keep_choices, and then a number for each int in it. Those ints only hold the places.
void AddChoices(const LaunchRequest& request, std::span<const ffi::Any> results,
                ChosenArguments& chosen);

}  // namespace tff
