#include "placement/homes.h"

#include "core/errors.h"
#include "core/lists.h"
#include "placement/pipeline_map.h"
#include "placement/process_map.h"

namespace tpload {
namespace {

Assignment given_assignment(const ModuleTree& tree, const std::map<std::string, Home>& given) {
  Assignment assignment(tree.nodes.size());
  const std::map<std::string_view, Home> by_name(given.begin(), given.end());
  std::map<std::string_view, Home> unknown = by_name;
  for (std::size_t node = 0; node < tree.nodes.size(); ++node) {
    const auto entry = by_name.find(tree.nodes[node].name);
    if (entry == by_name.end()) continue;
    assignment[node] = entry->second;
    unknown.erase(entry->first);
  }
  if (unknown.empty()) return assignment;
  const auto name_of_node = [](const ModuleTree::Node& node) { return std::string(node.name); };
  throw refusal("--device-map: the model has no module ", in_quotes(unknown.begin()->first),
                suggest(unknown.begin()->first, transformed(tree.nodes, name_of_node)));
}

/// A job's stages all take layers. Of a lone process's, only those with a budget do.
std::vector<Home> homes_to_deal(const MapRequest& request, const Mesh& mesh) {
  std::vector<Home> homes;
  if (request.budgets && mesh.pp == 1) {
    for (const auto& [home, bytes] : *request.budgets) {
      if (home.is_stage() ? bytes > 0 : request.budgets->size() == 1) homes.push_back(home);
    }
  }
  if (!homes.empty()) return homes;
  for (int stage = 0; stage < mesh.pp; ++stage) homes.push_back(Home::of_stage(stage));
  return homes;
}

Assignment assignment_by_memory(const ModuleTree& tree, const MapRequest& request,
                                const Mesh& mesh) {
  using enum MapRequest::Strategy;
  Budgets budgets = request.budgets.value_or(Budgets());
  for (int stage = 0; !request.budgets && stage < mesh.pp; ++stage) {
    budgets[Home::of_stage(stage)] = INT64_MAX;
  }
  const bool fits_whole = budgets.contains({}) && tree.bytes(0).max() <= budgets.at({});
  if (mesh.pp > 1 || (mesh.tp > 1 && fits_whole)) {
    return cut_by_memory(tree, mesh.pp, budgets, request.strategy,
                         budgets.contains(Home::cpu()) || !request.offload_dir.empty());
  }
  if (request.strategy == sequential) return fill_in_order(tree, budgets);
  return fill_in_order(tree, balanced_budgets(tree, budgets, request.strategy == balanced_low_0));
}

/// Replaces two or more entries that agree by one for the module that they are in.
void merge_entries(const ModuleTree& tree, int node, Assignment& assignment) {
  const std::span entries(assignment.begin() + node, assignment.begin() + tree.nodes[node].end);
  const auto is_given = [](const std::optional<Home>& entry) { return entry.has_value(); };
  if (std::ranges::count_if(entries, is_given) < 2) return;
  const Home first = std::ranges::find_if(entries, is_given)->value();
  const auto differs = [&](const std::optional<Home>& entry) { return entry && entry != first; };
  if (std::ranges::any_of(entries, differs)) {
    for (const int child : tree.children(node)) merge_entries(tree, child, assignment);
    return;
  }
  std::ranges::fill(entries, std::nullopt);
  assignment[node] = first;
}

Assignment choose_assignment(const ModuleTree& tree, const MapRequest& request, const Mesh& mesh) {
  if (request.strategy == MapRequest::Strategy::given) return given_assignment(tree, request.given);
  Assignment assignment = request.fills_budgets() ? assignment_by_memory(tree, request, mesh)
                                                  : deal_layers(tree, homes_to_deal(request, mesh));
  merge_entries(tree, 0, assignment);
  return assignment;
}

/// Every node's home. A map need not name optional modules, or the buffers that a model makes
/// itself: they go beside the tensor before them.
std::vector<Home> inherited_homes(const ModuleTree& tree, Assignment assignment) {
  std::vector<Home> homes;
  homes.reserve(tree.nodes.size());
  std::vector<std::string> homeless;
  Home latest;
  for (std::size_t i = 0; i < tree.nodes.size(); ++i) {
    const ModuleTree::Node& node = tree.nodes[i];
    if (!assignment[i] && node.parent >= 0) assignment[i] = assignment[node.parent];
    if (!assignment[i] && node.tensor >= 0 && !node.is_optional)
      homeless.push_back(in_quotes(node.name));
    homes.push_back(assignment[i].value_or(latest));
    if (node.tensor >= 0) latest = homes.back();
  }
  if (homeless.empty()) return homes;
  throw refusal("--device-map gives no device to ", join(homeless, ", ", 3),
                "; add their modules, or \"\" for all the rest");
}

/// Gives a tie's name the home of the name `first`.
void move_beside(const ModuleTree& tree, int node, int first, std::vector<Home>& homes,
                 Assignment& assignment) {
  homes[node] = homes[first];
  const int module = tree.nodes[node].parent;
  const bool is_alone = tree.nodes[module].end == module + 2 && !assignment[node];
  assignment[is_alone ? module : node] = homes[first];
}

}  // namespace

void assign_homes(const ModuleTree& tree, const MapRequest& request, Placement& placement) {
  Assignment assignment = choose_assignment(tree, request, placement.mesh);
  std::vector<Home> homes = inherited_homes(tree, assignment);
  std::map<Home, RankBytes> usage;
  const auto charge = [&](Home home, const RankBytes& bytes) {
    usage.try_emplace(home, tree.no_bytes()).first->second += bytes;
  };
  std::vector<std::pair<int, int>> first_name_in;  // A stage and a node, for the tensor at hand.
  for (int tensor = 0; tensor < std::ssize(placement.tensors); ++tensor) {
    PlacedTensor& placed = placement.tensors[tensor];
    // A rank holds a tied tensor once, where the first of its names is.
    first_name_in.clear();
    for (const int node : tree.names_of[tensor]) {
      const Home asked = homes[node];
      const int stage =
          asked.is_stage() && !request.one_process ? asked.stage : placement.mesh.pp - 1;
      auto entry = std::ranges::lower_bound(first_name_in, std::pair(stage, 0));
      if (entry == first_name_in.end() || entry->first != stage)
        entry = first_name_in.emplace(entry, stage, node);
      const int first = entry->second;
      if (asked != homes[first]) move_beside(tree, node, first, homes, assignment);
      if (asked != homes[first] && request.strategy == MapRequest::Strategy::given) {
        placement.warnings.push_back(cat(in_quotes(tree.nodes[node].name), " is tied to ",
                                         in_quotes(tree.nodes[first].name), ", so it goes to ",
                                         homes[first].label(), " and not to ", asked.label()));
      }
      if (homes[node] == Home::disk()) placed.names_on_disk.emplace_back(tree.nodes[node].name);
    }
    placed.stages = {};
    placed.homes = {};
    for (const auto& [stage, node] : first_name_in) {
      placed.stages.push_back(stage);
      placed.homes.push_back(homes[node]);
      charge(homes[node], tree.tensor_bytes(tensor));
    }
  }
  for (int i = 0; i < std::ssize(tree.nodes); ++i) {
    const ModuleTree::Node& node = tree.nodes[i];
    if (node.kind == ModuleTree::Node::Kind::computed) charge(homes[i], tree.bytes(i));
    if (assignment[i]) placement.device_map.emplace_back(node.name, assignment[i]->device());
  }
  for (const auto& [home, bytes] : usage) placement.usage[home] = bytes.max();
}

}  // namespace tpload
