#ifndef TFF_RUNTIME_PRECOMPILED_H_
#define TFF_RUNTIME_PRECOMPILED_H_

#include <tff/detail/table.h>

#include <functional>
#include <optional>

#include "plan/call_key.h"
#include "plan/pattern.h"
#include "plan/plan.h"

namespace tff {

// A plan that was made ahead of any call, and so has a Pattern where others have a key.
class PrecompiledPlan : public ffi::Object {
 public:
  // Gives the plan's record for a device, if it runs there.
  using Link = std::function<std::optional<Record>(DLDevice)>;

  PrecompiledPlan(const Record& description, Link link);

  const Record& description() const { return description_; }
  const Pattern& pattern() const { return pattern_; }
  // Null if it does not run there.
  const Plan* On(DLDevice device);

  // From the call's tuning key to the nearest that the plan's configs were tuned for.
  double Distance(const int64_t* registers) const;
  // Why a call that fits the pattern is not served, and how far it got.
  std::pair<std::string, size_t> MissReason(const Plan& plan, Registers& registers) const;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.PrecompiledPlan", PrecompiledPlan, ffi::Object);

 private:
  double Magnitude(size_t part, int64_t bits) const;

  Record description_;
  Pattern pattern_;
  Link link_;
  Table<std::optional<Plan>, 2> by_device_;

  std::vector<int64_t> tuning_key_;
  std::vector<bool> is_float_;
  Table<bool, 32> tuned_for_;
  // Of each part of each of those keys. There are none if no other key may take its configs.
  std::vector<double> magnitudes_;
};

class PrecompiledPlanRef : public ffi::ObjectRef {
 public:
  explicit PrecompiledPlanRef(ffi::ObjectPtr<PrecompiledPlan> plan) : ObjectRef(std::move(plan)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(PrecompiledPlanRef, ffi::ObjectRef,
                                                PrecompiledPlan);
};

// The stocked plans of one function. Its choice depends on the call alone, and on no earlier one.
class PrecompiledPlans {
 public:
  struct Match {
    const PrecompiledPlan* candidate;
    const Plan* plan;
  };

  explicit PrecompiledPlans(const ffi::Array<PrecompiledPlanRef>& plans)
      : plans_(plans.begin(), plans.end()) {}

  // Leaves the chosen plan's values in `registers`. Null if none serves the call.
  const Match* Choose(Framework& framework, ffi::PackedArgs arguments, const CallKey& key,
                      Registers& registers);
  // For a call that it does not serve.
  std::string Explain(Framework& framework, ffi::PackedArgs arguments, Registers& registers) const;

 private:
  const std::vector<Match>* FindMatches(Framework& framework, ffi::PackedArgs arguments,
                                        const CallKey& key);

  std::vector<PrecompiledPlanRef> plans_;
  Table<std::vector<Match>> by_key_;
  std::atomic<int> keys_without_match_ = 0;
};

}  // namespace tff

#endif  // TFF_RUNTIME_STOCK_H_
