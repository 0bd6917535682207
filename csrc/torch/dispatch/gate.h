// Note [Gate]
// Torch's dispatcher frees an op's kernels and schema when they are replaced, even if another
// thread is running them. So each call that we make of an op passes through that op's gate, and a
// thread that changes the op first closes the gate and waits for the calls inside to leave. An op
// shares its gate with its hidden ops.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>
#include <thread>

namespace tff {

class Gate {
 public:
  // Returns the gate of an op. Gates are never freed.
  static Gate& Of(std::string_view op_name);

  // Keeps the current call inside the gate for as long as it lives.
  class Pass {
   public:
    // `without_gil(wait)` must call `wait` with the GIL released, because the thread that changes
    // the op needs the GIL.
    template <typename WithoutGil>
    Pass(Gate& gate, WithoutGil&& without_gil) : gate_(gate), top_(innermost_), outer_(top_) {
      if (gate.state_.fetch_add(1, std::memory_order_acquire) >= kDraining) [[unlikely]] {
        without_gil([&] { gate.WaitToEnter(); });
      }
      top_ = this;
    }
    Pass(const Pass&) = delete;
    ~Pass() {
      top_ = outer_;
      gate_.state_.fetch_sub(1, std::memory_order_release);
    }

   private:
    friend Gate;
    Gate& gate_;
    const Pass*& top_;
    const Pass* outer_;
  };

  // Counts the times that the op has been undefined. It does not change during a Pass.
  int64_t generation() const { return generation_.load(std::memory_order_relaxed); }
  void NoteUndefined() { ++generation_; }

  bool HasThisThreadInside() const { return PassesOfThisThread() != 0; }
  // Closes the gate if no call is inside. One thread at a time repeats this until it returns true,
  // and calls Open afterwards even if it gives up. With `holds_new_calls`, new calls wait until the
  // next try.
  bool TryToClose(bool holds_new_calls);
  void Open() { state_.fetch_and(kDraining - 1, std::memory_order_release); }

 private:
  static constexpr int64_t kDraining = int64_t{1} << 32, kClosed = int64_t{1} << 33;

  void WaitToEnter();
  int64_t PassesOfThisThread() const;

  static inline thread_local const Pass* innermost_ = nullptr;
  // The low 32 bits count the calls inside. Above them are the flags kDraining and kClosed.
  std::atomic<int64_t> state_ = 0;
  std::atomic<int64_t> generation_ = 0;
  std::atomic<std::thread::id> closer_;
};

}  // namespace tff
