#include "launcher.h"

namespace tff {

class Launcher::InUse {
 public:
  explicit InUse(Launcher& launcher) : launcher_(launcher) { ++launcher.users_; }
  ~InUse() {
    if (--launcher_.users_ == 0 && launcher_.has_retired_) [[unlikely]]
      launcher_.FreeRetired();
  }

 private:
  Launcher& launcher_;
};

void Launcher::Call(ffi::PackedArgs host_and_arguments) {
  Host& host = *static_cast<Host*>(host_and_arguments[0].cast<void*>());
  const ffi::PackedArgs arguments = host_and_arguments.Slice(1);
  CallKey key;
  Registers registers;
  ReadCall(host, arguments, key, registers);
  const size_t input_count = registers.size();

  const InUse in_use(*this);
  Stock* const stock = stock_.load();
  const Stock::Match* match = stock ? stock->Choose(host, arguments, key, registers) : nullptr;
  const Plan* plan = match ? match->plan : plans_.load()->Find(key, registers, input_count);
  if (plan == nullptr || !plan->is_native() || host.OnlyAsking()) [[unlikely]] {
    int64_t plan_id = plan ? plan->id() : kNoPlan;
    if (plan == nullptr && !host.OnlyAsking()) {
      plan_id = plans_.load()->miss_filter().PlanFor(
          key.span(), registers.span().first(input_count), native_calls());
    }
    std::string why = stock && plan_id == kNoPlan ? stock->Explain(host, arguments, registers) : "";
    return host.Decline({key.span(), registers.span().first(input_count), plan_id, std::move(why)});
  }
  native_calls_.fetch_add(1, std::memory_order_relaxed);
  plan->Run(host, registers.data());
}

int64_t Launcher::native_calls() const { return native_calls_.load(std::memory_order_relaxed); }

void Launcher::Install(std::span<const int64_t> key, const Record& plan) {
  const InUse in_use(*this);
  plans_.load()->Insert(key, plan);
}

void Launcher::StopAllMisses(int64_t plan_id) {
  const InUse in_use(*this);
  plans_.load()->miss_filter().StopAll(plan_id);
}

void Launcher::StopUnrepeatedMisses(int64_t plan_id, int64_t until_native_calls) {
  const InUse in_use(*this);
  plans_.load()->miss_filter().StopUnrepeated(plan_id, until_native_calls);
}

void Launcher::SetStock(const ffi::Array<StockedPlanRef>& plans) {
  Retire(std::shared_ptr<Stock>(stock_.exchange(plans.empty() ? nullptr : new Stock(plans))));
}

void Launcher::ForgetPlans() { Retire(std::shared_ptr<PlanTable>(plans_.exchange(new PlanTable))); }

void Launcher::Retire(std::shared_ptr<void> plans) {
  const InUse in_use(*this);
  const std::lock_guard lock(retired_mutex_);
  retired_.push_back(std::move(plans));
  has_retired_ = true;
}

void Launcher::FreeRetired() {
  // Plans hold Python callbacks, whose release takes the GIL: free them after unlocking.
  std::vector<std::shared_ptr<void>> unused;
  const std::lock_guard lock(retired_mutex_);
  if (users_ != 0) return;
  unused.swap(retired_);
  has_retired_ = false;
}

}  // namespace tff
