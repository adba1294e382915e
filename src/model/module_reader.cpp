#include "model/module_reader.h"

namespace tpload {
namespace {

constexpr int kDeepestModule = 64;
constexpr int kMostNodesRead = 100'000;
constexpr std::string_view kTooDeep = "nests too deeply; does a block use itself?";

/// `true` stands for fp32.
std::optional<DType> read_computed(const SpecField& field) {
  if (!field.raw().is_string()) return field.flag() ? std::optional(DType::float32) : std::nullopt;
  const auto dtype = dtype_from_name(field.text());
  if (!dtype) field.reject("must be true, false or a dtype such as 'int64'");
  return dtype;
}

void move_after(const SpecField& field, std::vector<Architecture::Node>::iterator child,
                std::vector<Architecture::Node>& siblings) {
  Architecture::Node moved = std::move(*child);
  siblings.erase(child);
  const auto before = std::ranges::find(siblings, field.text(), &Architecture::Node::component);
  if (before == siblings.end())
    field.reject(in_quotes(field.text()) + " is not in the same module");
  siblings.insert(before + 1, std::move(moved));
}

}  // namespace

std::vector<Architecture::AxisSpec> ModuleReader::read_shape(const SpecField& field) const {
  std::vector<Architecture::AxisSpec> shape;
  int split_axes = 0;
  for (const SpecField& axis : field.items()) {
    const bool fused = axis.raw().is_array();
    if (!fused && !(axis.raw().is_string() && so_far_.splits.contains(axis.text()))) {
      shape.push_back({read_expression(axis, so_far_)});
      continue;
    }
    shape.push_back(fused ? axis.texts() : Architecture::AxisSpec{axis.text()});
    if (shape.back().empty()) axis.reject("is empty");
    for (const std::string& name : shape.back()) {
      require_key(so_far_.splits, "splits", name, axis);
      if (fused && so_far_.splits.at(name).kind == Split::Kind::vocabulary) {
        axis.reject("a vocabulary cannot be fused");
      }
    }
    if (++split_axes > 1) field.reject("only one axis may be split");
  }
  return shape;
}

void ModuleReader::read_attribute(const std::string& key, const SpecField& field, Node& node,
                                  int depth) {
  if (key == "@shape") {
    node.shape = read_shape(field);
  } else if (key == "@class") {
    node.class_name = field.text();
  } else if (key == "@if") {
    node.condition = read_expression(field, so_far_);
  } else if (key == "@tied_to") {
    node.tied_to = field.text();
  } else if (key == "@tied_if") {
    node.tie_condition = read_expression(field, so_far_);
  } else if (key == "@computed") {
    node.computed = read_computed(field);
  } else if (key == "@expert") {
    node.is_expert = field.flag();
    if (placeholder_in(node.component).empty())
      field.reject("belongs on a repeat, such as 'experts.{experts}'");
  } else if (key == "@stacks_experts") {
    node.stacks_experts = field.flag();
  } else if (key == "@parts") {
    node.parts = field.texts();
    for (const std::string& part : node.parts) require_key(so_far_.parts, "parts", part, field);
  } else if (key == "@use") {
    require_key(blocks_, "blocks", field.text(), field);
    read_node(blocks_.at(field.text()), node, depth + 1);
  } else if (key != "@after") {
    field.reject("unknown key" +
                 suggest(key, {"@shape", "@class", "@if", "@tied_to", "@tied_if", "@computed",
                               "@expert", "@stacks_experts", "@parts", "@use", "@after"}));
  }
}

/// A dotted key walks down the tree, making the modules on its way; null removes a node.
void ModuleReader::read_child(const std::string& key, const SpecField& field, Node& parent,
                              int depth) {
  const std::size_t dot = key.find('.');
  const std::string component = key.substr(0, dot);
  if (depth > kDeepestModule) field.reject(kTooDeep);
  if (component.empty()) field.reject("has an empty component");
  check_placeholder(component, field, so_far_);
  auto child = std::ranges::find(parent.children, component, &Node::component);
  if (child == parent.children.end()) {
    if (field.raw().is_null()) field.reject("removes something that is not there");
    child = parent.children.insert(child, Node{component});
  }
  if (dot != std::string::npos && child->shape)
    field.reject(in_quotes(component) + " is a tensor, not a module");
  if (dot != std::string::npos) return read_child(key.substr(dot + 1), field, *child, depth + 1);
  if (field.raw().is_null()) {
    parent.children.erase(child);
    return;
  }
  read_node(field, *child, depth + 1);
  if (field.raw().contains("@after")) move_after(field.at("@after"), child, parent.children);
}

void ModuleReader::read_node(const SpecField& field, Node& node, int depth) {
  if (depth > kDeepestModule || ++nodes_read_ > kMostNodesRead) field.reject(kTooDeep);
  if (field.raw().is_array()) {
    node.shape = read_shape(field);
    node.condition.clear();
  } else {
    for (const auto& [key, member] : field.members()) {
      key.starts_with('@') ? read_attribute(key, member, node, depth)
                           : read_child(key, member, node, depth);
    }
  }
  check_node(field, node);
}

void ModuleReader::check_node(const SpecField& field, const Node& node) const {
  if (!node.tie_condition.empty() && node.tied_to.empty())
    field.reject("has '@tied_if' without '@tied_to'");
  if (!node.shape) {
    if (!node.tied_to.empty() || node.computed || node.stacks_experts)
      field.reject("lacks '@shape'");
    return;
  }
  if (!node.children.empty() || !node.parts.empty()) field.reject("is both a tensor and a module");
  if (node.stacks_experts &&
      (node.shape->empty() || so_far_.splits.contains(node.shape->front().front()))) {
    field.reject("'@stacks_experts' needs a first axis that is the number of experts");
  }
}

}  // namespace tpload
