// Plans from tff.precompile or from a bundle, and the choice among them for a call.
#pragma once

#include <optional>

#include "plan/call_key.h"
#include "plan/pattern.h"
#include "plan/plan.h"

namespace tff {

// A plan that was made ahead of any call. A Pattern says which calls it is for, in place of a key.
class PrecompiledPlan : public ffi::Object {
 public:
  // Returns the plan's record for a device, or nothing if the plan cannot run on that device.
  using Link = std::function<std::optional<Record>(DLDevice)>;

  PrecompiledPlan(const Record& description, Link link);

  const Record& description() const { return description_; }
  const Pattern& pattern() const { return pattern_; }
  // Returns the plan for a device, linking it on first use, or null if it cannot run there.
  const Plan* On(DLDevice device);

  // How far the call's tuning key is from the nearest key that the plan's configs were tuned for.
  // It is 0 for one of those keys, and infinite if the configs may not be used for the call.
  double Distance(const int64_t* registers) const;
  // Says why a call that matches the pattern is not served, and how many guards it passed.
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
  // The Magnitude of each part of each tuned key. It is empty if the configs serve no other key.
  std::vector<double> magnitudes_;
};

// The precompiled plans of one function. The choice among them depends only on the call, and never
// on earlier calls.
class PrecompiledPlans {
 public:
  struct Match {
    const PrecompiledPlan* candidate;
    const Plan* plan;
  };

  explicit PrecompiledPlans(const ffi::Array<Ref<PrecompiledPlan>>& plans)
      : plans_(plans.begin(), plans.end()) {}

  // Returns the plan that serves the call with the nearest tuning key, or null if none serves it.
  // That plan's values are left in `registers`.
  const Match* Choose(Framework& framework, ffi::PackedArgs arguments, const CallKey& key,
                      Registers& registers);
  // Says how a call that no plan serves differs from the closest plan.
  std::string Explain(Framework& framework, ffi::PackedArgs arguments, Registers& registers) const;

 private:
  // Finds the plans whose patterns match the call, and caches them under its key.
  const std::vector<Match>* FindMatches(Framework& framework, ffi::PackedArgs arguments,
                                        const CallKey& key);

  std::vector<Ref<PrecompiledPlan>> plans_;
  Table<std::vector<Match>> by_key_;
  std::atomic<int> keys_without_match_ = 0;
};

}  // namespace tff
