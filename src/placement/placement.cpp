#include "placement/placement.h"

#include "core/errors.h"
#include "core/most_ranks.h"
#include "placement/fit.h"
#include "placement/homes.h"

namespace tpload {
namespace {

void require_ranks(const Mesh& mesh, std::optional<int> ranks) {
  const int64_t needed = int64_t{mesh.tp} * mesh.pp * mesh.dp;
  const std::string sizes =
      cat("tp ", mesh.tp, mesh.pp > 1 ? cat(" x pp ", mesh.pp) : "", " x dp ", mesh.dp);
  if (ranks && needed != *ranks) {
    throw refusal(sizes, " needs ", counted(needed, "rank"), ", but the job has ", *ranks,
                  "; start it with `mpirun -np ", needed, "`, or change the mesh",
                  *ranks == 1 && needed == mesh.pp
                      ? ". For one process to hold the stages, drop --pp and give --max-memory"
                      : "");
  }
  if (needed > kMostRanks) throw refusal(sizes, " is over ", kMostRanks, " ranks");
}

Mesh choose_mesh(const MeshSettings& given, std::optional<int> ranks, MapRequest& request) {
  request.one_process =
      ranks.value_or(1) == 1 && !given.pp && given.tp.value_or(1) == 1 && given.dp == 1;
  if (request.one_process) return {};
  const int stages = given.pp.value_or(request.stages_named());
  if (request.stages_named() > stages) {
    throw refusal("--max-memory or the device map names stage ", request.stages_named() - 1,
                  ", but --pp ", stages, " ends at stage ", stages - 1, "; change one of them");
  }
  const Mesh mesh{given.tp.value_or(std::max(1, ranks.value_or(1) / given.dp / stages)), stages,
                  given.dp};
  require_ranks(mesh, ranks);
  return mesh;
}

void require_no_empty_stage(const Placement& placement) {
  std::vector<bool> is_used(placement.mesh.pp);
  for (const PlacedTensor& tensor : placement.tensors) {
    for (const int stage : tensor.stages) is_used[stage] = true;
  }
  const auto empty = std::find(is_used.begin(), is_used.end(), false);
  if (empty == is_used.end()) return;
  throw refusal("stage ", empty - is_used.begin(), " would be empty; give it a module in the map ",
                "or room in --max-memory, or use fewer stages");
}

/// A lone process that may spread over its GPUs has a stage for each.
void give_every_stage_its_budget(MapRequest& map, const Mesh& mesh,
                                 const FreeBudgets& free_budgets) {
  if (!map.budget_of_every_stage) return;
  int stages = std::max(mesh.pp, map.stages_named());
  if (map.one_process && map.fills_budgets() && free_budgets) {
    for (const auto& [home, bytes] : free_budgets(mesh)) stages = std::max(stages, home.stage + 1);
  }
  for (int stage = 0; stage < stages; ++stage)
    map.budgets.value().try_emplace(Home::of_stage(stage), *map.budget_of_every_stage);
}

/// Most loads have one stage and no map, and need not know the modules.
bool is_plain(const Mesh& mesh, const MapRequest& request) {
  return mesh.pp == 1 && request.strategy == MapRequest::Strategy::even && !request.budgets &&
         request.no_split.empty();
}

}  // namespace

std::optional<Home> Placement::home(int rank, std::size_t tensor) const {
  const PlacedTensor& placed = tensors[tensor];
  const auto stage = std::ranges::find(placed.stages, mesh.stage_of(rank));
  if (stage == placed.stages.end() || !placed.slicing->is_held_by(mesh.tp_index_of(rank))) {
    return std::nullopt;
  }
  return placed.homes[stage - placed.stages.begin()];
}

bool Placement::offloads() const {
  return std::ranges::any_of(tensors, [](const auto& one) { return !one.names_on_disk.empty(); });
}

int64_t Placement::bytes_placed(int rank) const {
  int64_t bytes = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (holds(rank, i)) bytes += shape(rank, i).product() * width(tensors[i].dtype);
  }
  return bytes;
}

std::vector<int64_t> Placement::bytes_by_seat() const {
  std::map<std::pair<const Slicing*, int>, int64_t> widths;  // Summed, by slicing and stage.
  for (const PlacedTensor& tensor : tensors) {
    for (const int stage : tensor.stages) {
      widths[{tensor.slicing.get(), stage}] += width(tensor.dtype);
    }
  }
  std::vector<int64_t> bytes(mesh.seats());
  for (const auto& [key, summed_width] : widths) {
    const auto& [slicing, stage] = key;
    const int last = slicing->sole_holder.value_or(mesh.tp - 1);
    for (int index = slicing->sole_holder.value_or(0); index <= last; ++index) {
      bytes[mesh.seat(stage, index)] += slicing->shapes[index].product() * summed_width;
    }
  }
  return bytes;
}

int callers_tp(const MeshSettings& given, int ranks) {
  const int64_t groups = int64_t{given.pp.value_or(1)} * given.dp;
  const int64_t tp = given.tp.value_or(ranks / groups);
  if (tp > 0 && ranks % (tp * groups) == 0) return static_cast<int>(tp);
  throw refusal("tp, pp and dp do not divide the job's ", counted(ranks, "rank"), "; change them");
}

Placement place(const Checkpoint& checkpoint, PlaceRequest& request, std::optional<int> ranks,
                const FreeBudgets& free_budgets) {
  MapRequest& map = request.map;
  const Mesh mesh = choose_mesh(request.mesh, ranks, map);
  if (free_budgets && map.fills_budgets() && !map.budgets) map.budgets = free_budgets(mesh);
  give_every_stage_its_budget(map, mesh, free_budgets);
  const DTypePolicy policy(checkpoint, request.dtypes);
  Placement placement{mesh, policy.model_dtype()};
  placement.tensors.reserve(checkpoint.tensors.size());
  const auto slicings = divide_tensors(checkpoint, mesh.tp, request.division);
  for (std::size_t i = 0; i < slicings.size(); ++i) {
    const auto declared = request.declared.find(i);
    const DType dtype = policy.of(
        checkpoint.tensors[i], declared == request.declared.end() ? Declared() : declared->second);
    placement.tensors.push_back({i, dtype, slicings[i], {0}, {Home()}});
  }
  if (is_plain(mesh, map)) {
    placement.device_map = {{"", 0}};
    placement.usage[Home()] = std::ranges::max(placement.bytes_by_seat());
    return placement;
  }
  assign_homes(build_module_tree(checkpoint, placement, map.no_split), map, placement);
  require_fit(checkpoint, placement, request);
  require_no_empty_stage(placement);
  return placement;
}

}  // namespace tpload
