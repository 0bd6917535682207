#ifndef TFF_RUNTIME_MISS_FILTER_H_
#define TFF_RUNTIME_MISS_FILTER_H_

#include <tff/detail/table.h>
#include <tff/framework.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

namespace tff {

// Answers the calls that no plan serves, once the host has stopped making plans for them.
//
// A host takes many microseconds to consider a miss. The filter reports such a call under the id
// of a plan that is not native instead, so that the host just runs it. Every method may be called
// from any thread.
class MissFilter {
 public:
  ~MissFilter() { delete recent_.load(); }

  // From now on, every miss is reported under `plan_id`.
  void StopAll(int64_t plan_id) { full_plan_id_ = plan_id; }

  // Until the launcher has made `native_calls` in all, a miss is reported under `plan_id` unless
  // the same call has missed recently.
  void StopUnrepeated(int64_t plan_id, int64_t native_calls) {
    if (RecentCalls* none = nullptr; recent_.load() == nullptr) {
      auto* recent = new RecentCalls{};
      if (!recent_.compare_exchange_strong(none, recent)) delete recent;
    }
    unrepeated_plan_id_ = plan_id;
    until_native_calls_ = native_calls;
  }

  // The id to report a miss under, or kNoPlan if the host should consider making a plan.
  int64_t PlanFor(std::span<const int64_t> key, std::span<const int64_t> inputs,
                  int64_t native_calls) {
    if (const int64_t plan_id = full_plan_id_; plan_id != kNoPlan) return plan_id;
    if (native_calls >= until_native_calls_) return kNoPlan;
    const uint64_t call = HashWords(key) * 31 + HashWords(inputs);
    RecentCalls& recent = *recent_.load();
    const bool is_repeated = recent[call % recent.size()].exchange(call) == call;
    return is_repeated ? kNoPlan : unrepeated_plan_id_.load();
  }

 private:
  // The hash of the last call that fell into each bucket.
  using RecentCalls = std::array<std::atomic<uint64_t>, 4093>;

  std::atomic<int64_t> full_plan_id_ = kNoPlan;
  std::atomic<int64_t> unrepeated_plan_id_ = kNoPlan;
  std::atomic<int64_t> until_native_calls_ = 0;
  std::atomic<RecentCalls*> recent_ = nullptr;
};

}  // namespace tff

#endif  // TFF_RUNTIME_MISS_FILTER_H_
