#include "placement/module_tree.h"

#include <memory_resource>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/errors.h"

namespace tpload {
namespace {

using NodeKind = ModuleTree::Node::Kind;

/// A name from a file may have any number of dots; modules nest no deeper than this.
constexpr int kDeepestModule = 32;

std::string_view last_component(std::string_view name) { return name.substr(name.rfind('.') + 1); }

/// Where no architecture gives the order, embeddings are taken to come first, and heads last.
int guessed_position(std::string_view name) {
  const auto has = [&](std::string_view part) { return has_components(name, part); };
  if (has("lm_head") || name.starts_with("output.") || has("embed_out")) return 2;
  const bool embeds = name.find("embed") != std::string_view::npos;
  return embeds || has("wte") || has("wpe") || has("shared") ? 0 : 1;
}

std::set<std::string> no_split_classes(const Checkpoint& checkpoint,
                                       const std::vector<std::string>& no_split) {
  std::set<std::string> known;
  if (checkpoint.model) {
    const auto& own = checkpoint.model->architecture.no_split;
    if (no_split.empty()) return {own.begin(), own.end()};
    for (const Module& module : checkpoint.model->modules) known.insert(module.class_name);
    known.erase("");
  }
  std::set<std::string> classes(no_split.begin(), no_split.end());
  classes.erase("none");
  for (const std::string& name : classes) {
    if (known.contains(name)) continue;
    throw refusal("--no-split: the architecture names no module class ", in_quotes(name),
                  suggest(name, {known.begin(), known.end()}));
  }
  return classes;
}

/// The name of the module that a tensor lies in.
std::string_view module_part(std::string_view name) {
  std::size_t end = 0;
  std::size_t dot = name.find('.');
  for (int depth = 0; dot != std::string_view::npos && depth < kDeepestModule; ++depth) {
    end = std::exchange(dot, name.find('.', dot + 1));
  }
  return name.substr(0, end);
}

/// Gathers nodes in any order, and then numbers them.
class TreeBuilder {
 public:
  TreeBuilder(const Checkpoint& checkpoint, const Placement& placement)
      : checkpoint_(checkpoint),
        model_(checkpoint.model ? &*checkpoint.model : nullptr),
        uses_model_names_(model_ != nullptr && checkpoint.layout == "hf"),
        placed_(placement.tensors),
        model_dtype_(placement.model_dtype.value_or(DType::float32)),
        tree_{.names_of = std::vector<ShortList<int>>(placed_.size()),
              .sizes = {RankBytes(static_cast<std::size_t>(placement.mesh.tp))}},
        drafts_(1) {
    modules_.emplace("", 0);
  }

  ModuleTree build(const std::vector<std::string>& no_split) {
    if (model_ != nullptr) add_model();
    add_unruled();
    mark_classes(no_split_classes(checkpoint_, no_split), &ModuleTree::Node::no_split);
    if (!mark_classes(no_split_classes(checkpoint_, {}), &ModuleTree::Node::is_layer)) {
      mark_numbered(0, no_split.empty());
    }
    tree_.nodes.reserve(drafts_.size());
    number(0, -1);
    return std::move(tree_);
  }

 private:
  /// A node whose children form a chain, which ends at 0.
  struct Draft : ModuleTree::Node {
    int first_child = 0;
    int last_child = 0;
    int next_sibling = 0;
  };

  int add_child(int parent, std::string_view name, NodeKind kind, int tensor = -1) {
    const int draft = static_cast<int>(drafts_.size());
    drafts_.push_back({{name, kind, tensor, parent}});
    Draft& above = drafts_[parent];
    (above.first_child == 0 ? above.first_child : drafts_[above.last_child].next_sibling) = draft;
    above.last_child = draft;
    above.has_modules |= kind == NodeKind::module;
    return draft;
  }

  /// Makes it if it is new, along with those above it.
  int module_named(std::string_view name) {
    const auto [known, fresh] = modules_.try_emplace(name);
    int& draft = known->second;
    if (fresh) draft = add_child(module_named(module_part(name)), name, NodeKind::module);
    return draft;
  }

  int add_leaf(std::string_view name, NodeKind kind, int tensor = -1) {
    return add_child(module_named(module_part(name)), name, kind, tensor);
  }

