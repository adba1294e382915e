#include "model/architecture.h"

#include <deque>

#include "core/errors.h"
#include "core/lists.h"
#include "model/builtin.h"
#include "model/expression.h"

namespace tpload {
namespace {

using SpecField = JsonField<Json>;

constexpr int kDeepestModule = 64;
constexpr int kMostNodesRead = 100'000;
constexpr std::string_view kTooDeep = "nests too deeply; does a block use itself?";

template <class Map>
std::vector<std::string> keys_of(const Map& map) {
  return transformed(map, &Map::value_type::first);
}

template <class Map>
void require_key(const Map& map, const char* section, const std::string& name,
                 const SpecField& field) {
  if (map.contains(name)) return;
  field.reject(cat(in_quotes(name), " is not under '", section, "'", suggest(name, keys_of(map))));
}

std::vector<std::pair<std::string, SpecField>> members_of(const SpecField& root, const char* key) {
  const auto field = root.find(key);
  return field ? field->members() : std::vector<std::pair<std::string, SpecField>>();
}

/// Null removes the inherited ones.
void append_texts(const SpecField& root, const char* key, std::vector<std::string>& all) {
  if (root.raw().contains(key) && root.raw().at(key).is_null()) all.clear();
  if (const auto field = root.find(key)) std::ranges::move(field->texts(), std::back_inserter(all));
}

std::string_view builtin_text(const SpecField& field) {
  std::vector<std::string> names;
  for (const auto& [name, json] : builtin_architectures()) {
    if (name == field.text()) return json;
    names.emplace_back(name);
  }
  field.reject("no such built-in architecture" + suggest(field.text(), names));
}

/// Checks its syntax. Without `check_name`, it may name any of the config's keys.
std::string read_open_expression(const SpecField& field,
                                 const std::function<void(const std::string&)>& check_name = {}) {
  const bool literal = field.raw().is_number() || field.raw().is_boolean();
  std::string text = literal ? field.raw().dump() : field.text();
  const auto value_of = [&](const std::string& name) {
    if (check_name) check_name(name);
    return SortedJson();
  };
  try {
    evaluate(text, {value_of, [](const std::string&) { return SortedJson(); }});
  } catch (const Error& error) {
    field.reject(error.what());
  }
  return text;
}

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

/// Applies a file on top of those that it extends.
class ArchitectureReader {
 public:
  Architecture read(const std::string& name, std::string_view text) {
    apply(text);
    if (result_.root.children.empty() && result_.root.parts.empty())
      throw failure("lacks the key 'modules'");
    result_.name = name;
    return std::move(result_);
  }

 private:
  using Node = Architecture::Node;

  void apply(std::string_view text) {
    const SpecField root(files_.emplace_back(parse_ordered_json(text)));
    root.allow_only({"model_types", "extends", "base_prefix", "defaults", "sizes", "splits",
                     "parts", "blocks", "modules", "ignored", "keep_fp32", "keep_fp32_strict",
                     "keep_stored", "unquantized", "no_split", "layouts", "complete"});
    if (const auto base = root.find("extends")) apply(builtin_text(*base));
    const auto types = root.find("model_types");
    result_.model_types = types ? types->texts() : std::vector<std::string>();
    const auto complete = root.find("complete");
    result_.is_complete = complete && complete->flag();
    if (const auto prefix = root.find("base_prefix")) result_.base_prefix = prefix->text();
    for (const auto& [key, field] : members_of(root, "defaults")) {
      result_.defaults[key] = field.raw().dump();
    }
    for (const auto& [name, field] : members_of(root, "sizes")) {
      result_.sizes[name] = read_open_expression(field);
    }
    for (const auto& [name, field] : members_of(root, "splits")) read_split(name, field);
    for (const auto& [name, field] : members_of(root, "parts")) read_part(name, field);
    for (const auto& [name, field] : members_of(root, "blocks"))
      blocks_.insert_or_assign(name, field);
    if (const auto modules = root.find("modules")) read_node(*modules, result_.root, 0);
    if (const auto ignored = root.find("ignored")) read_ignored(*ignored);
    append_texts(root, "keep_stored", result_.keep_stored);
    append_texts(root, "unquantized", result_.unquantized);
    append_texts(root, "keep_fp32", result_.keep_fp32);
    append_texts(root, "keep_fp32_strict", result_.keep_fp32_strict);
    if (const auto classes = root.find("no_split")) result_.no_split = classes->texts();
    for (const auto& [key, field] : root.members()) {
      if (key == "layouts") read_layouts(field, result_.layouts);  // `find` would pass over null.
    }
  }

