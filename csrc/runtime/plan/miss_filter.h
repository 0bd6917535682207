#pragma once

#include <tff/detail/table.h>
#include <tff/framework.h>

namespace tff {

// Sends misses straight to Python once a function has reached a limit on tracing.
//
// Python takes many microseconds to consider whether to trace a miss. The filter reports such a
// call under the ID of a fall-back entry instead, so that Python just runs the host function. Every
// method may be called from any thread.
class MissFilter {
 public:
  ~MissFilter() { delete recent_.load(); }

  // From now on, every miss is reported under `entry_id`.
  void StopAll(int64_t entry_id) { full_entry_id_ = entry_id; }

  // Until the plan runner has made `native_calls` in all, a miss is reported under `entry_id`
  // unless the same call has missed recently.
  void StopUnrepeated(int64_t entry_id, int64_t native_calls) {
    if (RecentCalls* none = nullptr; recent_.load() == nullptr) {
      auto* recent = new RecentCalls{};
      if (!recent_.compare_exchange_strong(none, recent)) delete recent;
    }
    unrepeated_entry_id_ = entry_id;
    until_native_calls_ = native_calls;
  }

  // The ID to report a miss under, or kNoEntry if Python should consider tracing the call.
  int64_t FallbackFor(std::span<const int64_t> key, std::span<const int64_t> inputs,
                      int64_t native_calls) {
    if (const int64_t entry_id = full_entry_id_; entry_id != kNoEntry) return entry_id;
    if (native_calls >= until_native_calls_) return kNoEntry;
    const uint64_t call = HashWords(key) * 31 + HashWords(inputs);
    RecentCalls& recent = *recent_.load();
    const bool is_repeated = recent[call % recent.size()].exchange(call) == call;
    return is_repeated ? kNoEntry : unrepeated_entry_id_.load();
  }

 private:
  // The hash of the last call that fell into each bucket.
  using RecentCalls = std::array<std::atomic<uint64_t>, 4093>;

  std::atomic<int64_t> full_entry_id_ = kNoEntry;
  std::atomic<int64_t> unrepeated_entry_id_ = kNoEntry;
  std::atomic<int64_t> until_native_calls_ = 0;
  std::atomic<RecentCalls*> recent_ = nullptr;
};

}  // namespace tff
