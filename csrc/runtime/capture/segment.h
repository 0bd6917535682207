// Cuts a plan into the parts that `graphs=True` captures.
//
// Note [Segments]
// A library call, such as a matmul, can enter a CUDA graph only by stream capture, which fixes its
// sizes and addresses. A segment is a run of steps, with at least one such call, that is captured
// as one graph. Its tensors are placed so that the graph is right for any call that has the same
// key:
//
// - A temporary lives in the stream's arena, at a fixed address.
// - Our own launches are updated on each call, so they use outside tensors wherever those are.
// - A call uses an outside tensor that stays put, such as a weight, directly. Its address is part
//   of the key, so a replaced weight leads to another graph.
// - An outside tensor that moves is staged: copied into the arena just before the call reads it.
// - A tensor that outlives the segment is allocated afresh on each call. If a library call makes or
//   uses it, it lives in the arena meanwhile, and is copied out at the end.
//
// So the arena holds nothing of value between graphs, and all the graphs of a stream can share it,
// whichever threads launch them.
#pragma once

#include "capture/step_uses.h"

namespace tff {

// Why a step runs between graphs.
enum class Exclusion {
  kNone,
  kNotSeenYet,
  kNotCapturable,
  kOtherDevice,
  kSizesKeepChanging,
  kLarge,
  kCaptureFailed,
  kWritesWhileOperandIsStaged,
  kCopiesTooMuch,
  kHoldsTooMuch,
};

// What a plan's latest calls have had in a slot.
struct SlotFacts {
  int64_t bytes = 0;
  bool is_moving = false;
};

// The steps [begin, end) of a plan. A slot's root is the slot whose memory it views, as far as this
// segment's own view steps say.
struct Segment {
  // A call's operand whose root was made before the segment.
  struct OutsideOperand {
    size_t step;
    int slot;
    bool is_staged;
  };
  // A root that is made in the segment and outlives it. `step` has its layout.
  struct Result {
    size_t step;
    int slot;
  };

  Segment(std::span<const StepUses> steps, std::span<const SlotFacts> slots, size_t begin,
          size_t end);

  // Appends everything that a graph of this segment assumes about a call.
  void AppendKey(Framework& framework, const int64_t* registers,
                 SmallVector<int64_t, 256>& key) const;

  size_t begin, end;
  int call_count = 0;
  std::vector<int> key_registers;
  std::vector<OutsideOperand> outside_operands;
  std::vector<Result> results;
  // The views and releases that later steps rely on, which are run after the graph's launch.
  std::vector<size_t> steps_after_launch;

  // These have an item for each slot of the plan.
  std::vector<int> root_of;
  std::vector<bool> is_in_arena;
  // Whether the slot is in use before or after the segment. A replayed call makes no tensor for
  // any other slot.
  std::vector<bool> is_live_outside;
};

// Staging keeps an address's remainder by this, on which kernels choose how to vectorise.
inline constexpr uint64_t kStagedAlignment = 16;

// Returns the segments between the excluded steps. `exclusions` has an item for each step, and
// gains those steps that cannot be in the segment where they fall.
std::vector<Segment> CutIntoSegments(std::span<const StepUses> steps,
                                     std::span<const SlotFacts> slots,
                                     std::vector<Exclusion>& exclusions);

// If the segment's copies would cost more than they are worth, the step that needs the largest.
std::optional<size_t> StepThatCopiesTooMuch(const Segment& segment,
                                            std::span<const SlotFacts> slots);

// If the results that wait in the arena would crowd it, the step at which to cut the segment.
std::optional<size_t> StepThatHoldsTooMuch(const Segment& segment,
                                           std::span<const SlotFacts> slots);

// The step itself, or for a conform step the call that it belongs to.
size_t OwnerOf(std::span<const StepUses> steps, size_t step);

}  // namespace tff