  /// A map speaks of the model, whatever wrappers, prefix or old spelling the stored name has.
  int add_ruled(std::string_view stored, const ModelTensor& described, int tensor) {
    const int leaf = uses_model_names_ ? add_child(model_draft(described.module), described.name,
                                                   NodeKind::stored, tensor)
                                       : add_leaf(stored, NodeKind::stored, tensor);
    drafts_[leaf].is_optional = model_->optional_module_of(described) >= 0;
    return leaf;
  }

  /// An optional module has a node only if it is stored.
  int model_draft(int module) {
    int& draft = model_drafts_[module];
    if (draft < 0) draft = module_named(model_->modules[module].name);
    return draft;
  }

  struct RuledName {
    int rule = 0;
    int tensor = 0;
    std::string_view name;
  };

  std::vector<RuledName> names_by_rule() const {
    std::vector<RuledName> names;
    names.reserve(checkpoint_.tensors.size());
    for (int i = 0; i < std::ssize(checkpoint_.tensors); ++i) {
      const LogicalTensor& tensor = checkpoint_.tensors[i];
      if (tensor.rule < 0) continue;
      names.push_back({tensor.rule, i, tensor.name});
      for (const auto& tie : tensor.ties) names.push_back({tie.rule, i, tie.name});
    }
    std::ranges::stable_sort(names, {}, &RuledName::rule);
    return names;
  }

  void add_model() {
    drafts_.reserve(model_->modules.size() + model_->tensors.size());
    modules_.reserve(model_->modules.size());
    if (uses_model_names_) {
      model_drafts_.reserve(model_->modules.size());
      for (const Module& module : model_->modules) {
        model_drafts_.push_back(module.optional < 0 ? module_named(module.name) : -1);
      }
    }
    const std::vector<RuledName> names = names_by_rule();
    auto next = names.begin();
    for (int rule = 0; rule < std::ssize(model_->tensors); ++rule) {
      const ModelTensor& described = model_->tensors[rule];
      for (; next != names.end() && next->rule == rule; ++next) {
        ruled_.emplace_back(add_ruled(next->name, described, next->tensor), described.module);
      }
      if (described.computed && described.expected) add_computed(described);
    }
  }

  /// A floating buffer is narrowed along with the model.
  void add_computed(const ModelTensor& tensor) {
    const int64_t own = width(tensor.computed_dtype);
    const int64_t held =
        is_castable(tensor.computed_dtype) ? std::min(own, width(model_dtype_)) : own;
    const int leaf = add_leaf(tensor.name, NodeKind::computed);
    drafts_[leaf].size = add_size(tree_.no_bytes() + tensor.shape.product() * held);
  }

  void add_unruled() {
    std::vector<std::pair<int, int>> order;
    for (int i = 0; i < std::ssize(checkpoint_.tensors); ++i) {
      const LogicalTensor& tensor = checkpoint_.tensors[i];
      if (tensor.rule < 0) order.emplace_back(guessed_position(tensor.name), i);
    }
    std::ranges::stable_sort(order, [&](const auto& a, const auto& b) {
      if (a.first != b.first) return a.first < b.first;
      return natural_less(checkpoint_.tensors[a.second].name, checkpoint_.tensors[b.second].name);
    });
    for (const auto& [position, i] : order) {
      add_leaf(checkpoint_.tensors[i].name, NodeKind::stored, i);
      for (const auto& tie : checkpoint_.tensors[i].ties) add_leaf(tie.name, NodeKind::stored, i);
    }
  }

  /// A draft's number is above its parent's.
  int common_ancestor(int a, int b) const {
    while (a != b) {
      int& deeper = a > b ? a : b;
      deeper = drafts_[deeper].parent;
    }
    return a;
  }

  /// In any layout, a module of the model is the innermost node that holds all its tensors.
  bool mark_classes(const std::set<std::string>& classes, bool ModuleTree::Node::*mark) {
    std::map<int, int> draft_of;
    for (const auto& [leaf, innermost] : ruled_) {
      for (int at = innermost; at >= 0; at = model_->modules[at].parent) {
        const std::string& class_name = model_->modules[at].class_name;
        if (class_name.empty() || !classes.contains(class_name)) continue;
        if (mark == &ModuleTree::Node::is_layer && model_->modules[at].optional >= 0) continue;
        const int own = uses_model_names_ ? model_draft(at) : drafts_[leaf].parent;
        int& draft = draft_of.try_emplace(at, own).first->second;
        draft = common_ancestor(draft, own);
      }
    }
    for (const auto& [module, draft] : draft_of) {
      drafts_[draft].*mark = true;
      drafts_[draft].class_name = model_->modules[module].class_name;
    }
    return !draft_of.empty();
  }

