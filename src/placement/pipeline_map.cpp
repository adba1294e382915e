#include "placement/pipeline_map.h"

#include <numeric>
#include <set>

#include "core/errors.h"

namespace tpload {
namespace {

std::vector<int> layers_of(const ModuleTree& tree) {
  std::vector<int> layers;
  for (int node = 1; node < std::ssize(tree.nodes);) {
    if (tree.nodes[node].is_layer) layers.push_back(node);
    node = tree.nodes[node].is_layer ? tree.nodes[node].end : node + 1;
  }
  return layers;
}

/// As in vLLM, spare layers go to the stages before the last, from the back: the two ends of the
/// pipeline also hold the embedding and the head.
int64_t layers_in_stage(int64_t layers, int64_t stages, int64_t stage) {
  const int64_t before_last = stages - 1 - stage;
  return layers / stages + (before_last >= 1 && before_last <= layers % stages ? 1 : 0);
}

/// Gives a home to each child of `parent` that has no layer in it.
void follow_layers(const ModuleTree& tree, const std::vector<int>& layers, int parent,
                   Assignment& assignment) {
  const auto first_from = [&](int node) { return std::ranges::lower_bound(layers, node); };
  std::optional<Home> home = assignment[*first_from(parent)];
  for (const int child : tree.children(parent)) {
    const auto past = first_from(tree.nodes[child].end);
    if (first_from(child) == past) {
      assignment[child] = home;
      continue;
    }
    if (!tree.nodes[child].is_layer) follow_layers(tree, layers, child, assignment);
    home = assignment[*(past - 1)];
  }
}

/// A part of the model that stays in one piece.
struct Unit {
  int node = 0;
  RankBytes untied;
  std::set<int> ties;  ///< Tensors that have other names too.
  bool has_weights = false;
  bool is_layer = false;
};

std::vector<Unit> units_of(const ModuleTree& tree) {
  std::vector<Unit> units;
  for (const int top : tree.units()) {
    Unit& unit = units.emplace_back(Unit{top, tree.bytes(top)});
    unit.is_layer = tree.nodes[top].is_layer;
    for (int node = top; node < tree.nodes[top].end; ++node) {
      const int tensor = tree.nodes[node].tensor;
      unit.has_weights |= tensor >= 0;
      if (tensor < 0 || tree.names_of[tensor].size() == 1) continue;
      unit.untied -= tree.bytes(node);
      unit.ties.insert(tensor);
    }
  }
  return units;
}

/// What the ranks of one stage hold.
class StageLoad {
 public:
  explicit StageLoad(const ModuleTree& tree) : tree_(tree), used_(tree.no_bytes()) {}

  bool take(const Unit& unit, int64_t limit) {
    RankBytes after = used_ + unit.untied;
    for (const int tensor : unit.ties) {
      if (!ties_.contains(tensor)) after += tree_.tensor_bytes(tensor);
    }
    if (after.max() > limit) return false;
    used_ = after;
    ties_.insert(unit.ties.begin(), unit.ties.end());
    has_weights_ |= unit.has_weights;
    return true;
  }

  /// The same ranks go on in another memory, and still have their ties.
  void change_memory() { used_ = 0; }

  bool has_weights() const { return has_weights_; }

 private:
  const ModuleTree& tree_;
  RankBytes used_;
  std::set<int> ties_;
  bool has_weights_ = false;
};

class Cutter {
 public:
  Cutter(const ModuleTree& tree, int stages, const Budgets& budgets)
      : tree_(tree), units_(units_of(tree)), host_limit_(budget_of(budgets, Home::cpu())) {
    for (int stage = 0; stage < stages; ++stage) {
      limits_.push_back(budget_of(budgets, Home::of_stage(stage)));
    }
  }

  Assignment cut(MapRequest::Strategy strategy, bool may_offload) {
    if (!fits(limits_)) left_for_each_ = &Unit::has_weights;
    if (fits(limits_)) {
      const std::size_t first = strategy == MapRequest::Strategy::balanced_low_0 ? 1 : 0;
      if (first == 1) lower_limits(0, 1);
      if (strategy != MapRequest::Strategy::sequential) lower_limits(first, limits_.size());
    } else if (may_offload) {
      keep_room_for_offloaded();
    }
    const std::vector<Home> homes = fill(limits_).homes;
    Assignment assignment(tree_.nodes.size());
    for (std::size_t i = 0; i < units_.size(); ++i) assignment[units_[i].node] = homes[i];
    return assignment;
  }

 private:
  struct Filling {
    std::vector<Home> homes;  ///< By unit.
    bool fits = true;         ///< Nothing is offloaded, and no stage is empty.
  };

