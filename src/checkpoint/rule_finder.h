#pragma once

#include <unordered_map>

#include "checkpoint/layout.h"

namespace tpload {

/// What else a stored name may stand for: without wrappers, with or without the base prefix, and in
/// today's spelling.
std::vector<std::string> other_spellings(std::string_view stored, const std::string& base_prefix);

/// Finds a layout's tensors by their stored names. A rule is an index into those tensors. The
/// model must not change while this is in use.
class RuleFinder {
 public:
  RuleFinder(const Model& model, std::string layout);
  RuleFinder(RuleFinder&&) = default;
  RuleFinder& operator=(RuleFinder&&) = default;

  const std::string& layout() const { return name_; }
  int size() const;
  const ModelTensor& described(int rule) const;
  bool is_stacked(int rule) const { return layout_ && layout_->tensors[rule].stacked; }

  /// Indexes into the model's tensors: the first source, and all of them.
  int model_rule(int rule) const;
  std::vector<int> model_rules(int rule) const;

  /// -1 if there is none.
  int find(const std::string& stored) const;

  /// If this is a companion of a quantised weight: that weight's rule, and the companion's leaf.
  std::optional<std::pair<int, std::string>> find_weight_of(std::string stored) const;

 private:
  const Model* model_;
  std::string name_;
  std::optional<Layout> layout_;  ///< Empty for "hf", whose tensors are the model's own.
  std::unordered_map<std::string_view, int> rules_;
};

/// Whether the architecture says to skip a stored tensor that no rule matches.
bool is_ignored(const Model& model, std::string_view stored);

struct DetectedLayout {
  RuleFinder finder;
  std::vector<int> rules;  ///< For each stored name; -1 where there is none.
};

/// The layout that explains the most names. A format that has `declared` its layout leaves only
/// that one's variants, whose names start with its own, to choose from.
DetectedLayout detect_layout(const Model& model, const std::vector<const std::string*>& stored,
                             const std::string& declared);

}  // namespace tpload
