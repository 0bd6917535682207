// A plan as the runtime executes it: a Program of guards and size arithmetic, and a list of Steps.
#pragma once

#include <tff/detail/table.h>
#include <tff/framework.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <functional>
#include <memory>

#include "plan/program.h"
#include "ref.h"

namespace tff {

// A layout whose sizes and strides are in registers.
class LayoutTemplate {
 public:
  explicit LayoutTemplate(const Record& record)
      : dtype_(std::bit_cast<DLDataType>(Field<int32_t>(record, "dtype"))),
        device_(Field<DLDevice>(record, "device")),
        sizes_then_strides_(ListField<int>(record, "sizes")),
        rank_(sizes_then_strides_.size()) {
    for (int stride : ListField<int>(record, "strides")) sizes_then_strides_.push_back(stride);
  }

  // Calls `use` with the Layout that these registers give.
  template <typename Use>
  void With(const int64_t* registers, Use&& use) const {
    SmallVector<int64_t, 16> values;
    for (int index : sizes_then_strides_) values.push_back(registers[index]);
    use(Layout{dtype_, device_, values.span().first(rank_), values.span().subspan(rank_)});
  }

 private:
  DLDataType dtype_;
  DLDevice device_;
  std::vector<int> sizes_then_strides_;
  size_t rank_;
};

class LaunchStep;
class Replay;

// One action of a plan, such as an allocation or a launch. plan.cc makes each kind from its record.
using Step = std::function<void(Framework& framework, const int64_t* registers)>;

// The tuning keys for which the autotuners chose a plan's configs. Python adds to the set. See Note
// [Tuned plans] in torch_triton_ffi/plan/loaded.py.
struct KeySet : ffi::Object {
  Table<bool> keys;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.KeySet", KeySet, ffi::Object);
};

// What a host function does, for every call on which the program's guards hold. A plan is
// immutable. torch_triton_ffi/plan/assemble.py writes the record that it is built from.
class Plan {
 public:
  explicit Plan(const Record& record);

  int64_t id() const { return id_; }
  // False for a fall-back entry, which has guards but no steps: Python must run its calls.
  bool is_native() const { return is_native_; }

  // Whether the state outside the call, such as Python's globals, is as the plan assumes. This also
  // brings the program's variables up to date. A plan from a bundle assumes nothing.
  bool StateHolds() const { return !state_holds_.defined() || state_holds_().cast<bool>(); }
  // Whether the state and the guards hold, and the tuning key is known. `registers` starts with the
  // call's inputs, and this computes the rest.
  bool Serves(Registers& registers) const;
  // Whether each kernel from a bundle has a variant for these values. If not, `miss_reason` says
  // why, unless it is null.
  bool HasVariants(const int64_t* registers, std::string* miss_reason) const;
  // Executes the steps, with registers that Serves has computed.
  void Run(Framework& framework, const int64_t* registers) const;
  // Records the launches of a run that has just ended. The framework must still know the address of
  // every slot.
  void AddLaunchesTo(Replay& replay, Framework& framework, const int64_t* registers) const;

  const Program& program() const { return program_; }

 private:
  int64_t id_;
  bool is_native_;
  int slot_count_;
  ffi::Function state_holds_;
  Program program_;
  // The registers that decide the autotuners' choice, and the values of those registers for which
  // this plan has the right configs.
  std::vector<int> tuning_key_;
  ffi::Optional<Ref<KeySet>> tuned_for_;
  std::vector<Step> steps_;
  // The steps that are launches. HasVariants and AddLaunchesTo look only at these.
  std::vector<std::shared_ptr<const LaunchStep>> launches_;
};

}  // namespace tff
