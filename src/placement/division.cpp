#include "placement/division.h"

#include <map>
#include <unordered_set>

#include "checkpoint/quantization.h"
#include "checkpoint/schemes.h"
#include "core/errors.h"

namespace tpload {
namespace {

constexpr int kLargestListedTp = 256;

/// Which rule divides each tensor. Under --expert-parallel, experts are dealt whole instead.
class Rules {
 public:
  Rules(const Checkpoint& checkpoint, bool expert_parallel) : expert_parallel_(expert_parallel) {
    std::unordered_set<const SplitRule*> seen;
    for (const LogicalTensor& tensor : checkpoint.tensors) {
      if (const int64_t count = experts(tensor); count > 0) {
        over_experts_.try_emplace(count, SplitRule{0, {{"experts", Split::Kind::rows, count}}});
      }
      if (const SplitRule* rule = of(tensor); rule != nullptr && seen.insert(rule).second)
        examples_.push_back(&tensor);
    }
    if (expert_parallel && over_experts_.empty())
      throw refusal("--expert-parallel: this model has no experts; leave it out");
  }

  const SplitRule* of(const LogicalTensor& tensor) const {
    const int64_t count = experts(tensor);
    return count > 0 ? &over_experts_.at(count) : tensor.split.get();
  }

  /// For a tensor of one expert that is dealt whole: the rank that gets it.
  std::optional<int> sole_holder(const LogicalTensor& tensor, int tp) const {
    if (!expert_parallel_ || !tensor.expert) return std::nullopt;
    const auto [index, count] = *tensor.expert;
    const int64_t fewest = count / tp;
    const int64_t spare = count % tp;  // The first ranks take one more.
    return static_cast<int>(index < spare * (fewest + 1) ? index / (fewest + 1)
                                                         : (index - spare) / fewest);
  }

  std::optional<std::string> first_obstacle(int tp, bool uneven) const {
    for (const LogicalTensor* tensor : examples_) {
      for (const Split& section : of(*tensor)->sections) {
        const auto obstacle = section.obstacle(tp, uneven);
        if (!obstacle) continue;
        const int64_t count = experts(*tensor);
        return cat("tensor ", in_quotes(tensor->name), ": ",
                   count > 0 ? cat(count, " experts do not divide by ", tp) : *obstacle);
      }
    }
    return std::nullopt;
  }

  std::vector<int> workable(bool uneven, int limit) const {
    std::vector<int> sizes;
    for (int tp = 1; tp <= limit; ++tp) {
      if (!first_obstacle(tp, uneven)) sizes.push_back(tp);
    }
    return sizes;
  }

 private:
  int64_t experts(const LogicalTensor& tensor) const {
    if (!expert_parallel_) return 0;
    return tensor.expert ? tensor.expert->count : tensor.stacks_experts ? tensor.shape[0] : 0;
  }

  bool expert_parallel_;
  std::map<int64_t, SplitRule> over_experts_;

  /// The first tensor of each rule stands for the rest.
  std::vector<const LogicalTensor*> examples_;
};

std::vector<std::string> names_without_rule(const Checkpoint& checkpoint) {
  std::vector<std::string> names;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    if (tensor.rule < 0 && !is_cache_scale(tensor)) names.push_back(in_quotes(tensor.name));
  }
  return names;
}

void require_divisible(const Checkpoint& checkpoint, const Rules& rules, int tp, bool uneven) {
  if (tp == 1) return;
  if (const auto names = names_without_rule(checkpoint); !names.empty()) {
    const std::string scheme = Schemes(checkpoint.config).name();
    throw refusal("at tp ", tp, ", no rule says how to split ", join(names, ", ", 3),
                  scheme.empty() ? "" : " of a model quantised as " + in_quotes(scheme), ": ",
                  checkpoint.model ? "add a rule in a --model file (see docs/adding-a-model.md)"
                                   : no_architecture_advice(checkpoint),
                  ", or load at tp 1");
  }
  const auto obstacle = rules.first_obstacle(tp, uneven);
  if (!obstacle) return;
  const int limit = std::max(kLargestListedTp, 2 * tp);
  const std::vector<int> even = rules.workable(false, limit);
  std::vector<int> only_uneven;
  std::ranges::set_difference(rules.workable(true, limit), even, std::back_inserter(only_uneven));
  throw refusal("tp ", tp, " cannot split ", *obstacle, ". Sizes that work: ", join(even, ", ", 16),
                only_uneven.empty() ? "" : "; with --uneven also " + join(only_uneven, ", ", 16));
}

Slicing whole_on_one_rank(const Dims& shape, int holder) {
  Slicing slicing = slice_tensor(shape, nullptr, 1);
  slicing.sole_holder = holder;
  for (Share& share : slicing.shares) share.holders.front().tp_index = holder;
  return slicing;
}

}  // namespace

std::vector<int> workable_tp_sizes(const Checkpoint& checkpoint, Division division) {
  if (!names_without_rule(checkpoint).empty()) return {1};
  return Rules(checkpoint, division.expert_parallel).workable(division.uneven, kLargestListedTp);
}

std::vector<std::shared_ptr<const Slicing>> divide_tensors(const Checkpoint& checkpoint, int tp,
                                                           Division division) {
  const Rules rules(checkpoint, division.expert_parallel);
  require_divisible(checkpoint, rules, tp, division.uneven);
  std::vector<std::shared_ptr<const Slicing>> all;
  all.reserve(checkpoint.tensors.size());
  std::map<std::tuple<const SplitRule*, Dims, std::optional<int>>, std::shared_ptr<const Slicing>>
      known;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    const std::optional<int> holder = rules.sole_holder(tensor, tp);
    auto& slicing = known[{rules.of(tensor), tensor.shape, holder}];
    if (!slicing) {
      slicing =
          std::make_shared<Slicing>(holder ? whole_on_one_rank(tensor.shape, *holder)
                                           : slice_tensor(tensor.shape, rules.of(tensor), tp));
    }
    all.push_back(slicing);
  }
  return all;
}

}  // namespace tpload
