#include "placement/process_map.h"

#include <list>
#include <set>

namespace tpload {
namespace {

class OrderedFiller {
 public:
  OrderedFiller(const ModuleTree& tree, const Budgets& budgets)
      : tree_(tree),
        budgets_(budgets),
        current_(budgets.begin()),
        used_(tree.no_bytes()),
        assignment_(tree.nodes.size()) {
    std::ranges::copy(tree.children(0), std::back_inserter(queue_));
    for (const ShortList<int>& names : tree.names_of) {
      if (names.size() > 1) ties_.emplace_back(names.begin(), names.end());
    }
    for (std::vector<int>& tie : ties_) {
      std::ranges::sort(tie, {}, [&](int node) { return tree.nodes[node].name; });
    }
  }

  Assignment fill() {
    find_largest_layers(true);
    while (!queue_.empty()) {
      const int item = queue_.front();
      queue_.pop_front();
      largest_.erase(largest_.lower_bound(item), largest_.lower_bound(tree_.nodes[item].end));
      if (largest_.empty()) find_largest_layers(false);
      treat(item);
    }
    return std::move(assignment_);
  }

 private:
  /// A queued node that holds another name of a tensor in the item at hand.
  struct Partner {
    int node = 0;
    int member = 0;
  };

  void treat(int item) {
    const std::vector<Partner> partners = partners_of(item);
    const RankBytes alone = used_ + tree_.bytes(item);
    RankBytes with_ties = alone;
    for (const auto& [node, member] : partners) {
      with_ties += tree_.bytes(node) - tree_.bytes(member);
    }
    if (with_ties.max() <= limit()) {
      used_ = with_ties;
      return put(item, partners);
    }
    const auto splittable = std::ranges::find_if(partners, [&](const Partner& partner) {
      return tree_.nodes[partner.node].is_splittable();
    });
    queue_.push_front(item);
    if (alone.max() <= limit() && splittable != partners.end()) {
      split(splittable->node);
    } else if (alone.max() >= limit() && tree_.nodes[item].is_splittable()) {
      split(item);
    } else {
      ++current_;
      used_ = 0;
    }
  }

  int64_t limit() const {
    if (current_ == budgets_.end()) return INT64_MAX;
    const bool runs_offloaded = current_ == budgets_.begin() || current_->first == Home::cpu();
    return current_->second - (runs_offloaded ? largest_bytes_ : 0);
  }

  void put(int item, const std::vector<Partner>& partners) {
    const Home home = current_ == budgets_.end() ? Home::disk() : current_->first;
    assignment_[item] = home;
    for (const Partner& partner : partners) {
      assignment_[partner.node] = home;
      queue_.remove(partner.node);
    }
  }

  void split(int node) {
    const std::vector<int> children = tree_.children(node);
    queue_.insert(queue_.erase(std::ranges::find(queue_, node)), children.begin(), children.end());
    find_largest_layers(false);
  }

  std::vector<Partner> partners_of(int item) const {
    std::vector<Partner> partners;
    const auto inside = [&](int member) { return tree_.is_within(member, item); };
    for (const std::vector<int>& tie : ties_) {
      if (std::ranges::none_of(tie, inside)) continue;
      for (const int member : tie) {
        const auto holder =
            std::ranges::find_if(queue_, [&](int node) { return tree_.is_within(member, node); });
        if (holder != queue_.end()) partners.push_back({*holder, member});
      }
    }
    return partners;
  }

  void find_largest_layers(bool with_bare_tensors) {
    largest_bytes_ = 0;
    largest_.clear();
    for (const int node : queue_) consider_layers(node, with_bare_tensors);
  }

  void consider_layers(int number, bool even_a_tensor) {
    const ModuleTree::Node& node = tree_.nodes[number];
    if (node.kind != ModuleTree::Node::Kind::module && !even_a_tensor) return;
    if (node.is_splittable()) {
      for (const int child : tree_.children(number)) consider_layers(child, false);
      return;
    }
    const int64_t bytes = tree_.bytes(number).max();
    if (bytes > largest_bytes_) largest_.clear();
    if (bytes >= largest_bytes_) largest_.insert(number);
    largest_bytes_ = std::max(largest_bytes_, bytes);
  }

  const ModuleTree& tree_;
  const Budgets& budgets_;
  Budgets::const_iterator current_;  ///< Past the end lies the disk.
  RankBytes used_;
  std::list<int> queue_;
  std::vector<std::vector<int>> ties_;
  std::set<int> largest_;
  int64_t largest_bytes_ = 0;
  Assignment assignment_;
};

/// The mean size of the innermost modules whose tensors count.
int64_t mean_leaf_bytes(const ModuleTree& tree) {
  int64_t total = 0;
  int64_t count = 0;
  std::vector<bool> is_outer(tree.nodes.size());
  for (int node = static_cast<int>(tree.nodes.size()) - 1; node > 0; --node) {
    if (tree.nodes[node].kind != ModuleTree::Node::Kind::module) continue;
    const int64_t bytes = tree.bytes(node).max();
    if (bytes == 0) continue;
    is_outer[tree.nodes[node].parent] = true;
    if (is_outer[node]) continue;
    total += bytes;
    ++count;
  }
  return total / std::max<int64_t>(count, 1);
}

/// The largest among the first modules of each class that stays whole.
int64_t first_block_bytes(const ModuleTree& tree) {
  int64_t largest = 0;
  std::set<std::string_view> seen;
  for (int node = 0; node < std::ssize(tree.nodes); ++node) {
    if (tree.nodes[node].no_split && seen.insert(tree.nodes[node].class_name).second) {
      largest = std::max(largest, tree.bytes(node).max());
    }
  }
  return largest;
}

}  // namespace

Assignment fill_in_order(const ModuleTree& tree, const Budgets& budgets) {
  return OrderedFiller(tree, budgets).fill();
}

Budgets balanced_budgets(const ModuleTree& tree, Budgets budgets, bool low_zero) {
  std::vector<int64_t*> stages;
  for (auto& [home, bytes] : budgets) {
    if (home.is_stage() && bytes > 0) stages.push_back(&bytes);
  }
  if (stages.size() < 2) return budgets;
  const int64_t total = tree.bytes(0).max();
  const int64_t slack = std::max(first_block_bytes(tree), mean_leaf_bytes(tree));
  const int64_t share = total / (std::ssize(stages) - (low_zero ? 1 : 0)) + slack + slack / 4;
  for (std::size_t i = low_zero ? 1 : 0; i + 1 < stages.size(); ++i) {
    *stages[i] = std::min(*stages[i], share);
  }
  if (!low_zero) return budgets;
  int64_t left = total;
  for (std::size_t i = 1; i < stages.size(); ++i) left -= std::min(left, *stages[i]);
  *stages[0] = std::min(*stages[0], left);
  return budgets;
}

}  // namespace tpload
