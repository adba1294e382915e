#include "operations/inspect/architecture_view.h"

#include "checkpoint/layout.h"
#include "core/json.h"
#include "core/text.h"
#include "model/builtin.h"

namespace tpload {
namespace {

void outline_nodes(const Architecture::Node& parent, const std::string& path, Json& nodes) {
  for (const Architecture::Node& node : parent.children) {
    const std::string name = dotted(path, node.component);
    nodes[name] = {{"condition", node.condition},
                   {"is_tensor", node.shape.has_value()},
                   {"is_computed", node.computed.has_value()},
                   {"is_tied", !node.tied_to.empty()},
                   {"holds_experts", node.is_expert || node.stacks_experts},
                   {"is_optional", node.is_optional},
                   {"has_extra", !node.extra.empty()}};
    outline_nodes(node, name, nodes);
  }
}

Json outline_of(const Architecture& architecture) {
  Json outline{{"model_types", architecture.model_types},
               {"is_complete", architecture.is_complete},
               {"has_parts", !architecture.parts.empty()},
               {"base_prefix", architecture.base_prefix},
               {"keep_fp32", architecture.keep_fp32},
               {"keep_fp32_strict", architecture.keep_fp32_strict},
               {"sizes", Json::array()},
               {"splits", Json::array()},
               {"defaults", Json::array()},
               {"layouts", Json::object()}};
  for (const auto& each : architecture.sizes) outline["sizes"].push_back(each.first);
  for (const auto& each : architecture.splits) outline["splits"].push_back(each.first);
  for (const auto& each : architecture.defaults) outline["defaults"].push_back(each.first);
  for (const auto& [name, layout] : architecture.layouts) {
    Json& entries = outline["layouts"][name] = Json::array();
    for (const LayoutSpec::Entry& entry : layout.entries)
      entries.push_back(join(entry.name.components(), "."));
  }
  outline_nodes(architecture.root, "", outline["nodes"]);
  return outline;
}

std::string split_text_of(const SplitRule& rule) {
  std::string text = std::to_string(rule.axis);
  for (const Split& each : rule.sections) {
    const int64_t groups = each.kind == Split::Kind::heads ? each.groups : 0;
    text += cat(' ', static_cast<int>(each.kind), ':', each.count, 'x', each.unit, '/', groups);
  }
  return text;
}

std::string unsplittable_module_of(const Model& model, const ModelTensor& tensor) {
  for (int at = tensor.module; at >= 0; at = model.modules[at].parent) {
    const Module& module = model.modules[at];
    if (std::ranges::count(model.architecture.no_split, module.class_name) > 0)
      return cat(module.name, ' ', module.class_name);
  }
  return "";
}

}  // namespace

std::string outlines_json() {
  Json outlines;
  for (const auto& [name, text] : builtin_architectures())
    outlines[std::string(name)] = outline_of(parse_architecture(std::string(name), text));
  return dump_json(outlines);
}

std::string unrolled_json(const std::string& architecture, const std::string& config) {
  const Model model = build_model(parse_architecture("the description", architecture),
                                  {"the config", config}, [](auto&) { return std::nullopt; });
  SortedJson layouts;
  for (const std::string name : {"hf", "hf5_module"}) {
    if (name != "hf" && !model.architecture.layouts.contains(name)) continue;
    const Layout layout = build_layout(model, name);
    for (const LayoutTensor& each : layout.tensors) {
      const ModelTensor& tensor = each.described;
      if (!tensor.expected || tensor.computed || !each.obstacle.empty()) continue;
      layouts[name][tensor.name] = {std::vector<int64_t>(tensor.shape.begin(), tensor.shape.end()),
                                    tensor.tied_to < 0
                                        ? SortedJson()
                                        : SortedJson(layout.tensors[tensor.tied_to].described.name),
                                    tensor.split ? split_text_of(*tensor.split) : "",
                                    tensor.expert.has_value(),
                                    tensor.stacks_experts,
                                    unsplittable_module_of(model, tensor)};
    }
  }
  return layouts.dump();
}

}  // namespace tpload
