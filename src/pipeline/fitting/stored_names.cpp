#include "pipeline/fitting/stored_names.h"

#include "model/names.h"

namespace tpload {

StoredNames::StoredNames(const Checkpoint& checkpoint, const std::string& base_prefix)
    : checkpoint_(checkpoint), prefix_(base_prefix) {
  const auto for_each_name = [&](const auto& visit) {
    for (std::size_t i = 0; i < checkpoint.tensors.size(); ++i) {
      const LogicalTensor& tensor = checkpoint.tensors[i];
      visit(i, tensor.name, tensor.rule);
      for (const auto& tie : tensor.ties) visit(i, tie.name, tie.rule);
    }
  };
  // A name as stored wins over any that is derived from another.
  for_each_name([&](std::size_t i, const std::string& name, int) { tensors_.emplace(name, i); });
  for_each_name([&](std::size_t i, const std::string& name, int rule) {
    tensors_.emplace(without_wrappers(name), i);
    // In another layout, the tensor of a rule may have its rows in another order.
    if (checkpoint.model && rule >= 0 && checkpoint.layout == "hf")
      tensors_.emplace(checkpoint.model->tensors[rule].name, i);
  });
  if (!checkpoint.model) return;
  if (prefix_.empty()) prefix_ = checkpoint.model->architecture.base_prefix;
  for (const ModelTensor& tensor : checkpoint.model->tensors) {
    if (tensor.computed) computed_.insert(tensor.name);
  }
}

std::vector<std::string> StoredNames::spellings(const std::string& name) const {
  const std::string plain = without_wrappers(name);
  std::vector<std::string> all{name, plain, dotted(prefix_, plain)};
  if (plain.starts_with(prefix_ + '.')) all.push_back(plain.substr(prefix_.size() + 1));
  return all;
}

std::optional<std::size_t> StoredNames::find(const std::string& name) const {
  for (const std::string& spelling : spellings(name)) {
    if (const auto found = tensors_.find(spelling); found != tensors_.end()) return found->second;
  }
  return std::nullopt;
}

bool StoredNames::is_among(const std::string& name,
                           const std::unordered_set<std::string>& names) const {
  return std::ranges::any_of(spellings(name),
                             [&](const auto& spelling) { return names.contains(spelling); });
}

bool StoredNames::is_computed(const std::string& name) const {
  if (!checkpoint_.model) return false;
  return is_among(name, computed_) ||
         std::ranges::any_of(checkpoint_.model->architecture.ignored,
                             [&](const auto& part) { return has_components(name, part); });
}

}  // namespace tpload
