#include "stock.h"

#include <cmath>

#include "targets.h"

namespace tff {
namespace {

// Bad calls must not fill memory.
constexpr int kMostKeysWithoutMatch = 4096;

}  // namespace

StockedPlan::StockedPlan(const Record& description, Link link)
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

const Plan* StockedPlan::On(DLDevice device) {
  const int64_t key[] = {std::bit_cast<int64_t>(device)};
  const std::optional<Plan>* plan = by_device_.Find(key);
  if (plan == nullptr) {
    const std::optional<Record> record = link_(device);
    plan = &by_device_.Insert(key, record ? std::optional(Plan(*record)) : std::nullopt);
  }
  return *plan ? &**plan : nullptr;
}

// Sizes are near by their ratio: 4096 is as far from 2048 as from 8192.
double StockedPlan::Magnitude(size_t part, int64_t bits) const {
  const double value = is_float_.at(part) ? std::bit_cast<double>(bits) : static_cast<double>(bits);
  return std::isfinite(value) ? std::copysign(std::log2(1 + std::fabs(value)), value) : 1024;
}

double StockedPlan::Distance(const int64_t* registers) const {
  if (tuning_key_.empty()) return 0;
  SmallVector<int64_t, 32> key;
  for (int64_t index : tuning_key_) key.push_back(registers[index]);
  if (tuned_for_.Find(key.span()) != nullptr) return 0;
  SmallVector<double, 32> own;
  for (size_t part = 0; part < key.size(); ++part) own.push_back(Magnitude(part, key[part]));
  double nearest = INFINITY;
  for (size_t start = 0; start < magnitudes_.size(); start += key.size()) {
    double distance = 1;  // behind every plan that has the very key
    for (size_t i = 0; i < key.size(); ++i) distance += std::fabs(own[i] - magnitudes_[start + i]);
    nearest = std::min(nearest, distance);
  }
  return nearest;
}

std::pair<std::string, size_t> StockedPlan::Lack(const Plan& plan, Registers& registers) const {
  const size_t failed = plan.program().RunUntilFailure(registers);
  if (failed == plan.program().register_count()) {
    std::string lack = "expected sizes that its kernels were tuned for";
    plan.HasVariants(registers.data(), &lack);
    return {lack, SIZE_MAX};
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

const std::vector<Stock::Match>* Stock::FindMatches(Host& host, ffi::PackedArgs arguments,
                                                    const CallKey& key) {
  const SpelledCall call(host, arguments);
  std::vector<Match> matches;
  for (const StockedPlanRef& stocked : plans_) {
    if (stocked->pattern().Compare(call)) continue;
    if (const Plan* plan = stocked->On(host.Device())) matches.push_back({stocked.get(), plan});
  }
  if (matches.empty()) {
    if (keys_without_match_ >= kMostKeysWithoutMatch) return nullptr;
    ++keys_without_match_;
  }
  return &by_key_.Insert(key.span(), std::move(matches));
}

const Stock::Match* Stock::Choose(Host& host, ffi::PackedArgs arguments, const CallKey& key,
                                  Registers& registers) {
  const std::vector<Match>* matches = by_key_.Find(key.span());
  if (matches == nullptr) [[unlikely]] {
    if ((matches = FindMatches(host, arguments, key)) == nullptr) return nullptr;
  }
  const Match* nearest = nullptr;
  double least = INFINITY;
  for (const Match& match : *matches) {
    if (!match.plan->Serves(registers)) continue;
    const double distance = match.stocked->Distance(registers.data());
    if (distance >= least || !match.plan->HasVariants(registers.data(), nullptr)) continue;
    if (distance == 0) return &match;
    nearest = &match;
    least = distance;
  }
  if (nearest != nullptr && nearest != &matches->back()) nearest->plan->Serves(registers);
  return nearest;
}

std::string Stock::Explain(Host& host, ffi::PackedArgs arguments, Registers& registers) const {
  const SpelledCall call(host, arguments);
  // Of the plan that comes closest: the stage at which it fails, and how far it gets in that.
  std::pair<int, size_t> closest{-1, 0};
  std::string why = "expected a plan for such a call, but there is none";
  const auto consider = [&](int stage, size_t progress, std::string text) {
    if (std::pair(stage, progress) <= closest) return;
    closest = {stage, progress};
    why = std::move(text);
  };
  for (const StockedPlanRef& stocked : plans_) {
    if (const auto difference = stocked->pattern().Compare(call)) {
      consider(0, difference->agreed, difference->text);
    } else if (const Plan* plan = stocked->On(host.Device())) {
      const auto [lack, progress] = stocked->Lack(*plan, registers);
      consider(2, progress, lack + " (the call has " + stocked->pattern().Values(arguments) + ")");
    } else {
      consider(1, 0,
               "expected a device of target " +
                   Field<std::string>(stocked->description(), "target") + ", but the call's is " +
                   TargetsOf(host.Device()).front());
    }
  }
  return why;
}

}  // namespace tff
