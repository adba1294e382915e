#include "placement/division.h"

#include <map>
#include <unordered_set>

#include "core/errors.h"

namespace tpload {
namespace {

/// The first tensor of each rule: it stands for all the others.
std::vector<const LogicalTensor*> one_of_each_split(const Checkpoint& checkpoint) {
  std::vector<const LogicalTensor*> examples;
  std::unordered_set<const SplitRule*> seen;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    if (tensor.split && seen.insert(tensor.split.get()).second) examples.push_back(&tensor);
  }
  return examples;
}

std::optional<std::string> first_obstacle(const std::vector<const LogicalTensor*>& examples, int tp,
                                          bool uneven) {
  for (const LogicalTensor* tensor : examples) {
    for (const Split& section : tensor->split->sections) {
      if (const auto obstacle = section.obstacle(tp, uneven)) {
        return cat("tensor ", in_quotes(tensor->name), ": ", *obstacle);
      }
    }
  }
  return std::nullopt;
}

std::vector<std::string> names_without_rule(const Checkpoint& checkpoint) {
  std::vector<std::string> names;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    if (tensor.rule < 0) names.push_back(in_quotes(tensor.name));
  }
  return names;
}

void require_divisible(const Checkpoint& checkpoint, int tp, const Options& options) {
  if (tp == 1) return;
  if (const auto names = names_without_rule(checkpoint); !names.empty()) {
    throw refusal("at tp ", tp, ", no rule says how to split ", join(names, ", ", 3), ": ",
                  checkpoint.model ? "add a rule in a --model file (see docs/adding-a-model.md)"
                                   : no_architecture_advice(checkpoint),
                  ", or load at tp 1");
  }
  const auto obstacle = first_obstacle(one_of_each_split(checkpoint), tp, options.uneven);
  if (!obstacle) return;
  const int limit = std::max(64, 2 * tp);
  const std::vector<int> even = workable_tp_sizes(checkpoint, {}, limit);
  std::vector<int> only_uneven;
  std::ranges::set_difference(workable_tp_sizes(checkpoint, {.uneven = true}, limit), even,
                              std::back_inserter(only_uneven));
  throw refusal("tp ", tp, " cannot split ", *obstacle, ". Sizes that work: ", join(even, ", ", 16),
                only_uneven.empty() ? "" : "; with --uneven also " + join(only_uneven, ", ", 16));
}

}  // namespace

std::vector<int> workable_tp_sizes(const Checkpoint& checkpoint, const Options& options,
                                   int limit) {
  std::vector<int> sizes{1};
  if (!names_without_rule(checkpoint).empty()) return sizes;
  const auto examples = one_of_each_split(checkpoint);
  for (int tp = 2; tp <= limit; ++tp) {
    if (!first_obstacle(examples, tp, options.uneven)) sizes.push_back(tp);
  }
  return sizes;
}

std::vector<std::shared_ptr<const Slicing>> divide_tensors(const Checkpoint& checkpoint, int tp,
                                                           const Options& options) {
  require_divisible(checkpoint, tp, options);
  std::vector<std::shared_ptr<const Slicing>> all;
  std::map<std::pair<const SplitRule*, Dims>, std::shared_ptr<const Slicing>> known;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    auto& slicing = known[{tensor.split.get(), tensor.shape}];
    if (!slicing)
      slicing = std::make_shared<Slicing>(slice_tensor(tensor.shape, tensor.split.get(), tp));
    all.push_back(slicing);
  }
  return all;
}

}  // namespace tpload
