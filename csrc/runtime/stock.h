#ifndef TFF_RUNTIME_STOCK_H_
#define TFF_RUNTIME_STOCK_H_

#include <tff/table.h>

#include <functional>
#include <optional>

#include "call_key.h"
#include "pattern.h"
#include "plan.h"

namespace tff {

// A plan that was made ahead of any call, and so has a Pattern where others have a key.
class StockedPlan : public ffi::Object {
 public:
  // Gives the plan's record for a device, if it runs there.
  using Link = std::function<std::optional<Record>(DLDevice)>;

  StockedPlan(const Record& description, Link link);

  const Record& description() const { return description_; }
  const Pattern& pattern() const { return pattern_; }
  // Null if it does not run there.
  const Plan* On(DLDevice device);

  // From the call's tuning key to the nearest that the plan's configs were tuned for.
  double Distance(const int64_t* registers) const;
  // Why a call that fits the pattern is not served, and how far it got.
  std::pair<std::string, size_t> Lack(const Plan& plan, Registers& registers) const;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.StockedPlan", StockedPlan, ffi::Object);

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

class StockedPlanRef : public ffi::ObjectRef {
 public:
  explicit StockedPlanRef(ffi::ObjectPtr<StockedPlan> plan) : ObjectRef(std::move(plan)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(StockedPlanRef, ffi::ObjectRef, StockedPlan);
};

// The stocked plans of one function. Its choice depends on the call alone, and on no earlier one.
class Stock {
 public:
  struct Match {
    const StockedPlan* stocked;
    const Plan* plan;
  };

  explicit Stock(const ffi::Array<StockedPlanRef>& plans) : plans_(plans.begin(), plans.end()) {}

  // Leaves the chosen plan's values in `registers`. Null if none serves the call.
  const Match* Choose(Host& host, ffi::PackedArgs arguments, const CallKey& key,
                      Registers& registers);
  // For a call that it does not serve.
  std::string Explain(Host& host, ffi::PackedArgs arguments, Registers& registers) const;

 private:
  const std::vector<Match>* FindMatches(Host& host, ffi::PackedArgs arguments, const CallKey& key);

  std::vector<StockedPlanRef> plans_;
  Table<std::vector<Match>> by_key_;
  std::atomic<int> keys_without_match_ = 0;
};

}  // namespace tff

#endif  // TFF_RUNTIME_STOCK_H_