  /// Without classes to go by, the layers are the outermost modules named by a number.
  void mark_numbered(int draft, bool no_split) {
    Draft& node = drafts_[draft];
    if (node.kind == NodeKind::module && parse_integer(last_component(node.name))) {
      node.is_layer = true;
      node.no_split |= no_split;
      return;
    }
    for (int child = node.first_child; child != 0; child = drafts_[child].next_sibling) {
      mark_numbered(child, no_split);
    }
  }

  int add_size(RankBytes bytes) {
    tree_.sizes.push_back(std::move(bytes));
    return static_cast<int>(tree_.sizes.size()) - 1;
  }

  int stored_size(const PlacedTensor& placed) {
    const Slicing& slicing = *placed.slicing;
    const auto [known, fresh] = stored_sizes_.try_emplace({&slicing, width(placed.dtype)});
    if (!fresh) return known->second;
    RankBytes bytes = tree_.no_bytes();
    for (int index = 0; index < static_cast<int>(bytes.size()); ++index) {
      if (!slicing.is_held_by(index)) continue;
      bytes[index] = slicing.shapes[index].product() * width(placed.dtype);
    }
    return known->second = add_size(std::move(bytes));
  }

  int summed_size(int a, int b) {
    if (a == 0 || b == 0) return a + b;
    const auto [known, fresh] = sums_.try_emplace({a, b});
    if (fresh) known->second = add_size(tree_.sizes[a] + tree_.sizes[b]);
    return known->second;
  }

  /// `tree_.nodes` has room for all, so references into it stay valid.
  int number(int draft, int parent) {
    const int own = static_cast<int>(tree_.nodes.size());
    ModuleTree::Node& node = tree_.nodes.emplace_back(drafts_[draft]);
    node.parent = parent;
    if (node.kind == NodeKind::stored) {
      if (tree_.names_of[node.tensor].empty()) node.size = stored_size(placed_[node.tensor]);
      tree_.names_of[node.tensor].push_back(own);
    }
    for (const NodeKind kind : {NodeKind::stored, NodeKind::module, NodeKind::computed}) {
      for (int at = drafts_[draft].first_child; at != 0; at = drafts_[at].next_sibling) {
        if (drafts_[at].kind != kind) continue;
        node.size = summed_size(node.size, tree_.nodes[number(at, own)].size);
      }
    }
    node.end = static_cast<int>(tree_.nodes.size());
    return own;
  }

  const Checkpoint& checkpoint_;
  const Model* model_;
  bool uses_model_names_;
  std::span<const PlacedTensor> placed_;
  DType model_dtype_;
  ModuleTree tree_;
  std::vector<Draft> drafts_;
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<std::string_view, int> modules_{&arena_};
  std::vector<int> model_drafts_;           ///< By the model's module, if its names are used.
  std::vector<std::pair<int, int>> ruled_;  ///< A draft, and the model's module that it lies in.
  std::map<std::pair<const Slicing*, int64_t>, int> stored_sizes_;  ///< By slicing and width.
  std::map<std::pair<int, int>, int> sums_;
};

}  // namespace

std::vector<int> ModuleTree::children(int node) const {
  std::vector<int> found;
  for (int child = node + 1; child < nodes[node].end; child = nodes[child].end) {
    found.push_back(child);
  }
  return found;
}

std::vector<int> ModuleTree::units() const {
  std::vector<int> found;
  for (int node = 1; node < std::ssize(nodes);) {
    if (nodes[node].is_splittable()) {
      ++node;
    } else {
      found.push_back(node);
      node = nodes[node].end;
    }
  }
  return found;
}

ModuleTree build_module_tree(const Checkpoint& checkpoint, const Placement& placement,
                             const std::vector<std::string>& no_split) {
  return TreeBuilder(checkpoint, placement).build(no_split);
}

}  // namespace tpload
