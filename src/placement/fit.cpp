#include "placement/fit.h"

#include "core/byte_size.h"
#include "core/errors.h"
#include "placement/division.h"
#include "placement/pipeline_map.h"

namespace tpload {
namespace {

constexpr int kGpusInNode = 8;

/// A file's name has 255 bytes, and some go to its suffixes.
constexpr std::size_t kLongestOffloadedName = 200;

std::string exact_size(int64_t bytes) {
  return format_byte_size(bytes) + (bytes < kKiB ? "" : cat(" (", bytes, " bytes)"));
}

/// Clusters are taken by the node. On as many nodes, a tp group is best kept within one; and then
/// stages are best few, since each adds to a token's latency.
auto cost_of(const Mesh& mesh) {
  return std::tuple(ceil_div(mesh.size(), kGpusInNode), mesh.tp > kGpusInNode, mesh.pp, mesh.tp);
}

std::optional<Mesh> smallest_mesh(const Checkpoint& checkpoint, Placement trial,
                                  const PlaceRequest& request, int64_t budget) {
  std::optional<Mesh> best;
  for (const int tp : workable_tp_sizes(checkpoint, request.division)) {
    if (best && cost_of({tp}) > cost_of(*best)) break;
    trial.mesh.tp = tp;
    const auto slicings = divide_tensors(checkpoint, tp, request.division);
    for (std::size_t i = 0; i < slicings.size(); ++i) trial.tensors[i].slicing = slicings[i];
    const auto stages =
        fewest_stages(build_module_tree(checkpoint, trial, request.map.no_split), budget);
    if (!stages) continue;
    const Mesh mesh{tp, *stages};
    if (!best || cost_of(mesh) < cost_of(*best)) best = mesh;
  }
  return best;
}

std::string mesh_advice(const Checkpoint& checkpoint, const Placement& placement,
                        const PlaceRequest& request, const Budgets& budgets) {
  int64_t budget = 0;
  for (const auto& [home, bytes] : budgets) {
    if (home.is_stage() || budget == 0) budget = std::max(budget, bytes);
  }
  const std::string room = cat("With ", format_byte_size(budget), " for each rank, ");
  const std::optional<Mesh> mesh = smallest_mesh(checkpoint, placement, request, budget);
  if (!mesh) return room + "no mesh fits, as one module alone is larger";
  return cat(room, "it fits on ", counted(ceil_div(mesh->size(), kGpusInNode), "node"), " of ",
             kGpusInNode, " GPUs as --tp ", mesh->tp, " --pp ", mesh->pp,
             mesh->pp > 1 ? " with --device-map auto" : "",
             mesh->size() == 1 ? " without --device-map" : "");
}

/// Empty if there is none.
std::string shortfall(const Placement& placement, const MapRequest& request,
                      const Budgets& budgets) {
  for (const auto& [home, bytes] : placement.usage) {
    const int64_t budget = budget_of(budgets, home);
    if (bytes <= budget || (home == Home::disk() && !request.fills_budgets())) continue;
    if (home != Home::disk()) {
      return cat(home.label(), " needs ", format_byte_size(bytes), " of memory and has ",
                 format_byte_size(budget), request.budgets_are_given ? "" : " free",
                 request.reserve > 0 && home.is_stage() ? " beside the reserve" : "", ", so it is ",
                 exact_size(bytes - budget), " short");
    }
    if (request.offload_dir.empty()) {
      return cat("its memory budgets are ", exact_size(bytes), " short");
    }
  }
  return "";
}

/// A tensor's name becomes a file's, and accelerate reads that file with NumPy.
void require_offloadable(const PlacedTensor& tensor) {
  for (const std::string& name : tensor.names_on_disk) {
    const bool is_file_name = name.size() <= kLongestOffloadedName &&
                              name.find('/') == std::string::npos && printable(name) == name;
    if (is_file_name && tensor.dtype != DType::float4_e2m1fn_x2) continue;
    throw refusal("tensor ", in_quotes(name), " cannot go to disk: ",
                  is_file_name ? cat("an offload folder cannot hold ", tensor.dtype)
                               : "its name is unfit for a file",
                  "; give it room in a stage or on cpu");
  }
}

}  // namespace

void require_fit(const Checkpoint& checkpoint, const Placement& placement,
                 const PlaceRequest& request) {
  const MapRequest& map = request.map;
  if (!map.fills_budgets() && map.offload_dir.empty() && placement.offloads()) {
    throw refusal("--device-map puts modules on disk; give them a folder with --offload-dir");
  }
  if (!map.offload_dir.empty()) std::ranges::for_each(placement.tensors, require_offloadable);
  if (!map.budgets) return;
  const std::string lack = shortfall(placement, map, *map.budgets);
  if (lack.empty()) return;
  throw refusal("the model does not fit: ", lack, ". ",
                placement.follows_caller
                    ? "Divide it over more ranks, or use a narrower dtype"
                    : mesh_advice(checkpoint, placement, request, *map.budgets),
                ". To offload, ", map.fills_budgets() ? "" : "use --device-map auto, and ",
                "give cpu a budget in --max-memory or name an --offload-dir");
}

}  // namespace tpload
