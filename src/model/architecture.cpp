#include "model/architecture.h"

#include <deque>

#include "core/errors.h"
#include "model/builtin.h"
#include "model/module_reader.h"

namespace tpload {
namespace {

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
  void apply(std::string_view text) {
    const SpecField root(files_.emplace_back(parse_ordered_json(text)));
    root.allow_only({"model_types", "extends", "base_prefix", "defaults", "sizes", "splits",
                     "parts", "blocks", "modules", "ignored", "keep_fp32", "keep_fp32_strict",
                     "keep_stored", "no_split", "layouts"});
    if (const auto base = root.find("extends")) apply(builtin_text(*base));
    const auto types = root.find("model_types");
    result_.model_types = types ? types->texts() : std::vector<std::string>();
    if (const auto prefix = root.find("base_prefix")) result_.base_prefix = prefix->text();
    for (const auto& [key, field] : members_of(root, "defaults")) {
      result_.defaults[key] = field.raw().dump();
    }
    for (const auto& [name, field] : members_of(root, "sizes")) {
      result_.sizes[name] = read_open_expression(field);
    }
    for (const auto& [name, field] : members_of(root, "splits")) read_split(name, field);
    for (const auto& [name, field] : members_of(root, "parts")) read_part(name, field);
    for (const auto& [name, field] : members_of(root, "blocks")) modules_.add_block(name, field);
    if (const auto modules = root.find("modules")) modules_.read(*modules, result_.root);
    if (const auto ignored = root.find("ignored")) read_ignored(*ignored);
    append_texts(root, "keep_stored", result_.keep_stored);
    append_texts(root, "keep_fp32", result_.keep_fp32);
    append_texts(root, "keep_fp32_strict", result_.keep_fp32_strict);
    if (const auto classes = root.find("no_split")) result_.no_split = classes->texts();
    if (const auto layouts = root.find("layouts")) read_layouts(*layouts, result_.layouts);
  }

  static std::vector<std::pair<std::string, SpecField>> members_of(const SpecField& root,
                                                                   const char* key) {
    const auto field = root.find(key);
    return field ? field->members() : std::vector<std::pair<std::string, SpecField>>();
  }

  static void append_texts(const SpecField& root, const char* key, std::vector<std::string>& all) {
    if (const auto field = root.find(key))
      std::ranges::move(field->texts(), std::back_inserter(all));
  }

  static std::string_view builtin_text(const SpecField& field) {
    std::vector<std::string> names;
    for (const auto& [name, json] : builtin_architectures()) {
      if (name == field.text()) return json;
      names.emplace_back(name);
    }
    field.reject("no such built-in architecture" + suggest(field.text(), names));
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
    const std::string count = read_expression(field.at("count"), result_);
    const auto unit = field.find("unit");
    const auto groups = field.find("groups");
    if (groups && kind->second != Split::Kind::heads) groups->reject("only heads have groups");
    result_.splits[name] = {kind->second, count, unit ? read_expression(*unit, result_) : "1",
                            groups ? read_expression(*groups, result_) : count};
  }

  void read_part(const std::string& name, const SpecField& field) {
    field.allow_only({"model_type", "config", "sizes"});
    Architecture::Part part{read_open_expression(field.at("model_type")),
                            field.at("config").text()};
    for (const auto& [size, value] : members_of(field, "sizes")) {
      part.sizes[size] = read_expression(value, result_);
    }
    result_.parts[name] = std::move(part);
  }

  void read_ignored(const SpecField& field) {
    for (const SpecField& item : field.items()) {
      for (const std::string& component : split_text(item.text(), '.'))
        check_placeholder(component, item, result_);
      result_.ignored.push_back(item.text());
    }
  }

  Architecture result_;
  std::deque<Json> files_;
  ModuleReader modules_{result_};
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
