#include "capture/plan_captures.h"

namespace tff {
namespace {

// Torch has about this many streams. A program that keeps making its own gets no captures on more.
constexpr int kMostStreamsOfPlan = 128;

const char* ReasonText(Exclusion exclusion) {
  switch (exclusion) {
    case Exclusion::kOtherDevice:
      return "it uses a tensor on another device";
    case Exclusion::kSizesKeepChanging:
      return "its sizes or numbers keep changing";
    case Exclusion::kLarge:
      return "its tensors are too large for a graph to gain anything";
    case Exclusion::kCaptureFailed:
      return "capturing it failed, as it does for an op that waits for the GPU";
    case Exclusion::kWritesWhileOperandIsStaged:
      return "it writes in place, and one of its inputs has a different address on each call";
    case Exclusion::kHoldsTooMuch:
      return "one graph would hold too many results in its arena";
    case Exclusion::kCopiesTooMuch:
      return "a graph would have to copy too much for it";
    default:
      return "";
  }
}

}  // namespace

bool PlanCaptures::TryToRun(const ffi::Array<Record>& records, std::span<const Step> steps,
                            int slot_count, PlanRun& run) {
  Framework& framework = run.framework;
  if (framework.Capturing() == nullptr || !framework.AllowsGraphs()) return false;
  const DLDevice device = framework.Device();
  const auto stream = GraphStream::Of(GpuAt(device.device_id), framework.Stream(device));
  if (!stream) return false;

  const int64_t key[] = {stream->id};
  const std::unique_ptr<OnStream>* found = by_stream_.Find(key);
  if (found == nullptr) {
    if (stream_count_ >= kMostStreamsOfPlan) return false;
    ++stream_count_;
    found = &by_stream_.Insert(key, std::make_unique<OnStream>(records, slot_count));
  }
  OnStream& on_stream = **found;
  if (on_stream.is_running.exchange(true)) return false;
  struct StopAtExit {
    ~StopAtExit() { is_running = false; }
    std::atomic<bool>& is_running;
  } const stop_at_exit{on_stream.is_running};
  if (on_stream.plan.Run(steps, run, *stream)) PublishReasons(on_stream.plan);
  return true;
}

void PlanCaptures::PublishReasons(const SegmentedPlan& plan) {
  ffi::Array<ffi::String> reasons;
  for (size_t i = 0; i < plan.uses().size(); ++i) {
    if (plan.uses()[i].kind <= StepUses::kCall) reasons.push_back(ReasonText(plan.exclusions()[i]));
  }
  const std::lock_guard lock(reasons_mutex_);
  reasons_ = std::move(reasons);
}

ffi::Array<ffi::String> PlanCaptures::Reasons() const {
  const std::lock_guard lock(reasons_mutex_);
  return reasons_;
}

}  // namespace tff
