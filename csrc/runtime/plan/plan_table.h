#pragma once

#include "plan/call_key.h"
#include "plan/miss_filter.h"
#include "plan/plan.h"

namespace tff {

// Plans by the key of their calls. Every method may be called from any thread.
class PlanTable {
 public:
  void Insert(std::span<const int64_t> key, const Record& plan) { by_key_.Insert(key, Plan(plan)); }

  // Returns the oldest plan that serves the call, or null. That plan's values are left in
  // `registers`.
  const Plan* Find(const CallKey& key, Registers& registers, size_t input_count) {
    int tried = 0;
    const Plan* plan = by_key_.Find(key.span(), [&](const Plan& candidate) {
      return ++tried > kTriedInTurn || candidate.Serves(registers);
    });
    return tried > kTriedInTurn ? FindAmongMany(key, registers, input_count) : plan;
  }

  MissFilter& miss_filter() { return miss_filter_; }

 private:
  static constexpr int kTriedInTurn = 3, kMostRemembered = 4096;

  // Looks up a call whose key has many plans. Such plans mostly serve one size each, so the same
  // calls recur, and remembering each call's plan saves trying them all in turn.
  [[gnu::noinline]] const Plan* FindAmongMany(const CallKey& key, Registers& registers,
                                              size_t input_count) {
    CallKey call;
    for (int64_t word : key.span()) call.push_back(word);
    for (int64_t word : registers.span().first(input_count)) call.push_back(word);
    const Plan* const* known = by_call_.Find(call.span());
    if (known != nullptr && (*known)->Serves(registers)) return *known;
    const Plan* plan = by_key_.Find(
        key.span(), [&](const Plan& candidate) { return candidate.Serves(registers); });
    if (plan != nullptr && known == nullptr && remembered_ < kMostRemembered) {
      ++remembered_;
      by_call_.Insert(call.span(), plan);
    }
    return plan;
  }

  Table<Plan> by_key_;
  Table<const Plan*> by_call_;
  std::atomic<int> remembered_ = 0;
  MissFilter miss_filter_;
};

}  // namespace tff
