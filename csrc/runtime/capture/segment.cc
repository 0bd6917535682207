#include "capture/segment.h"

#include <numeric>

namespace tff {
namespace {

// Copying this much takes the GPU about a tenth of the time that capturing a call saves the host.
constexpr int64_t kCopiedBytesPerCall = 1 << 20;
// Results stay in the arena until their segment ends. A whole model's saved activations or
// gradients would outgrow it, and the stream would lose all of its graphs.
constexpr int64_t kMostHeldBytes = 32 << 20;

// A staged copy would miss the call's writes, whether to that tensor or to one that overlaps it.
std::optional<size_t> CallThatWritesWhileOperandIsStaged(const Segment& segment,
                                                         std::span<const StepUses> steps) {
  for (const auto& [step, slot, is_staged] : segment.outside_operands) {
    const auto is_written_outside = [&](int input) {
      return !segment.is_in_arena[segment.root_of[input]] &&
             std::ranges::count(steps[step].written, input) != 0;
    };
    if (is_staged && std::ranges::any_of(steps[step].inputs, is_written_outside)) return step;
  }
  return std::nullopt;
}

}  // namespace

std::optional<size_t> StepThatCopiesTooMuch(const Segment& segment,
                                            std::span<const SlotFacts> slots) {
  std::vector<std::pair<int64_t, size_t>> copies;
  for (const auto& [step, slot, is_staged] : segment.outside_operands) {
    if (is_staged) copies.emplace_back(slots[slot].bytes, step);
  }
  for (const auto& [step, slot] : segment.results) {
    if (segment.is_in_arena[slot]) copies.emplace_back(slots[slot].bytes, step);
  }
  int64_t total = 0;
  for (const auto& [bytes, step] : copies) total += bytes;
  if (total <= kCopiedBytesPerCall * segment.call_count) return std::nullopt;
  return std::ranges::max(copies).second;
}

std::optional<size_t> StepThatHoldsTooMuch(const Segment& segment,
                                           std::span<const SlotFacts> slots) {
  int64_t total = 0;
  std::optional<size_t> cut;
  for (const auto& [step, slot] : segment.results) {
    if (segment.is_in_arena[slot]) total += slots[slot].bytes;
    // The cut is early, because it makes results of the temporaries that are alive there.
    if (!cut && total > kMostHeldBytes * 3 / 4) cut = step;
  }
  return total > kMostHeldBytes ? cut : std::nullopt;
}

size_t OwnerOf(std::span<const StepUses> steps, size_t step) {
  while (step > 0 && steps[step].kind == StepUses::kConform) --step;
  return step;
}

Segment::Segment(std::span<const StepUses> steps, std::span<const SlotFacts> slots, size_t begin,
                 size_t end)
    : begin(begin),
      end(end),
      root_of(slots.size()),
      is_in_arena(slots.size()),
      is_live_outside(slots.size(), true) {
  std::iota(root_of.begin(), root_of.end(), 0);
  std::vector<bool> is_made_here(slots.size()), is_used_by_call(slots.size());
  for (size_t i = begin; i < end; ++i) {
    const StepUses& step = steps[i];
    key_registers.insert(key_registers.end(), step.registers.begin(), step.registers.end());
    if (step.layout) is_made_here[step.slot] = true;
    if (step.kind == StepUses::kView) root_of[step.slot] = root_of[step.inputs[0]];
    if (step.kind == StepUses::kConform) is_used_by_call[step.slot] = true;
    if (step.kind == StepUses::kRelease && is_made_here[step.slot])
      is_live_outside[step.slot] = false;
    if (step.kind != StepUses::kCall) continue;
    ++call_count;
    for (int input : step.inputs) {
      is_used_by_call[root_of[input]] = true;
      if (!is_made_here[root_of[input]]) {
        outside_operands.push_back({i, input, slots[input].is_moving});
      }
    }
  }
  std::ranges::sort(key_registers);
  key_registers.erase(std::ranges::unique(key_registers).begin(), key_registers.end());

  // A view that outlives the segment needs its base, even if the segment releases that.
  for (size_t i = end; i-- > begin;) {
    const StepUses& step = steps[i];
    if (step.kind == StepUses::kView && is_live_outside[step.slot])
      is_live_outside[step.inputs[0]] = true;
  }
  for (size_t i = begin; i < end; ++i) {
    const StepUses& step = steps[i];
    if (step.kind == StepUses::kAllocate || step.kind == StepUses::kConform) {
      is_in_arena[step.slot] = !is_live_outside[step.slot] || is_used_by_call[step.slot];
      if (is_live_outside[step.slot]) results.push_back({i, step.slot});
    } else if (step.kind == StepUses::kView || step.kind == StepUses::kRelease) {
      if (is_live_outside[step.slot]) steps_after_launch.push_back(i);
    }
  }
}

void Segment::AppendKey(Framework& framework, const int64_t* registers,
                        SmallVector<int64_t, 256>& key) const {
  CaptureServices& tensors = *framework.Capturing();
  key.push_back(static_cast<int64_t>(begin));
  key.push_back(static_cast<int64_t>(end));
  key.push_back(tensors.LibrarySettings());
  for (int index : key_registers) key.push_back(registers[index]);
  for (const auto& [step, slot, is_staged] : outside_operands) {
    const auto address = reinterpret_cast<uint64_t>(framework.Data(root_of[slot]));
    key.push_back(static_cast<int64_t>(is_staged ? ~(address % kStagedAlignment) : address));
    // The registers have the layout and the offset of a view that this segment makes.
    if (root_of[slot] != slot) continue;
    const Layout layout = tensors.LayoutOf(slot).value();
    for (int64_t size : layout.sizes) key.push_back(size);
    for (int64_t stride : layout.strides) key.push_back(stride);
  }
}

std::vector<Segment> CutIntoSegments(std::span<const StepUses> steps,
                                     std::span<const SlotFacts> slots,
                                     std::vector<Exclusion>& exclusions) {
  const auto is_included = [&](size_t step) {
    return step < steps.size() && steps[step].kind != StepUses::kOther &&
           exclusions[OwnerOf(steps, step)] == Exclusion::kNone;
  };
  std::vector<Segment> segments;
  for (size_t begin = 0; begin < steps.size();) {
    size_t end = begin;
    bool has_call = false;
    while (is_included(end)) has_call |= steps[end++].kind == StepUses::kCall;
    if (!has_call) {
      begin = end + 1;
      continue;
    }
    Segment segment(steps, slots, begin, end);
    if (const auto call = CallThatWritesWhileOperandIsStaged(segment, steps)) {
      exclusions[*call] = Exclusion::kWritesWhileOperandIsStaged;
    } else if (const auto cut = StepThatHoldsTooMuch(segment, slots)) {
      exclusions[OwnerOf(steps, *cut)] = Exclusion::kHoldsTooMuch;
    } else if (const auto step = StepThatCopiesTooMuch(segment, slots)) {
      exclusions[OwnerOf(steps, *step)] = Exclusion::kCopiesTooMuch;
    } else {
      segments.push_back(std::move(segment));
      begin = end + 1;
    }
  }
  return segments;
}

}  // namespace tff