  Filling fill(const std::vector<int64_t>& limits) const {
    Filling filling;
    auto unit = units_.begin();
    int64_t left = std::ranges::count(units_, true, left_for_each_);
    for (int stage = 0; stage < std::ssize(limits); ++stage) {
      const int64_t later_stages = std::ssize(limits) - 1 - stage;
      StageLoad load(tree_);
      for (; unit != units_.end(); ++unit) {
        const bool counts = (*unit).*left_for_each_;
        if ((counts && left <= later_stages) || !load.take(*unit, limits[stage])) break;
        filling.homes.push_back(Home::of_stage(stage));
        left -= counts ? 1 : 0;
      }
      filling.fits &= load.has_weights();
      if (later_stages > 0) continue;
      filling.fits &= unit == units_.end();
      load.change_memory();
      for (; unit != units_.end() && load.take(*unit, host_limit_); ++unit) {
        filling.homes.push_back(Home::cpu());
      }
    }
    filling.homes.resize(units_.size(), Home::disk());
    return filling;
  }

  bool fits(const std::vector<int64_t>& limits) const { return fill(limits).fits; }

  /// Caps the limits of the stages [begin, end) at the least with which the model still fits.
  void lower_limits(std::size_t begin, std::size_t end) {
    Range caps{0, tree_.bytes(0).max()};
    while (caps.size() > 0) {
      const int64_t cap = std::midpoint(caps.begin, caps.end);
      std::vector<int64_t> lower = limits_;
      for (std::size_t i = begin; i < end; ++i) lower[i] = std::min(lower[i], cap);
      if (fits(lower)) {
        limits_ = std::move(lower);
        caps.end = cap;
      } else {
        caps.begin = cap + 1;
      }
    }
  }

  int64_t largest_from(const std::vector<Home>& homes, Home first) const {
    int64_t largest = 0;
    for (std::size_t i = 0; i < units_.size(); ++i) {
      if (homes[i] < first) continue;
      RankBytes bytes = units_[i].untied;
      for (const int tensor : units_[i].ties) bytes += tree_.tensor_bytes(tensor);
      largest = std::max(largest, bytes.max());
    }
    return largest;
  }

  /// Making room offloads more, which may need more room.
  void keep_room_for_offloaded() {
    const int64_t stage_budget = limits_.back();
    const int64_t host_budget = host_limit_;
    for (;;) {
      const std::vector<Home> homes = fill(limits_).homes;
      const int64_t stage = stage_budget - largest_from(homes, Home::cpu());
      const int64_t host = host_budget - largest_from(homes, Home::disk());
      if (stage >= limits_.back() && host >= host_limit_) return;
      limits_.back() = std::min(limits_.back(), stage);
      host_limit_ = std::min(host_limit_, host);
    }
  }

  const ModuleTree& tree_;
  std::vector<Unit> units_;
  std::vector<int64_t> limits_;
  int64_t host_limit_;

  /// A stage leaves one such unit for each later stage: a layer if it can, else any weights.
  bool Unit::*left_for_each_ = &Unit::is_layer;
};

}  // namespace

Assignment deal_layers(const ModuleTree& tree, std::span<const Home> homes) {
  Assignment assignment(tree.nodes.size());
  if (homes.size() == 1) {
    assignment[0] = homes.front();
    return assignment;
  }
  const std::vector<int> layers = layers_of(tree);
  auto layer = layers.begin();
  for (int stage = 0; stage < std::ssize(homes); ++stage) {
    const int64_t count = layers_in_stage(std::ssize(layers), std::ssize(homes), stage);
    if (count == 0) {
      throw refusal(homes[stage].label(), " would be empty: the model has ",
                    counted(std::ssize(layers), "layer"), " for ", homes.size(),
                    " stages; use fewer stages");
    }
    for (int64_t i = 0; i < count; ++i) assignment[*layer++] = homes[stage];
  }
  follow_layers(tree, layers, 0, assignment);
  return assignment;
}

Assignment cut_by_memory(const ModuleTree& tree, int stages, const Budgets& budgets,
                         MapRequest::Strategy strategy, bool may_offload) {
  return Cutter(tree, stages, budgets).cut(strategy, may_offload);
}

std::optional<int> fewest_stages(const ModuleTree& tree, int64_t budget) {
  const std::vector<Unit> units = units_of(tree);
  int stages = 0;
  for (auto unit = units.begin(); unit != units.end(); ++stages) {
    StageLoad load(tree);
    if (!load.take(*unit++, budget)) return std::nullopt;
    while (unit != units.end() && load.take(*unit, budget)) ++unit;
  }
  return stages;
}

}  // namespace tpload
