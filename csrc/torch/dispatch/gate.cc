#include "dispatch/gate.h"

#include <pthread.h>

#include <chrono>
#include <map>
#include <mutex>
#include <string>

namespace tff {

Gate& Gate::Of(std::string_view op_name) {
  for (std::string_view hidden : {"__forward", "__backward", "__autocast"}) {
    if (op_name.ends_with(hidden)) op_name.remove_suffix(hidden.size());
  }
  static std::mutex mutex;
  static auto& gates = *new std::map<std::string, Gate>;
  // A forked child has none of the other threads, so their calls will never leave.
  [[maybe_unused]] static const int at_fork =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                     [] {
                       for (auto& [name, gate] : gates) gate.state_ = gate.PassesOfThisThread();
                       mutex.unlock();
                     });
  const std::lock_guard lock(mutex);
  return gates[std::string(op_name)];
}

int64_t Gate::PassesOfThisThread() const {
  int64_t count = 0;
  for (const Pass* pass = innermost_; pass != nullptr; pass = pass->outer_) {
    count += &pass->gate_ == this;
  }
  return count;
}

bool Gate::TryToClose(bool holds_new_calls) {
  closer_ = std::this_thread::get_id();
  int64_t empty = holds_new_calls ? kDraining : 0;
  if (holds_new_calls) {
    state_.fetch_or(kDraining);
  } else {
    Open();
  }
  return state_.compare_exchange_strong(empty, kDraining | kClosed);
}

void Gate::WaitToEnter() {
  using namespace std::chrono_literals;
  if (HasThisThreadInside() || closer_ == std::this_thread::get_id()) return;
  do {
    --state_;
    std::this_thread::sleep_for(200us);
  } while (state_++ >= kDraining);
}

}  // namespace tff
