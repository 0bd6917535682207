#include "plan/plan_runner.h"

namespace tff {

class PlanRunner::InUse {
 public:
  explicit InUse(PlanRunner& runner) : runner_(runner) { ++runner.users_; }
  ~InUse() {
    if (--runner_.users_ == 0 && runner_.has_retired_) [[unlikely]]
      runner_.FreeRetired();
  }

 private:
  PlanRunner& runner_;
};

void PlanRunner::Call(ffi::PackedArgs framework_and_arguments) {
  Framework& framework = *static_cast<Framework*>(framework_and_arguments[0].cast<void*>());
  const ffi::PackedArgs arguments = framework_and_arguments.Slice(1);
  CallKey key;
  Registers registers;
  ReadCall(framework, arguments, key, registers);
  const size_t input_count = registers.size();

  const InUse in_use(*this);
  PrecompiledPlans* const precompiled = precompiled_.load();
  const PrecompiledPlans::Match* match =
      precompiled ? precompiled->Choose(framework, arguments, key, registers) : nullptr;
  const Plan* plan = match ? match->plan : plans_.load()->Find(key, registers, input_count);
  if (plan == nullptr || !plan->is_native() || framework.OnlyAsking()) [[unlikely]] {
    int64_t plan_id = plan ? plan->id() : kNoPlan;
    if (plan == nullptr && !framework.OnlyAsking()) {
      plan_id = plans_.load()->miss_filter().PlanFor(
          key.span(), registers.span().first(input_count), native_calls());
    }
    std::string why = precompiled && plan_id == kNoPlan
                          ? precompiled->Explain(framework, arguments, registers)
                          : "";
    return framework.Decline(
        {key.span(), registers.span().first(input_count), plan_id, std::move(why)});
  }
  native_calls_.fetch_add(1, std::memory_order_relaxed);
  plan->Run(framework, registers.data());
}

int64_t PlanRunner::native_calls() const { return native_calls_.load(std::memory_order_relaxed); }

void PlanRunner::Install(std::span<const int64_t> key, const Record& plan) {
  const InUse in_use(*this);
  plans_.load()->Insert(key, plan);
}

void PlanRunner::StopAllMisses(int64_t plan_id) {
  const InUse in_use(*this);
  plans_.load()->miss_filter().StopAll(plan_id);
}

void PlanRunner::StopUnrepeatedMisses(int64_t plan_id, int64_t until_native_calls) {
  const InUse in_use(*this);
  plans_.load()->miss_filter().StopUnrepeated(plan_id, until_native_calls);
}

void PlanRunner::SetPrecompiled(const ffi::Array<PrecompiledPlanRef>& plans) {
  Retire(std::shared_ptr<PrecompiledPlans>(
      precompiled_.exchange(plans.empty() ? nullptr : new PrecompiledPlans(plans))));
}

void PlanRunner::ForgetPlans() {
  Retire(std::shared_ptr<PlanTable>(plans_.exchange(new PlanTable)));
}

void PlanRunner::Retire(std::shared_ptr<void> plans) {
  const InUse in_use(*this);
  const std::lock_guard lock(retired_mutex_);
  retired_.push_back(std::move(plans));
  has_retired_ = true;
}

void PlanRunner::FreeRetired() {
  // Plans hold Python callbacks, whose release takes the GIL: free them after unlocking.
  std::vector<std::shared_ptr<void>> unused;
  const std::lock_guard lock(retired_mutex_);
  if (users_ != 0) return;
  unused.swap(retired_);
  has_retired_ = false;
}

}  // namespace tff
