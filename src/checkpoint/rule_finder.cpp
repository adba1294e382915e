#include "checkpoint/rule_finder.h"

#include "checkpoint/quantization.h"
#include "core/errors.h"
#include "core/lists.h"

namespace tpload {
namespace {

using NameList = std::vector<const std::string*>;

struct LayoutTrial {
  DetectedLayout layout;
  NameList unexplained;
};

LayoutTrial try_layout(const Model& model, const std::string& name, const NameList& stored) {
  LayoutTrial trial{{RuleFinder(model, name)}};
  auto& [finder, rules] = trial.layout;
  rules.reserve(stored.size());
  for (const std::string* tensor : stored) {
    rules.push_back(finder.find(*tensor));
    if (rules.back() < 0 && !finder.find_weight_of(*tensor) && !is_ignored(model, *tensor))
      trial.unexplained.push_back(tensor);
  }
  return trial;
}

/// Every name that these tensors, or the weights that they accompany, may stand for.
std::vector<std::string> possible_names(const NameList& stored, const std::string& base_prefix) {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    names.push_back(name);
    std::ranges::move(other_spellings(name, base_prefix), std::back_inserter(names));
  };
  for (const std::string* tensor : stored) {
    add(*tensor);
    if (const auto companion = split_companion_name(*tensor)) add(companion->weight);
  }
  return names;
}

/// Building a layout takes far longer than ruling it out.
bool may_give_one_of(const LayoutSpec& spec, const std::vector<std::string>& names) {
  return !spec.leaves.empty() || std::ranges::any_of(names, [&](const std::string& name) {
    return std::ranges::any_of(spec.entries, [&](const LayoutSpec::Entry& entry) {
      return entry.name.match_start(name).has_value();
    });
  });
}

}  // namespace

std::vector<std::string> other_spellings(std::string_view stored, const std::string& base_prefix) {
  std::string name = without_wrappers(stored);
  // Files from before 2019 name a layer norm's weight and bias as TensorFlow did.
  if (name.ends_with("LayerNorm.gamma")) name.replace(name.rfind('.'), name.size(), ".weight");
  if (name.ends_with("LayerNorm.beta")) name.replace(name.rfind('.'), name.size(), ".bias");
  std::vector<std::string> names;
  if (name != stored) names.push_back(name);
  if (!base_prefix.empty()) names.push_back(dotted(base_prefix, name));
  if (name.starts_with(base_prefix + '.')) {
    names.push_back(name.substr(base_prefix.size() + 1));
  } else if (constexpr std::string_view kHolder = "model."; name.starts_with(kHolder)) {
    names.push_back(name.substr(kHolder.size()));
  }
  return names;
}

RuleFinder::RuleFinder(const Model& model, std::string layout)
    : model_(&model), name_(std::move(layout)) {
  if (name_ != "hf") layout_ = build_layout(model, name_);
  rules_.reserve(size());
  for (int rule = 0; rule < size(); ++rule) {
    if (!described(rule).computed) rules_.emplace(described(rule).name, rule);
  }
}

int RuleFinder::size() const {
  return static_cast<int>(layout_ ? layout_->tensors.size() : model_->tensors.size());
}

const ModelTensor& RuleFinder::described(int rule) const {
  return layout_ ? layout_->tensors[rule].described : model_->tensors[rule];
}

int RuleFinder::model_rule(int rule) const {
  return layout_ ? layout_->tensors[rule].parts.front().source : rule;
}

std::vector<int> RuleFinder::model_rules(int rule) const {
  if (!layout_) return {rule};
  return transformed(layout_->tensors[rule].parts, &LayoutTensor::Part::source);
}

int RuleFinder::find(const std::string& stored) const {
  if (const auto found = rules_.find(stored); found != rules_.end()) return found->second;
  for (const std::string& name : other_spellings(stored, model_->architecture.base_prefix)) {
    if (const auto found = rules_.find(name); found != rules_.end()) return found->second;
  }
  return -1;
}

std::optional<std::pair<int, std::string>> RuleFinder::find_weight_of(std::string stored) const {
  if (layout_) {
    for (const auto& [theirs, own] : model_->architecture.layouts.at(name_).leaves) {
      if (stored.ends_with('.' + own)) stored.replace(stored.rfind('.') + 1, own.size(), theirs);
    }
  }
  const auto companion = split_companion_name(stored);
  const int rule = companion ? find(companion->weight) : -1;
  return rule < 0 ? std::nullopt : std::optional(std::pair(rule, companion->leaf));
}

bool is_ignored(const Model& model, std::string_view stored) {
  return std::ranges::any_of(model.architecture.ignored,
                             [&](const std::string& part) { return has_components(stored, part); });
}

DetectedLayout detect_layout(const Model& model, const NameList& stored,
                             const std::string& declared) {
  const std::string first = declared.empty() ? "hf" : declared;
  if (first != "hf" && !model.architecture.layouts.contains(first)) {
    throw refusal("is in the layout ", in_quotes(first), ", which the architecture ",
                  in_quotes(model.architecture.name),
                  " lacks; pass a --model file that defines it");
  }
  LayoutTrial best = try_layout(model, first, stored);
  const auto unexplained = possible_names(best.unexplained, model.architecture.base_prefix);
  for (const auto& [name, spec] : model.architecture.layouts) {
    if (best.unexplained.empty()) break;
    if (name == first || !name.starts_with(declared)) continue;
    if (first == "hf" && !may_give_one_of(spec, unexplained)) continue;
    LayoutTrial trial = try_layout(model, name, stored);
    if (trial.unexplained.size() < best.unexplained.size()) best = std::move(trial);
  }
  return std::move(best.layout);
}

}  // namespace tpload
