// The autograd node of a launcher whose backward is derived from a tape: see
// torch_triton_ffi/tapes/__init__.py. Only autograd.cc includes it.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <unordered_map>

#include "autograd/backward_node.h"

namespace tff {

// Stands for all the nodes that the function would have made in eager mode. As they would, it reads
// and frees only the saved tensors on the way to the inputs whose gradients are asked for.
class TapeNode final : public BackwardNode {
 public:
  TapeNode(std::shared_ptr<const Formula> formula, autograd::edge_list&& edges, int64_t tape,
           c10::ArrayRef<c10::IValue> numbers)
      : BackwardNode(std::move(formula), std::move(edges), tape, false, numbers) {}

  // This and the two private constants are mirrored by torch_triton_ffi/tapes/header.py.
  static constexpr int64_t kNoNode = -1;

  // `readers` has a bit for each input whose gradient needs the tensor, or is kKeptOnContext.
  void Add(at::Tensor tensor, int64_t readers) {
    const Node* history = tensor.defined() ? autograd::impl::grad_fn_unsafe(tensor) : nullptr;
    const bool is_output = history == this;
    // A later node may have an edge to this one, so keeping its output would make a cycle.
    const bool is_from_this_thread = history != nullptr && history->thread_id() == thread_id();
    if (is_from_this_thread && history->sequence_nr() > sequence_nr())
      tensor = tensor.tensor_data();
    readers_.push_back(readers);
    if (readers == kKeptOnContext) return Keep(tensor, is_output);
    Save(tensor, is_output ? Source::kOutput : Source::kInput);
    // Such a tensor is saved only because checkpointing counts the calls of its pack hook.
    if (readers == 0) saved_.back() = autograd::SavedVariable();
  }

  void will_release_variables() override { frees_what_it_reads_ = true; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    // Compiled autograd calls this with no `apply` before it.
    if (!std::exchange(has_freed_, false)) BackwardNode::release_variables();
  }

  variable_list apply(variable_list&& grads) override {
    // The tape's numbers are followed by the inputs whose gradients this backward does not need.
    // GCC 12 wrongly warns of uninitialized memory if the vector is constructed from a range.
    c10::SmallVector<int64_t, 16> numbers;
    for (int64_t number : numbers_) numbers.push_back(number);
    int64_t wanted = 0;
    for (size_t i = 0; i < num_outputs(); ++i) {
      if (task_should_compute_output(i)) {
        wanted |= BitOfInput(i);
      } else {
        numbers.push_back(static_cast<int64_t>(i));
      }
    }
    variable_list saved = TakeSaved(wanted);
    if (wanted == 0 || std::ranges::none_of(grads, &at::Tensor::defined)) {
      return variable_list(num_outputs());
    }
    TORCH_CHECK(!changed_context_, formula_->changed_context_error);
    for (size_t i = 0; c10::GradMode::is_enabled() && i < num_outputs(); ++i) {
      grads.push_back(TensorWithHistory(next_edge(i)));
    }
    // Anomaly mode looks at the gradient after each of eager mode's nodes.
    variable_list results = Run(grads, saved, numbers, !autograd::AnomalyMode::is_enabled());
    SeparateOverlapping(results);
    return results;
  }

 private:
  static constexpr int64_t kKeptOnContext = -1;
  static int64_t BitOfInput(size_t input) { return int64_t{1} << std::min<size_t>(input, 62); }

  // Unpacks the tensors that the `wanted` inputs need. The others are left undefined,
  // unless the backward builds a graph.
  variable_list TakeSaved(int64_t wanted) {
    // Torch's own nodes hold this lock while they unpack, too.
    const std::lock_guard lock(mutex_);
    has_freed_ = frees_what_it_reads_.exchange(false);
    variable_list tensors(saved_.size());
    for (size_t i = 0, kept = 0; i < saved_.size(); ++i) {
      if (sources_[i] == Source::kKept) {
        tensors[i] = Kept(kept++);
      } else if (readers_[i] & wanted) {
        tensors[i] = saved_[i].unpack(getptr());
        if (has_freed_) saved_[i].reset_data();
      } else if (wanted != 0 && c10::GradMode::is_enabled()) {
        tensors[i] = UnpackIfIntact(saved_[i]);
      }
    }
    return tensors;
  }

  // A second derivative may be for other inputs than the first, and so may read any saved tensor.
  // One that has been freed or overwritten is an error only if that happens.
  at::Tensor UnpackIfIntact(const autograd::SavedVariable& saved) {
    try {
      return saved.unpack(getptr());
    } catch (const c10::Error&) {
      return {};
    }
  }

  // A tensor that stands for an input in a second derivative, since the input may be gone by now.
  static at::Tensor TensorWithHistory(const autograd::Edge& edge) {
    const autograd::InputMetadata& input = edge.function->input_metadata(edge.input_nr);
    const at::Tensor tensor =
        at::zeros({}, input.options()).expand_symint(input.shape_as_dim_vector()).variable_data();
    autograd::impl::set_gradient_edge(tensor, edge);
    return tensor;
  }

  // Autograd takes a gradient's memory for `.grad` unless it sees another reference to that tensor.
  // In eager mode a view is such a reference to its base, but a plan's views are not.
  static void SeparateOverlapping(variable_list& results) {
    std::unordered_multimap<const void*, size_t> by_storage;
    for (size_t i = 0; i < results.size(); ++i) {
      at::Tensor& result = results[i];
      if (!result.defined() || !IsPlain(*result.unsafeGetTensorImpl())) continue;
      if (result.storage().use_count() == 1) continue;
      const auto [first, last] = by_storage.equal_range(result.storage().unsafeGetStorageImpl());
      const bool overlaps = std::any_of(first, last, [&](const auto& earlier) {
        const at::Tensor& other = results[earlier.second];
        const at::MemOverlapStatus status = at::get_overlap_status(result, other);
        return !result.is_same(other) && status != at::MemOverlapStatus::No &&
               status != at::MemOverlapStatus::TooHard;
      });
      if (overlaps) {
        result = result.clone();
      } else {
        by_storage.emplace(result.storage().unsafeGetStorageImpl(), i);
      }
    }
  }

  std::vector<int64_t> readers_;
  std::atomic<bool> frees_what_it_reads_ = false;
  bool has_freed_ = false;
};

}  // namespace tff
