#include "checkpoint/bind.h"

#include <unordered_map>

#include "checkpoint/join.h"
#include "core/errors.h"

namespace tpload {
namespace {

std::vector<std::string> names_in(const Model& model, const std::string& layout) {
  std::vector<std::string> names;
  for (const ModelTensor& tensor : model.tensors) {
    std::string& name = names.emplace_back(tensor.name);
    if (layout == "hf") continue;
    for (const LayoutSpec::Entry& entry : model.architecture.layouts.at(layout).entries) {
      if (const auto match = entry.sources.front().match_start(tensor.name)) {
        name = dotted(entry.name.fill(match->numbers), match->rest);
        break;
      }
    }
  }
  return names;
}

/// Finds the model's tensors by their names in one layout.
class RuleFinder {
 public:
  RuleFinder(const Model& model, std::string layout)
      : layout_(std::move(layout)),
        base_prefix_(model.architecture.base_prefix + '.'),
        names_(names_in(model, layout_)) {
    for (std::size_t rule = 0; rule < names_.size(); ++rule) {
      if (!model.tensors[rule].computed) rules_.emplace(names_[rule], static_cast<int>(rule));
    }
  }

  const std::string& layout() const { return layout_; }
  const std::string& name(int rule) const { return names_[rule]; }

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

  std::string layout_;
  std::string base_prefix_;
  std::vector<std::string> names_;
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

/// The layout that explains the most names; Hugging Face's if none explains more.
RuleFinder detect_layout(const Model& model, const Catalog& catalog) {
  if (model.architecture.layouts.contains(catalog.layout)) return {model, catalog.layout};
  const std::vector<StoredTensor>& stored = catalog.shards.front();
  const auto score = [&](const RuleFinder& finder) {
    return std::ranges::count_if(stored,
                                 [&](const auto& tensor) { return finder.find(tensor.name) >= 0; });
  };
  RuleFinder best(model, "hf");
  int64_t best_score = score(best);
  for (const auto& [layout, renamings] : model.architecture.layouts) {
    if (best_score == std::ssize(stored)) break;
    RuleFinder finder(model, layout);
    if (const int64_t matched = score(finder); matched > best_score) {
      best = std::move(finder);
      best_score = matched;
    }
  }
  return best;
}

class Binder {
 public:
  Binder(Catalog& catalog, Checkpoint& checkpoint) : catalog_(catalog), checkpoint_(checkpoint) {
    if (!checkpoint.model) return;
    model_ = &*checkpoint.model;
    finder_ = detect_layout(*model_, catalog);
    checkpoint.layout = finder_->layout();
    ruled_.resize(model_->tensors.size());
  }

  void bind() {
    checkpoint_.skipped = std::move(catalog_.skipped);
    for (const std::vector<ShardSlice>& slices : group_by_name(catalog_)) add(slices);
    for (int rule = 0; rule < std::ssize(ruled_); ++rule) tie(rule);
    checkpoint_.tensors.reserve(ruled_.size() + unruled_.size());
    for (int rule = 0; rule < std::ssize(ruled_); ++rule) {
      const ModelTensor& described = model_->tensors[rule];
      if (ruled_[rule]) {
        checkpoint_.tensors.push_back(std::move(*ruled_[rule]));
      } else if (described.expected && !described.computed && described.tied_to < 0) {
        checkpoint_.missing.push_back(finder_->name(rule));
      }
    }
    std::ranges::move(unruled_, std::back_inserter(checkpoint_.tensors));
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
    ruled_[rule] = join_shards(slices, model_->tensors[rule], catalog_);
    ruled_[rule]->rule = rule;
  }

  void add_unruled(const std::vector<ShardSlice>& slices) {
    StoredTensor& stored = *slices.front().tensor;
    const auto names_it = [&](const std::string& part) {
      return has_components(stored.name, part);
    };
    if (model_ != nullptr && std::ranges::any_of(model_->architecture.ignored, names_it)) {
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
    const int first = model_->tensors[rule].tied_to;
    if (first < 0) return;
    std::optional<LogicalTensor>& member = ruled_[rule];
    std::optional<LogicalTensor>& owner = ruled_[first];
    if (member && !owner) {
      owner = member;
      owner->name = sibling_name(*member, first);
      owner->rule = first;
    }
    const auto same = [](const Piece& a, const Piece& b) {
      return a.file == b.file && a.view == b.view;
    };
    if (!owner || (member && !std::ranges::equal(member->pieces, owner->pieces, same))) return;
    owner->ties.push_back({member ? member->name : sibling_name(*owner, rule), rule});
    member.reset();
  }

  /// The name of an unstored tensor, under the same wrappers as a stored one.
  std::string sibling_name(const LogicalTensor& stored, int rule) const {
    const std::string& plain = finder_->name(stored.rule);
    const std::size_t wrappers =
        stored.name.ends_with(plain) ? stored.name.size() - plain.size() : 0;
    return stored.name.substr(0, wrappers) + finder_->name(rule);
  }

  Catalog& catalog_;
  Checkpoint& checkpoint_;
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
