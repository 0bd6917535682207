#include "capture/segmented_plan.h"

#include "capture/capture.h"

namespace tff {
namespace {

// Three runs are enough to tell activations from weights.
constexpr int kUsesToCapture = 4;
// A tensor over the first limit would swell the arena. A call that touches more than the second
// takes the GPU longer than it takes the host, so capturing it gains nothing.
constexpr int64_t kLargestCapturedTensor = 8 << 20, kMostBytesInCapturedCall = 40 << 20;

// A capture can fail by bad luck, as when memory is short. So the step is tried again after this
// many calls, and then ever more seldom.
constexpr int64_t kRunsAfterFailedCapture = 1024;

// Plan IDs are negative, so they never equal a CUfunction in the key of a graph of launches.
std::atomic<int64_t> last_segmented_plan_id = 0;

// The cut depends on a tensor's size only roughly, so it is made again only if this changes.
int SizeClassOf(int64_t bytes) { return std::bit_width(static_cast<uint64_t>(bytes) >> 17); }

// The conform steps that follow a call, or for any other step, the step itself.
std::span<const StepUses> StepsWithLayouts(std::span<const StepUses> steps, size_t position) {
  if (steps[position].kind != StepUses::kCall) return steps.subspan(position, 1);
  size_t end = position + 1;
  while (end < steps.size() && steps[end].kind == StepUses::kConform) ++end;
  return steps.subspan(position + 1, end - position - 1);
}

// `bytes_in` gives the size of the tensor in a slot.
bool IsLarge(std::span<const StepUses> steps, size_t position, const int64_t* registers,
             auto bytes_in) {
  int64_t total_bytes = 0;
  if (steps[position].kind == StepUses::kCall) {
    for (int input : steps[position].inputs) total_bytes += bytes_in(input);
  }
  for (const StepUses& made : StepsWithLayouts(steps, position)) {
    if (!made.layout || made.kind == StepUses::kView) continue;
    const int64_t bytes = made.layout->With(registers, SpanOf);
    if (bytes > kLargestCapturedTensor) return true;
    total_bytes += bytes;
  }
  return total_bytes > kMostBytesInCapturedCall;
}

}  // namespace

SegmentedPlan::SegmentedPlan(const ffi::Array<Record>& steps, int slot_count)
    : id_(--last_segmented_plan_id),
      uses_(StepUses::ListOf(steps)),
      address_histories_(slot_count),
      slots_(slot_count) {
  for (const StepUses& step : uses_) {
    Exclusion& verdict = step_histories_.emplace_back().verdict;
    if (step.kind != StepUses::kCall) continue;
    verdict = step.is_capturable ? Exclusion::kNotSeenYet : Exclusion::kNotCapturable;
  }
}

bool SegmentedPlan::Run(std::span<const Step> steps, PlanRun& run, GraphStream stream) {
  ++run_count_;
  size_t next = 0;
  const auto run_until = [&](size_t end) {
    for (; next < end; ++next) {
      Observe(next, run);
      steps[next](run);
    }
  };
  for (const Segment& segment : segments_) {
    run_until(segment.begin);
    if (Replay(segment, steps, run, stream)) next = segment.end;
  }
  run_until(steps.size());
  if (!std::exchange(needs_cut_, false)) return false;
  Cut();
  return true;
}

bool SegmentedPlan::Replay(const Segment& segment, std::span<const Step> steps, PlanRun& run,
                           GraphStream stream) {
  // A custom op among the earlier steps may have left another stream current.
  if (run.framework.Stream(run.framework.Device()) != stream.handle) return false;
  SmallVector<int64_t, 256> key;
  key.push_back(stream.id);
  key.push_back(id_);
  segment.AppendKey(run.framework, run.registers, key);
  GraphLease lease(key.span());
  if (lease.graph() == nullptr &&
      (needs_cut_ || !lease.WantsGraph(kUsesToCapture, segment.call_count))) {
    return false;
  }
  run.queue.Flush();
  if (lease.graph() == nullptr) Capture(segment, steps, run, stream.id, lease);
  if (lease.graph() == nullptr) return false;
  const auto outcome = static_cast<SegmentGraph*>(lease.graph())->Replay(steps, run, stream.handle);
  if (outcome == SegmentGraph::Outcome::kBroken) lease.DropAndBackOff();
  if (outcome != SegmentGraph::Outcome::kLaunched) return false;
  run.queue.NoteGraphLaunch();
  for (size_t step : segment.steps_after_launch) steps[step](run);
  return true;
}

// The segment was cut for earlier calls, whose tensors may have been smaller than this call's.
bool SegmentedPlan::IsWithinLimits(const Segment& segment, PlanRun& run) const {
  std::vector<SlotFacts> slots = slots_;
  for (const auto& [step, slot, is_staged] : segment.outside_operands) {
    if (segment.root_of[slot] != slot) continue;
    slots[slot].bytes = SpanOf(run.framework.Capturing()->LayoutOf(slot).value());
  }
  const auto bytes_in = [&](int slot) { return slots[slot].bytes; };
  for (size_t i = segment.begin; i < segment.end; ++i) {
    const StepUses& step = uses_[i];
    if (step.layout) slots[step.slot].bytes = step.layout->With(run.registers, SpanOf);
    if (IsLarge(uses_, i, run.registers, bytes_in)) return false;
  }
  return !StepThatHoldsTooMuch(segment, slots) && !StepThatCopiesTooMuch(segment, slots);
}

void SegmentedPlan::Capture(const Segment& segment, std::span<const Step> steps, PlanRun& run,
                            int64_t stream_id, GraphLease& lease) {
  if (!IsWithinLimits(segment, run)) return lease.DropAndBackOff();
  CaptureResult captured = CaptureSegment(segment, steps, uses_, run, stream_id);
  if (!captured.failed_step) return lease.Keep(std::move(captured.graph));
  const size_t position = OwnerOf(uses_, *captured.failed_step);
  SetVerdict(position, Exclusion::kCaptureFailed);
  step_histories_[position].next_try = 2 * run_count_ + kRunsAfterFailedCapture;
}

void SegmentedPlan::Observe(size_t position, PlanRun& run) {
  const StepHistory& history = step_histories_[position];
  if (history.verdict == Exclusion::kCaptureFailed) {
    if (run_count_ < history.next_try) return;
    SetVerdict(position, Exclusion::kNone);
  }
  const StepUses::Kind kind = uses_[position].kind;
  const bool has_sizes =
      kind == StepUses::kAllocate || kind == StepUses::kView || kind == StepUses::kCall;
  const bool is_final =
      history.verdict == Exclusion::kNotCapturable || history.verdict == Exclusion::kOtherDevice;
  if (!has_sizes || is_final) return;
  const Exclusion verdict = Judge(position, run);
  SetVerdict(position, verdict);
  if (verdict == Exclusion::kNone) NoteFacts(position, run);
}

Exclusion SegmentedPlan::Judge(size_t position, PlanRun& run) {
  const StepUses& step = uses_[position];
  const DLDevice device = run.framework.Device();
  SmallVector<int64_t, 64> signature;
  for (int index : step.registers) signature.push_back(run.registers[index]);
  for (int input : step.kind == StepUses::kCall ? std::span(step.inputs) : std::span<const int>()) {
    const std::optional<Layout> layout = run.framework.Capturing()->LayoutOf(input);
    // A kernel would get the value of a number in a CPU tensor, and the graph would keep that.
    if (!layout || !IsSameDevice(layout->device, device)) return Exclusion::kOtherDevice;
    for (int64_t size : layout->sizes) signature.push_back(size);
    for (int64_t stride : layout->strides) signature.push_back(stride);
  }
  for (const StepUses& made : StepsWithLayouts(uses_, position)) {
    if (!IsSameDevice(made.layout->device(), device)) return Exclusion::kOtherDevice;
  }
  SignatureHistory& history = step_histories_[position].signatures;
  history.Observe(HashWords(signature.span()));
  if (history.keeps_changing()) return Exclusion::kSizesKeepChanging;
  const auto bytes_in = [&](int slot) {
    return SpanOf(*run.framework.Capturing()->LayoutOf(slot));
  };
  return IsLarge(uses_, position, run.registers, bytes_in) ? Exclusion::kLarge : Exclusion::kNone;
}

void SegmentedPlan::NoteFacts(size_t position, PlanRun& run) {
  const auto note = [&](int slot, int64_t bytes) {
    const SlotFacts now{bytes, address_histories_[slot].is_moving()};
    const SlotFacts earlier = std::exchange(slots_[slot], now);
    needs_cut_ |=
        now.is_moving != earlier.is_moving || SizeClassOf(now.bytes) != SizeClassOf(earlier.bytes);
  };
  for (const StepUses& made : StepsWithLayouts(uses_, position)) {
    note(made.slot, made.layout->With(run.registers, SpanOf));
  }
  if (uses_[position].kind != StepUses::kCall) return;
  CaptureServices& tensors = *run.framework.Capturing();
  for (int input : uses_[position].inputs) {
    const int64_t bytes = SpanOf(*tensors.LayoutOf(input));
    address_histories_[input].Observe(tensors, input, run.framework.Data(input), bytes, run_count_);
    note(input, bytes);
  }
}

void SegmentedPlan::SetVerdict(size_t position, Exclusion verdict) {
  needs_cut_ |= std::exchange(step_histories_[position].verdict, verdict) != verdict;
}

void SegmentedPlan::Cut() {
  exclusions_.clear();
  for (const StepHistory& history : step_histories_) exclusions_.push_back(history.verdict);
  segments_ = CutIntoSegments(uses_, slots_, exclusions_);
}

}  // namespace tff