  /// It may name sizes only, so that a misspelling is caught.
  std::string read_expression(const SpecField& field) const {
    return read_open_expression(field, [&](const std::string& name) {
      const std::string size = name.ends_with(".index") ? name.substr(0, name.rfind('.')) : name;
      if (result_.sizes.contains(size)) return;
      std::vector<std::string> known = keys_of(result_.sizes);
      std::ranges::move(keys_of(result_.splits), std::back_inserter(known));
      throw failure(in_quotes(name), " is not under 'sizes'", suggest(name, known));
    });
  }

  /// A component such as "{layers}" must name a size.
  void check_placeholder(std::string_view component, const SpecField& field) const {
    const std::string size(placeholder_in(component));
    if (!size.empty()) require_key(result_.sizes, "sizes", size, field);
  }

  void read_split(const std::string& name, const SpecField& field) {
    static const std::map<std::string, Split::Kind> kinds{{"rows", Split::Kind::rows},
                                                          {"heads", Split::Kind::heads},
                                                          {"kv_heads", Split::Kind::kv_heads},
                                                          {"vocabulary", Split::Kind::vocabulary}};
    field.allow_only({"kind", "count", "unit", "groups"});
    if (result_.sizes.contains(name)) field.reject("a size has that name too; rename one");
    const auto kind = kinds.find(field.at("kind").text());
    if (kind == kinds.end()) field.at("kind").reject("must be one of " + join(keys_of(kinds)));
    const std::string count = read_expression(field.at("count"));
    const auto unit = field.find("unit");
    const auto groups = field.find("groups");
    if (groups && kind->second != Split::Kind::heads) groups->reject("only heads have groups");
    result_.splits[name] = {kind->second, count, unit ? read_expression(*unit) : "1",
                            groups ? read_expression(*groups) : count};
  }

  void read_part(const std::string& name, const SpecField& field) {
    field.allow_only({"model_type", "config", "sizes", "module"});
    Architecture::Part part{read_open_expression(field.at("model_type")),
                            field.at("config").text()};
    for (const auto& [size, value] : members_of(field, "sizes")) {
      part.sizes[size] = read_expression(value);
    }
    if (const auto module = field.find("module")) part.module = module->text();
    result_.parts[name] = std::move(part);
  }

  void read_ignored(const SpecField& field) {
    for (const SpecField& item : field.items()) {
      for (const std::string& component : split_text(item.text(), '.'))
        check_placeholder(component, item);
      result_.ignored.push_back(item.text());
    }
  }

  std::vector<Architecture::AxisSpec> read_shape(const SpecField& field) const {
    std::vector<Architecture::AxisSpec> shape;
    int split_axes = 0;
    for (const SpecField& axis : field.items()) {
      const bool fused = axis.raw().is_array();
      if (!fused && !(axis.raw().is_string() && result_.splits.contains(axis.text()))) {
        shape.push_back({read_expression(axis)});
        continue;
      }
      shape.push_back(fused ? axis.texts() : Architecture::AxisSpec{axis.text()});
      if (shape.back().empty()) axis.reject("is empty");
      for (const std::string& name : shape.back()) {
        require_key(result_.splits, "splits", name, axis);
        if (fused && result_.splits.at(name).kind == Split::Kind::vocabulary) {
          axis.reject("a vocabulary cannot be fused");
        }
      }
      if (++split_axes > 1) field.reject("only one axis may be split");
    }
    return shape;
  }

