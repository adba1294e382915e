#include <set>

#include "core/text.h"
#include "operations/verify/comparison.h"
#include "operations/verify/verify.h"
#include "pipeline/opened.h"
#include "pipeline/settings.h"

namespace tpload {
namespace {

/// A checkpoint's tensors, and their ties, by the architecture's names for them.
struct NamedTensors {
  explicit NamedTensors(const Checkpoint& checkpoint) {
    const auto name = [&](int rule, const std::string& stored) {
      return rule < 0 ? stored : checkpoint.model->tensors[rule].name;
    };
    for (const LogicalTensor& tensor : checkpoint.tensors) {
      by_name[stored_names.emplace_back(name(tensor.rule, tensor.name))] = &tensor;
      for (const LogicalTensor::Tie& tie : tensor.ties) by_name[name(tie.rule, tie.name)] = &tensor;
    }
  }

  const LogicalTensor* find(const std::string& name) const {
    const auto found = by_name.find(name);
    return found == by_name.end() ? nullptr : found->second;
  }

  std::vector<std::string> stored_names;
  std::map<std::string, const LogicalTensor*> by_name;
};

/// Empty if they are the same. A tensor that a side lacks is null.
std::optional<Finding> difference_found(const std::string& name, const LogicalTensor* ours,
                                        const LogicalTensor* theirs, const Difference& difference) {
  const std::string tensor = "tensor " + in_quotes(name);
  if (ours == nullptr || theirs == nullptr) {
    return Finding{"missing", name,
                   cat(tensor, " is only in the ", ours != nullptr ? "first" : "second")};
  }
  if (ours->shape != theirs->shape) {
    return Finding{"shape", name,
                   cat(tensor, " has shape ", ours->shape, " in the first, and ", theirs->shape,
                       " in the second")};
  }
  const std::string amount = describe(difference, ours->shape.product());
  if (ours->dtype != theirs->dtype) {
    return Finding{"dtype", name,
                   cat(tensor, " is ", ours->dtype, " in the first and ", theirs->dtype,
                       " in the second, and its values differ in ", amount),
                   difference};
  }
  if (difference.elements == 0) return std::nullopt;
  return Finding{"values", name, cat(tensor, " differs in ", amount), difference};
}

}  // namespace

Verdict compare_checkpoints(Job& job, const std::string& path, const std::string& other_path,
                            const Options& options) {
  Options on_host = host_only(options);
  on_host.layout = "hf";
  Opened first(job, path, on_host);
  on_host.adapters.clear();  // The other is what the first should be with them.
  Opened second(job, other_path, on_host);
  const NamedTensors ours(first.checkpoint);
  const NamedTensors theirs(second.checkpoint);
  std::vector<std::string> names = ours.stored_names;
  const std::set<std::string> listed(names.begin(), names.end());
  std::ranges::copy_if(theirs.stored_names, std::back_inserter(names),
                       [&](const std::string& name) { return !listed.contains(name); });

  job.enter("compare", first.checkpoint.bytes());
  std::vector<ComparedPair> pairs(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    const LogicalTensor* a = ours.find(names[i]);
    const LogicalTensor* b = theirs.find(names[i]);
    if (a != nullptr && b != nullptr && a->shape == b->shape)
      pairs[i] = {{{&first.mover, a, a->dtype}, {&second.mover, b, b->dtype}},
                  Box::whole(a->shape)};
  }
  const std::vector<Difference> differences = compare_pairs(first.mover, pairs);
  Verdict verdict{std::ssize(names)};
  add_opening_warnings(first.checkpoint, verdict);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (auto finding =
            difference_found(names[i], ours.find(names[i]), theirs.find(names[i]), differences[i]))
      verdict.errors.push_back(std::move(*finding));
  }
  return verdict;
}

}  // namespace tpload
