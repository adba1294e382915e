#include "placement/module_tree.h"

#include <set>
#include <unordered_map>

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

std::set<std::string> no_split_classes(const Checkpoint& checkpoint, const Options& options) {
  std::set<std::string> known;
  if (checkpoint.model) {
    const auto& own = checkpoint.model->architecture.no_split;
    if (options.no_split.empty()) return {own.begin(), own.end()};
    for (const Module& module : checkpoint.model->modules) known.insert(module.class_name);
    known.erase("");
  }
  std::set<std::string> classes(options.no_split.begin(), options.no_split.end());
  classes.erase("none");
  for (const std::string& name : classes) {
    if (known.contains(name)) continue;
    throw refusal("--no-split: the architecture names no module class ", in_quotes(name),
                  suggest(name, {known.begin(), known.end()}));
  }
  return classes;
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
        tree_{.names_of = std::vector<std::vector<int>>(placed_.size()), .tp = placement.mesh.tp},
        drafts_(1),
        modules_{{"", 0}} {}

  ModuleTree build(const Options& options) {
    if (model_ != nullptr) add_model();
    add_unruled();
    mark_classes(no_split_classes(checkpoint_, options), &ModuleTree::Node::no_split);
    if (!mark_classes(no_split_classes(checkpoint_, {}), &ModuleTree::Node::is_layer)) {
      mark_numbered(0, options.no_split.empty());
    }
    tree_.nodes.reserve(drafts_.size());
    number(0, -1);
    return std::move(tree_);
  }

 private:
  int add_child(int parent, std::string name, NodeKind kind, int tensor = -1) {
    const int draft = static_cast<int>(drafts_.size());
    drafts_.push_back({std::move(name), kind, tensor, parent});
    drafts_[parent].children.push_back(draft);
    drafts_[parent].has_modules |= kind == NodeKind::module;
    return draft;
  }

  /// The module that `name` lies in, made along with those above it.
  int module_above(const std::string& name) {
    int module = 0;
    std::size_t dot = name.find('.');
    for (int depth = 0; dot != std::string::npos && depth < kDeepestModule; ++depth) {
      const auto [known, fresh] = modules_.try_emplace(name.substr(0, dot));
      if (fresh) known->second = add_child(module, known->first, NodeKind::module);
      module = known->second;
      dot = name.find('.', dot + 1);
    }
    return module;
  }

  int add_leaf(const std::string& name, NodeKind kind, int tensor = -1) {
    return add_child(module_above(name), name, kind, tensor);
  }

  /// A map speaks of the model, so a stored name loses its wrappers and gains the base prefix.
  std::string map_name(const std::string& stored, int rule) const {
    if (!uses_model_names_) return stored;
    const ModelTensor& described = model_->tensors[rule];
    return dotted(model_->modules[described.module].name, last_component(stored));
  }

  void add_model() {
    if (uses_model_names_) {
      for (const Module& module : model_->modules) module_above(module.name + '.');
    }
    std::vector<std::vector<std::pair<const std::string*, int>>> by_rule(model_->tensors.size());
    for (int i = 0; i < std::ssize(checkpoint_.tensors); ++i) {
      const LogicalTensor& tensor = checkpoint_.tensors[i];
      if (tensor.rule < 0) continue;
      by_rule[tensor.rule].emplace_back(&tensor.name, i);
      for (const auto& tie : tensor.ties) by_rule[tie.rule].emplace_back(&tie.name, i);
    }
    for (int rule = 0; rule < std::ssize(by_rule); ++rule) {
      for (const auto& [name, tensor] : by_rule[rule]) {
        ruled_.emplace_back(add_leaf(map_name(*name, rule), NodeKind::stored, tensor), rule);
      }
      const ModelTensor& described = model_->tensors[rule];
      if (described.computed && described.expected) add_computed(described);
    }
  }

  /// A floating buffer is narrowed along with the model.
  void add_computed(const ModelTensor& tensor) {
    RankBytes bytes = tree_.no_bytes();
    const int64_t own = width(tensor.computed_dtype);
    bytes = tensor.shape.product() *
            (is_castable(tensor.computed_dtype) ? std::min(own, width(model_dtype_)) : own);
    drafts_[add_leaf(tensor.name, NodeKind::computed)].bytes = bytes;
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
    for (const auto& [leaf, rule] : ruled_) {
      for (int at = model_->tensors[rule].module; at >= 0; at = model_->modules[at].parent) {
        const Module& module = model_->modules[at];
        if (!classes.contains(module.class_name)) continue;
        const int own = uses_model_names_ ? modules_.at(module.name) : drafts_[leaf].parent;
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
    ModuleTree::Node& node = drafts_[draft];
    if (node.kind == NodeKind::module && parse_integer(last_component(node.name))) {
      node.is_layer = true;
      node.no_split |= no_split;
      return;
    }
    for (const int child : node.children) mark_numbered(child, no_split);
  }

  RankBytes stored_bytes(const PlacedTensor& placed) const {
    RankBytes bytes = tree_.no_bytes();
    for (int index = 0; index < tree_.tp; ++index) {
      if (!placed.slicing->is_held_by(index)) continue;
      bytes[index] = placed.slicing->shapes[index].product() * width(placed.dtype);
    }
    return bytes;
  }

  /// `tree_.nodes` has room for all, so references into it stay valid.
  int number(int draft, int parent) {
    const int own = static_cast<int>(tree_.nodes.size());
    ModuleTree::Node& node = tree_.nodes.emplace_back(std::move(drafts_[draft]));
    node.parent = parent;
    if (node.kind != NodeKind::computed) node.bytes = tree_.no_bytes();
    if (node.kind == NodeKind::stored) {
      if (tree_.names_of[node.tensor].empty()) node.bytes = stored_bytes(placed_[node.tensor]);
      tree_.names_of[node.tensor].push_back(own);
    }
    std::ranges::stable_sort(node.children, {}, [&](int child) { return drafts_[child].kind; });
    for (int& child : node.children) {
      child = number(child, own);
      node.bytes += tree_.nodes[child].bytes;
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
  std::vector<ModuleTree::Node> drafts_;
  std::unordered_map<std::string, int> modules_;
  std::vector<std::pair<int, int>> ruled_;  ///< A draft, and the model's tensor that it is.
};

}  // namespace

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
                             const Options& options) {
  return TreeBuilder(checkpoint, placement).build(options);
}

}  // namespace tpload
