#include "plan/precompiled.h"

#include <cmath>

#include "bundle/targets.h"

namespace tff {
namespace {

// Bounds the memory that calls with no matching plan can take up.
constexpr int kMostKeysWithoutMatch = 4096;

}  // namespace

PrecompiledPlan::PrecompiledPlan(const Record& description, Link link)
    : description_(description), pattern_(description), link_(std::move(link)) {
  if (description.count("tuning") == 0) return;
  const auto tuning = Field<Record>(description, "tuning");
  tuning_key_ = ListField<int64_t>(tuning, "key");
  is_float_ = ListField<bool>(tuning, "is_float");
  const bool serves_nearby = Field<bool>(tuning, "serves_nearby");
  for (const auto& words : ListField<ffi::Array<int64_t>>(tuning, "tuned_for")) {
    const std::vector<int64_t> key(words.begin(), words.end());
    tuned_for_.Insert(key, true);
    for (size_t part = 0; serves_nearby && part < tuning_key_.size(); ++part) {
      magnitudes_.push_back(Magnitude(part, key.at(part)));
    }
  }
}

const Plan* PrecompiledPlan::On(DLDevice device) {
  const int64_t key[] = {std::bit_cast<int64_t>(device)};
  const std::optional<Plan>* plan = by_device_.Find(key);
  if (plan == nullptr) {
    const std::optional<Record> record = link_(device);
    plan = &by_device_.Insert(key, record ? std::optional(Plan(*record)) : std::nullopt);
  }
  return *plan ? &**plan : nullptr;
}

// One part of a tuning key on a log scale, so that 4096 is as far from 2048 as from 8192.
double PrecompiledPlan::Magnitude(size_t part, int64_t bits) const {
  const double value = is_float_.at(part) ? std::bit_cast<double>(bits) : static_cast<double>(bits);
  return std::isfinite(value) ? std::copysign(std::log2(1 + std::fabs(value)), value) : 1024;
}

double PrecompiledPlan::Distance(const int64_t* registers) const {
  if (tuning_key_.empty()) return 0;
  SmallVector<int64_t, 32> key;
  for (int64_t index : tuning_key_) key.push_back(registers[index]);
  if (tuned_for_.Find(key.span()) != nullptr) return 0;
  SmallVector<double, 32> own;
  for (size_t part = 0; part < key.size(); ++part) own.push_back(Magnitude(part, key[part]));
  double nearest = INFINITY;
  for (size_t start = 0; start < magnitudes_.size(); start += key.size()) {
    double distance = 1;  // So that a plan tuned for this exact key always wins.
    for (size_t i = 0; i < key.size(); ++i) distance += std::fabs(own[i] - magnitudes_[start + i]);
    nearest = std::min(nearest, distance);
  }
  return nearest;
}

std::pair<std::string, size_t> PrecompiledPlan::MissReason(const Plan& plan,
                                                           Registers& registers) const {
  if (!plan.StateHolds()) {
    return {"expected the globals and attributes that it read when it was precompiled", 0};
  }
  const size_t failed = plan.program().RunUntilFailure(registers);
  if (failed == plan.program().register_count()) {
    std::string miss_reason = "expected sizes that its kernels were tuned for";
    plan.HasVariants(registers.data(), &miss_reason);
    return {miss_reason, SIZE_MAX};
  }
  size_t passed = 0;
  for (const Record& guard : ListField<Record>(description_, "guards")) {
    const auto place = Field<size_t>(guard, "register");
    if (place == failed) {
      return {"expected the guard `" + Field<std::string>(guard, "text") + "` to hold", passed};
    }
    passed += place < failed;
  }
  return {"expected arithmetic that neither overflows nor divides by zero", passed};
}

const std::vector<PrecompiledPlans::Match>* PrecompiledPlans::FindMatches(Framework& framework,
                                                                          ffi::PackedArgs arguments,
                                                                          const CallKey& key) {
  const SpelledCall call(framework, arguments);
  std::vector<Match> matches;
  for (const Ref<PrecompiledPlan>& candidate : plans_) {
    if (candidate->pattern().Compare(call)) continue;
    if (const Plan* plan = candidate->On(framework.Device()))
      matches.push_back({candidate.get(), plan});
  }
  if (matches.empty()) {
    if (keys_without_match_ >= kMostKeysWithoutMatch) return nullptr;
    ++keys_without_match_;
  }
  return &by_key_.Insert(key.span(), std::move(matches));
}

const PrecompiledPlans::Match* PrecompiledPlans::Choose(Framework& framework,
                                                        ffi::PackedArgs arguments,
                                                        const CallKey& key, Registers& registers) {
  const std::vector<Match>* matches = by_key_.Find(key.span());
  if (matches == nullptr) [[unlikely]] {
    if ((matches = FindMatches(framework, arguments, key)) == nullptr) return nullptr;
  }
  const Match* nearest = nullptr;
  double least = INFINITY;
  for (const Match& match : *matches) {
    if (!match.plan->Serves(registers)) continue;
    const double distance = match.candidate->Distance(registers.data());
    if (distance >= least || !match.plan->HasVariants(registers.data(), nullptr)) continue;
    if (distance == 0) return &match;
    nearest = &match;
    least = distance;
  }
  // The plans that were tried later have overwritten the chosen one's registers.
  if (nearest != nullptr && nearest != &matches->back()) nearest->plan->Serves(registers);
  return nearest;
}

std::string PrecompiledPlans::Explain(Framework& framework, ffi::PackedArgs arguments,
                                      Registers& registers) const {
  const SpelledCall call(framework, arguments);
  // The stage at which the closest plan fails (0: pattern, 1: device, 2: guards), and how far it
  // gets in that stage.
  std::pair<int, size_t> closest{-1, 0};
  std::string why = "expected a plan for such a call, but there is none";
  const auto consider = [&](int stage, size_t progress, std::string text) {
    if (std::pair(stage, progress) <= closest) return;
    closest = {stage, progress};
    why = std::move(text);
  };
  for (const Ref<PrecompiledPlan>& candidate : plans_) {
    if (const auto difference = candidate->pattern().Compare(call)) {
      consider(0, difference->agreed, difference->text);
    } else if (const Plan* plan = candidate->On(framework.Device())) {
      const auto [miss_reason, progress] = candidate->MissReason(*plan, registers);
      consider(2, progress,
               miss_reason + " (the call has " + candidate->pattern().Values(arguments) + ")");
    } else {
      consider(1, 0,
               "expected a device of target " +
                   Field<std::string>(candidate->description(), "target") + ", but the call's is " +
                   TargetsOf(framework.Device()).front());
    }
  }
  return why;
}

}  // namespace tff
