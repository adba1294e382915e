#include "checkpoint/bind.h"

#include <set>
#include <unordered_map>

#include "checkpoint/join.h"
#include "checkpoint/quantization.h"
#include "checkpoint/rule_finder.h"
#include "checkpoint/schemes.h"
#include "core/errors.h"

namespace tpload {
namespace {

/// Each stored name's slices, in the order in which the names first appear.
class SliceGroups {
 public:
  explicit SliceGroups(Catalog& catalog) {
    const bool sharded = catalog.shards.size() > 1;
    std::unordered_map<std::string_view, int> group_of;
    for (int shard = 0; shard < std::ssize(catalog.shards); ++shard) {
      for (StoredTensor& tensor : catalog.shards[shard]) {
        const int group =
            sharded ? group_of.try_emplace(tensor.name, size()).first->second : size();
        if (group == size()) names_.push_back(&tensor.name);
        if (sharded) slices_of_.resize(names_.size());
        (sharded ? slices_of_[group] : lone_).push_back({shard, &tensor});
      }
    }
  }

  int size() const { return static_cast<int>(names_.size()); }
  const std::vector<const std::string*>& names() const { return names_; }

  std::span<const ShardSlice> operator[](int group) const {
    return lone_.empty() ? std::span(slices_of_[group]) : std::span(lone_).subspan(group, 1);
  }

 private:
  std::vector<const std::string*> names_;
  std::vector<std::vector<ShardSlice>> slices_of_;
  std::vector<ShardSlice> lone_;  ///< In their place if there is one shard, to save allocations.
};

class Binder {
 public:
  Binder(Catalog& catalog, Checkpoint& checkpoint)
      : catalog_(catalog), checkpoint_(checkpoint), groups_(catalog), rules_(groups_.size(), -1) {}

  void bind() {
    checkpoint_.skipped = std::move(catalog_.skipped);
    checkpoint_.tensors.reserve(groups_.size());
    if (checkpoint_.model) {
      match_rules(*checkpoint_.model);
      release_unknown_schemes();
      assign_groups();
      find_stored_modules(*checkpoint_.model);
      add_ruled();
      for (ModelTensor& tensor : checkpoint_.model->tensors)
        tensor.expected &= !is_left_out(tensor);
    }
    for (int group = 0; group < groups_.size(); ++group) {
      if (rules_[group] < 0) add_unruled(groups_[group]);
    }
    mark_quantized_parts(checkpoint_.tensors);
  }

 private:
  void match_rules(Model& model) {
    DetectedLayout detected = within(printable(catalog_.folder), [&] {
      return detect_layout(model, groups_.names(), catalog_.layout);
    });
    finder_ = std::move(detected.finder);
    rules_ = std::move(detected.rules);
    checkpoint_.layout = finder_->layout();
    const std::vector<StoredCompanion> companions = find_companions();
    if (companions.empty()) return;
    add_companions(model, checkpoint_.config, companions);
    finder_ = RuleFinder(model, checkpoint_.layout);
    for (int group = 0; group < groups_.size(); ++group)
      rules_[group] = finder_->find(*groups_.names()[group]);
  }

  std::vector<StoredCompanion> find_companions() const {
    std::vector<StoredCompanion> companions;
    std::vector<std::optional<DType>> dtypes(finder_->size());
    for (int group = 0; group < groups_.size(); ++group) {
      if (rules_[group] >= 0) dtypes[rules_[group]] = groups_[group].front().tensor->dtype;
    }
    for (int group = 0; group < groups_.size(); ++group) {
      if (rules_[group] >= 0) continue;
      const StoredTensor& stored = *groups_[group].front().tensor;
      const auto found = finder_->find_weight_of(stored.name);
      if (!found) continue;
      const bool stacked = finder_->is_stacked(found->first);
      const Dims shape = stacked ? without_first(stored.shape) : stored.shape;
      for (const int weight : finder_->model_rules(found->first))
        companions.push_back({weight, found->second, shape, stored.dtype, dtypes[found->first]});
    }
    return companions;
  }

  /// Values that a quantiser has packed in a way of its own load whole, in their weight's place.
  void release_unknown_schemes() {
    if (!checkpoint_.config.is_quantized()) return;
    const Schemes schemes(checkpoint_.config);
    for (int group = 0; group < groups_.size(); ++group) {
      const StoredTensor& stored = *groups_[group].front().tensor;
      const int rule = rules_[group];
      if (is_castable(stored.dtype) || groups_[group].size() > 1 ||
          (rule >= 0 && stored.shape == finder_->described(rule).shape)) {
        continue;
      }
      const std::string module = stored.name.substr(0, stored.name.rfind('.'));
      if (schemes.of(module, true).form != Scheme::Form::unknown) continue;
      rules_[group] = -1;
      replaced_.insert(finder_->find(module + ".weight"));
    }
  }

  void assign_groups() {
    group_of_.assign(finder_->size(), -1);
    for (int group = 0; group < groups_.size(); ++group) {
      const int rule = rules_[group];
      if (rule < 0) continue;
      if (group_of_[rule] >= 0) {
        throw failure("tensors ", in_quotes(*groups_.names()[group_of_[rule]]), " and ",
                      in_quotes(*groups_.names()[group]), " are both ", in_quotes(name(rule)),
                      "; remove one from the checkpoint");
      }
      group_of_[rule] = group;
    }
  }

