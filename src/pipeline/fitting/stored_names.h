#pragma once

#include <unordered_map>
#include <unordered_set>

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Finds a checkpoint's tensors by the names that a model has for them.
class StoredNames {
 public:
  /// `checkpoint` outlives this. If `base_prefix` is empty, the architecture's is used.
  StoredNames(const Checkpoint& checkpoint, const std::string& base_prefix);

  /// An index into the checkpoint's tensors.
  std::optional<std::size_t> find(const std::string& name) const;

  /// Whether the name, with or without wrappers and the base prefix, is one of `names`.
  bool is_among(const std::string& name, const std::unordered_set<std::string>& names) const;

  /// Whether it is a buffer that, by the architecture, a model makes itself.
  bool is_computed(const std::string& name) const;

 private:
  std::vector<std::string> spellings(const std::string& name) const;

  const Checkpoint& checkpoint_;
  std::string prefix_;
  std::unordered_map<std::string, std::size_t> tensors_;
  std::unordered_set<std::string> computed_;
};

}  // namespace tpload
