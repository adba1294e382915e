#include "checkpoint/bind.h"

#include <unordered_map>

#include "checkpoint/join.h"
#include "checkpoint/layout.h"
#include "checkpoint/quantization.h"
#include "core/errors.h"

namespace tpload {
namespace {

/// Finds a layout's tensors by their stored names.
class RuleFinder {
 public:
  RuleFinder(const Model& model, const std::string& layout)
      : layout_(build_layout(model, layout)), base_prefix_(model.architecture.base_prefix + '.') {
    if (layout != "hf") leaves_ = model.architecture.layouts.at(layout).leaves;
    for (int rule = 0; rule < std::ssize(layout_.tensors); ++rule) {
      if (!described(rule).computed) rules_.emplace(name(rule), rule);
    }
  }

  const Layout& layout() const { return layout_; }
  const ModelTensor& described(int rule) const { return layout_.tensors[rule].described; }
  const std::string& name(int rule) const { return described(rule).name; }

  /// Its first source among the model's tensors.
  int model_rule(int rule) const { return layout_.tensors[rule].parts.front().source; }

  /// If this is a companion of a quantised weight: that weight's rule, and the companion's leaf.
  std::optional<std::pair<int, std::string>> find_weight_of(std::string stored) const {
    for (const auto& [theirs, own] : leaves_) {
      if (stored.ends_with('.' + own)) stored.replace(stored.rfind('.') + 1, own.size(), theirs);
    }
    const auto companion = split_companion_name(stored);
    const int rule = companion ? find(companion->weight) : -1;
    return rule < 0 ? std::nullopt : std::optional(std::pair(rule, companion->leaf));
  }

  /// -1 if there is none.
  int find(const std::string& stored) const {
    if (const int rule = exactly(stored); rule >= 0) return rule;
    std::string name = without_wrappers(stored);
    // Files from before 2019 name a layer norm's weight and bias as TensorFlow did.
    if (name.ends_with("LayerNorm.gamma")) name.replace(name.rfind('.'), name.size(), ".weight");
    if (name.ends_with("LayerNorm.beta")) name.replace(name.rfind('.'), name.size(), ".bias");
    int rule = std::max(exactly(name), exactly(base_prefix_ + name));
    for (const std::string& prefix : {base_prefix_, std::string("model.")}) {
      if (rule < 0 && name.starts_with(prefix)) rule = exactly(name.substr(prefix.size()));
    }
    return rule;
  }

 private:
  int exactly(const std::string& name) const {
    const auto found = rules_.find(name);
    return found == rules_.end() ? -1 : found->second;
  }

  Layout layout_;
  std::string base_prefix_;
  std::map<std::string, std::string> leaves_;
  std::unordered_map<std::string, int> rules_;
};

/// Each name's slices, in the order in which the names first appear.
std::vector<std::vector<ShardSlice>> group_by_name(Catalog& catalog) {
  std::vector<std::vector<ShardSlice>> groups;
  std::unordered_map<std::string, std::size_t> group_of;
  for (std::size_t shard = 0; shard < catalog.shards.size(); ++shard) {
    for (StoredTensor& tensor : catalog.shards[shard]) {
      std::size_t group = groups.size();
      if (catalog.shards.size() > 1) group = group_of.emplace(tensor.name, group).first->second;
      if (group == groups.size()) groups.emplace_back();
      groups[group].push_back({static_cast<int>(shard), &tensor});
    }
  }
  return groups;
}

bool is_ignored(const Model& model, const std::string& name) {
  return std::ranges::any_of(model.architecture.ignored,
                             [&](const std::string& part) { return has_components(name, part); });
}

/// The layout that explains the most names. A format that knows its layout leaves only that one's
/// variants, whose names start with its own, to choose from.
RuleFinder detect_layout(const Model& model, const Catalog& catalog) {
  const std::vector<StoredTensor>& stored = catalog.shards.front();
  const auto score = [&](const RuleFinder& finder) {
    return std::ranges::count_if(stored, [&](const StoredTensor& tensor) {
      return finder.find(tensor.name) >= 0 || finder.find_weight_of(tensor.name) ||
             is_ignored(model, tensor.name);
    });
  };
  RuleFinder best = within(printable(catalog.folder), [&] {
    return RuleFinder(model, catalog.layout.empty() ? "hf" : catalog.layout);
  });
  int64_t best_score = score(best);
  for (const auto& [layout, spec] : model.architecture.layouts) {
    if (best_score == std::ssize(stored)) break;
    if (!layout.starts_with(catalog.layout)) continue;
    RuleFinder finder(model, layout);
    if (const int64_t matched = score(finder); matched > best_score) {
      best = std::move(finder);
      best_score = matched;
    }
  }
  return best;
}

std::vector<StoredCompanion> find_companions(const RuleFinder& finder,
                                             const std::vector<std::vector<ShardSlice>>& groups) {
  std::vector<StoredCompanion> companions;
  for (const std::vector<ShardSlice>& slices : groups) {
    const StoredTensor& stored = *slices.front().tensor;
    const auto found =
        finder.find(stored.name) < 0 ? finder.find_weight_of(stored.name) : std::nullopt;
    if (!found) continue;
    const LayoutTensor& weight = finder.layout().tensors[found->first];
    Dims shape;
    for (int axis = weight.stacked ? 1 : 0; axis < stored.shape.size(); ++axis)
      shape.push_back(stored.shape[axis]);
    for (const LayoutTensor::Part& part : weight.parts)
      companions.push_back({part.source, found->second, shape});
  }
  return companions;
}

class Binder {
 public:
  Binder(Catalog& catalog, Checkpoint& checkpoint)
      : catalog_(catalog), checkpoint_(checkpoint), groups_(group_by_name(catalog)) {
    if (!checkpoint.model) return;
    Model& model = *checkpoint.model;
    model_ = &model;
    finder_ = detect_layout(model, catalog);
    checkpoint.layout = finder_->layout().name;
    if (const auto companions = find_companions(*finder_, groups_); !companions.empty()) {
      add_companions(model, checkpoint.config, companions);
      finder_ = RuleFinder(model, checkpoint.layout);
    }
    ruled_.resize(finder_->layout().tensors.size());
  }

