// Note [Gate]
// Torch's dispatcher frees an op's kernels and schema when they are replaced, whoever is running
// them. So every call that we make of an op passes its gate, and a thread that changes the op first
// closes the gate and waits for the calls inside. An op shares its gate with its hidden ops.
#ifndef TFF_TORCH_GATE_H_
#define TFF_TORCH_GATE_H_

#include <atomic>
#include <cstdint>
#include <string_view>
#include <thread>

namespace tff {

class Gate {
 public:
  // It is never freed.
  static Gate& Of(std::string_view op_name);

  // A call's stay inside the gate.
  class Pass {
   public:
    // `without_gil(wait)` calls `wait`, because the thread that changes the op needs the GIL.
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

  // It changes when the op is undefined. It holds still inside the gate.
  int64_t generation() const { return generation_.load(std::memory_order_relaxed); }
  void NoteUndefined() { ++generation_; }

  bool HasThisThreadInside() const { return PassesOfThisThread() != 0; }
  // One thread at a time repeats TryToClose until it gives true, and in any case calls Open.
  // `holds_new_calls` lasts until the next try.
  bool TryToClose(bool holds_new_calls);
  void Open() { state_.fetch_and(kDraining - 1, std::memory_order_release); }

 private:
  static constexpr int64_t kDraining = int64_t{1} << 32, kClosed = int64_t{1} << 33;

  void WaitToEnter();
  int64_t PassesOfThisThread() const;

  static inline thread_local const Pass* innermost_ = nullptr;
  // Those two flags, over the number of calls inside.
  std::atomic<int64_t> state_ = 0;
  std::atomic<int64_t> generation_ = 0;
  std::atomic<std::thread::id> closer_;
};

}  // namespace tff

#endif  // TFF_TORCH_GATE_H_