  void find_stored_modules(const Model& model) {
    is_stored_.resize(model.modules.size());
    for (const int rule : rules_) {
      if (rule < 0) continue;
      for (int at = finder_->described(rule).module; at >= 0 && !is_stored_[at];
           at = model.modules[at].parent) {
        is_stored_[at] = true;
      }
    }
  }

  /// Whether it lies in an optional module of which nothing is stored.
  bool is_left_out(const ModelTensor& tensor) const {
    const int optional = checkpoint_.model.value().optional_module_of(tensor);
    return optional >= 0 && !is_stored_[optional];
  }

  /// A tie holds where its tensor is stored once, under whichever of its names.
  void add_ruled() {
    std::vector<LogicalTensor>& tensors = checkpoint_.tensors;
    for (int rule = 0; rule < finder_->size(); ++rule) {
      const int first = finder_->described(rule).tied_to;
      if (first < 0 || group_of_[rule] < 0) continue;
      stored_members_.emplace(rule, joined(rule));
      first_members_.emplace(first, rule);
    }
    std::vector<int> position(finder_->size(), -1);
    for (int rule = 0; rule < finder_->size(); ++rule) {
      if (is_left_out(finder_->described(rule)) && !first_members_.contains(rule)) continue;
      const int first = finder_->described(rule).tied_to;
      if (first >= 0) {
        if (position[first] >= 0) add_member(rule, first, tensors[position[first]]);
      } else if (group_of_[rule] >= 0 || first_members_.contains(rule)) {
        position[rule] = static_cast<int>(tensors.size());
        tensors.push_back(group_of_[rule] >= 0 ? joined(rule) : from_member(rule));
      } else if (finder_->described(rule).is_required() && !replaced_.contains(rule)) {
        checkpoint_.missing.push_back(name(rule));
      }
    }
  }

  LogicalTensor joined(int rule) {
    LogicalTensor tensor =
        join_shards(groups_[group_of_[rule]], finder_->described(rule), catalog_);
    tensor.rule = finder_->model_rule(rule);
    return tensor;
  }

  /// The first tensor of a tie that is stored under another of its names.
  LogicalTensor from_member(int rule) const {
    const int member = first_members_.at(rule);
    LogicalTensor tensor = stored_members_.at(member);
    tensor.name = sibling_name(tensor.name, member, rule);
    tensor.rule = finder_->model_rule(rule);
    return tensor;
  }

  void add_member(int rule, int first, LogicalTensor& owner) {
    const auto same = [](const Piece& a, const Piece& b) {
      return a.file == b.file && a.view == b.view;
    };
    const auto stored = stored_members_.find(rule);
    if (stored == stored_members_.end()) {
      owner.ties.push_back({sibling_name(owner.name, first, rule), finder_->model_rule(rule)});
    } else if (std::ranges::equal(stored->second.pieces, owner.pieces, same)) {
      owner.ties.push_back({stored->second.name, stored->second.rule});
    } else {
      checkpoint_.tensors.push_back(std::move(stored->second));
    }
  }

  /// The name of an unstored tensor, under the same wrappers as a stored one.
  std::string sibling_name(const std::string& stored, int stored_rule, int rule) const {
    const std::string& plain = name(stored_rule);
    const std::size_t wrappers = stored.ends_with(plain) ? stored.size() - plain.size() : 0;
    return stored.substr(0, wrappers) + name(rule);
  }

  void add_unruled(std::span<const ShardSlice> slices) {
    StoredTensor& stored = *slices.front().tensor;
    if (checkpoint_.model && is_ignored(*checkpoint_.model, stored.name)) {
      checkpoint_.skipped.push_back(stored.name);
      return;
    }
    if (slices.size() > 1) {
      throw refusal("tensor ", in_quotes(stored.name), " is in ", slices.size(),
                    " shards, and no rule says how to join them: ",
                    checkpoint_.model ? "add it to a --model file (see docs/adding-a-model.md)"
                                      : no_architecture_advice(checkpoint_));
    }
    checkpoint_.tensors.push_back(
        {std::move(stored.name), stored.dtype, stored.shape, std::move(stored.pieces)});
  }

  const std::string& name(int rule) const { return finder_->described(rule).name; }

  Catalog& catalog_;
  Checkpoint& checkpoint_;
  SliceGroups groups_;
  std::optional<RuleFinder> finder_;
  std::vector<int> rules_;       ///< By group; -1 where there is none.
  std::vector<int> group_of_;    ///< By rule; -1 where nothing is stored.
  std::vector<bool> is_stored_;  ///< By module: whether any tensor in it is.
  std::set<int> replaced_;  ///< Rules of weights in whose place an unknown scheme's tensors lie.

  std::map<int, LogicalTensor> stored_members_;  ///< Tensors tied to an earlier one, by rule.
  std::map<int, int> first_members_;             ///< The first of those for each tie.
};

}  // namespace

void bind_tensors(Catalog catalog, Checkpoint& checkpoint) { Binder(catalog, checkpoint).bind(); }

}  // namespace tpload