  void bind() {
    checkpoint_.skipped = std::move(catalog_.skipped);
    for (const std::vector<ShardSlice>& slices : groups_) add(slices);
    for (int rule = 0; rule < std::ssize(ruled_); ++rule) tie(rule);
    checkpoint_.tensors.reserve(ruled_.size() + unruled_.size());
    for (int rule = 0; rule < std::ssize(ruled_); ++rule) {
      const ModelTensor& described = finder_->described(rule);
      if (ruled_[rule]) {
        checkpoint_.tensors.push_back(std::move(*ruled_[rule]));
      } else if (described.expected && !described.computed && described.tied_to < 0) {
        checkpoint_.missing.push_back(finder_->name(rule));
      }
    }
    std::ranges::move(unruled_, std::back_inserter(checkpoint_.tensors));
    mark_quantized_parts(checkpoint_.tensors);
  }

 private:
  void add(const std::vector<ShardSlice>& slices) {
    const std::string& name = slices.front().tensor->name;
    const int rule = finder_ ? finder_->find(name) : -1;
    if (rule < 0) return add_unruled(slices);
    if (ruled_[rule]) {
      throw failure("tensors ", in_quotes(ruled_[rule]->name), " and ", in_quotes(name),
                    " are both ", in_quotes(finder_->name(rule)),
                    "; remove one from the checkpoint");
    }
    ruled_[rule] = join_shards(slices, finder_->described(rule), catalog_);
    ruled_[rule]->rule = finder_->model_rule(rule);
  }

  void add_unruled(const std::vector<ShardSlice>& slices) {
    StoredTensor& stored = *slices.front().tensor;
    if (model_ != nullptr && is_ignored(*model_, stored.name)) {
      checkpoint_.skipped.push_back(stored.name);
      return;
    }
    if (slices.size() > 1) {
      throw refusal("tensor ", in_quotes(stored.name), " is in ", slices.size(),
                    " shards, and no rule says how to join them: ",
                    model_ == nullptr ? no_architecture_advice(checkpoint_)
                                      : "add it to a --model file (see docs/adding-a-model.md)");
    }
    unruled_.push_back(
        {std::move(stored.name), stored.dtype, stored.shape, std::move(stored.pieces)});
  }

  /// A tie holds where its tensor is stored once, under whichever of its names.
  void tie(int rule) {
    const int first = finder_->described(rule).tied_to;
    if (first < 0) return;
    std::optional<LogicalTensor>& member = ruled_[rule];
    std::optional<LogicalTensor>& owner = ruled_[first];
    if (member && !owner) {
      owner = member;
      owner->name = sibling_name(*member, first);
      owner->rule = finder_->model_rule(first);
    }
    const auto same = [](const Piece& a, const Piece& b) {
      return a.file == b.file && a.view == b.view;
    };
    if (!owner || (member && !std::ranges::equal(member->pieces, owner->pieces, same))) return;
    owner->ties.push_back(
        {member ? member->name : sibling_name(*owner, rule), finder_->model_rule(rule)});
    member.reset();
  }

  /// The name of an unstored tensor, under the same wrappers as a stored one.
  std::string sibling_name(const LogicalTensor& stored, int rule) const {
    const std::string& plain = finder_->name(finder_->layout().owner[stored.rule]);
    const std::size_t wrappers =
        stored.name.ends_with(plain) ? stored.name.size() - plain.size() : 0;
    return stored.name.substr(0, wrappers) + finder_->name(rule);
  }

  Catalog& catalog_;
  Checkpoint& checkpoint_;
  std::vector<std::vector<ShardSlice>> groups_;
  const Model* model_ = nullptr;
  std::optional<RuleFinder> finder_;
  std::vector<std::optional<LogicalTensor>> ruled_;
  std::vector<LogicalTensor> unruled_;
};

}  // namespace

std::string without_wrappers(std::string_view name) {
  std::string plain;
  for (const std::string& component : split_text(name, '.')) {
    const bool wraps_model = plain.empty() && (component == "module" || component == "llma");
    const bool wraps_layer = component == "_orig_mod" || component.ends_with("_wrapped_module");
    if (!wraps_model && !wraps_layer) plain = dotted(plain, component);
  }
  return plain;
}

void bind_tensors(Catalog catalog, Checkpoint& checkpoint) { Binder(catalog, checkpoint).bind(); }

}  // namespace tpload