  void read_attribute(const std::string& key, const SpecField& field, Node& node, int depth) {
    if (key == "@shape") {
      node.shape = read_shape(field);
    } else if (key == "@class") {
      node.class_name = field.text();
    } else if (key == "@if") {
      node.condition = read_expression(field);
    } else if (key == "@tied_to") {
      node.tied_to = field.text();
    } else if (key == "@tied_if") {
      node.tie_condition = read_expression(field);
    } else if (key == "@transposed_if") {
      node.transpose_condition = read_expression(field);
    } else if (key == "@computed") {
      node.computed = read_computed(field);
    } else if (key == "@expert") {
      node.is_expert = field.flag();
      if (placeholder_in(node.component).empty())
        field.reject("belongs on a repeat, such as 'experts.{experts}'");
    } else if (key == "@optional") {
      node.is_optional = field.flag();
    } else if (key == "@extra") {
      node.extra = read_expression(field);
      if (placeholder_in(node.component).empty())
        field.reject("belongs on a repeat, such as 'layers.{layers}'");
    } else if (key == "@stacks_experts") {
      node.stacks_experts = field.flag();
    } else if (key == "@parts") {
      node.parts = field.texts();
      for (const std::string& part : node.parts) require_key(result_.parts, "parts", part, field);
    } else if (key == "@use") {
      require_key(blocks_, "blocks", field.text(), field);
      read_node(blocks_.at(field.text()), node, depth + 1);
    } else if (key != "@after") {
      field.reject("unknown key" +
                   suggest(key, {"@shape", "@class", "@if", "@tied_to", "@tied_if", "@computed",
                                 "@expert", "@stacks_experts", "@parts", "@use", "@after",
                                 "@optional", "@extra", "@transposed_if"}));
    }
  }

  /// A dotted key walks down the tree, making the modules on its way; null removes a node.
  void read_child(const std::string& key, const SpecField& field, Node& parent, int depth) {
    const std::size_t dot = key.find('.');
    const std::string component = key.substr(0, dot);
    if (depth > kDeepestModule) field.reject(kTooDeep);
    if (component.empty()) field.reject("has an empty component");
    check_placeholder(component, field);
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

  /// Merges the field into what `node` already holds.
  void read_node(const SpecField& field, Node& node, int depth) {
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

  void check_node(const SpecField& field, const Node& node) const {
    if (!node.tie_condition.empty() && node.tied_to.empty())
      field.reject("has '@tied_if' without '@tied_to'");
    if (node.is_expert && !node.extra.empty()) field.reject("experts cannot have '@extra'");
    if (!node.transpose_condition.empty() &&
        (!node.shape || node.shape->size() < (node.stacks_experts ? 3U : 2U))) {
      field.reject("'@transposed_if' needs two axes, besides one of experts");
    }
    if (!node.shape) {
      if (!node.tied_to.empty() || node.computed || node.stacks_experts)
        field.reject("lacks '@shape'");
      return;
    }
    if (!node.children.empty() || !node.parts.empty())
      field.reject("is both a tensor and a module");
    if (node.is_optional || !node.extra.empty())
      field.reject("'@optional' and '@extra' belong on a module, not on a tensor");
    if (node.stacks_experts &&
        (node.shape->empty() || result_.splits.contains(node.shape->front().front()))) {
      field.reject("'@stacks_experts' needs a first axis that is the number of experts");
    }
  }

  Architecture result_;
  std::deque<Json> files_;  ///< The blocks point into these.
  std::map<std::string, SpecField> blocks_;
  int nodes_read_ = 0;
};

const Architecture::Node* find_node(const std::vector<Architecture::Node>& nodes,
                                    std::string_view name) {
  for (const Architecture::Node& node : nodes) {
    const auto match = NamePattern(node.component).match_start(name);
    if (!match) continue;
    if (const auto* found = match->rest.empty() ? &node : find_node(node.children, match->rest))
      return found;
  }
  return nullptr;
}

}  // namespace

bool Architecture::has_whole_rows(std::string_view tensor) const {
  const Node* node = find_node(root.children, tensor);
  return node != nullptr && node->shape &&
         (node->shape->empty() || !splits.contains(node->shape->front().front()));
}

Architecture parse_architecture(const std::string& name, std::string_view text) {
  return ArchitectureReader().read(name, text);
}

std::optional<Architecture> find_architecture(const std::string& model_type) {
  const std::string wanted = dump_json(model_type);
  // Relatives mention the type too, and the file of the same name is nearly always the one.
  std::vector<BuiltinArchitecture> files = builtin_architectures();
  std::stable_partition(files.begin(), files.end(),
                        [&](const auto& file) { return file.name == model_type; });
  for (const auto& [name, text] : files) {
    // Most files can be ruled out unparsed.
    if (text.find(wanted) == std::string_view::npos) continue;
    Architecture architecture = parse_architecture(std::string(name), text);
    if (std::ranges::count(architecture.model_types, model_type) > 0) return architecture;
  }
  return std::nullopt;
}

}  // namespace tpload
