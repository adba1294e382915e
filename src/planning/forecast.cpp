#include "planning/forecast.h"

#include "core/text.h"
#include "formats/open_catalog.h"
#include "load/option_table.h"
#include "load/passes.h"
#include "plan/chunks.h"
#include "planning/config_only.h"

namespace tpload {
namespace {

Checkpoint open_or_imagine(Storage& storage, const std::string& path, const Options& options,
                           std::vector<std::string>& warnings) {
  if (const auto config = config_without_weights(storage, path)) {
    Checkpoint checkpoint = imagine_checkpoint(storage, *config, options);
    warnings.push_back(cat("planned from ", printable(*config), " alone, for weights stored in ",
                           checkpoint.dtype.value_or(DType::float32), " (", checkpoint.dtype_source,
                           ")"));
    return checkpoint;
  }
  Checkpoint checkpoint = open_checkpoint(storage, path, options);
  if (!checkpoint.missing.empty()) warnings.push_back(missing_tensors_warning(checkpoint));
  return checkpoint;
}

void add_reads(const PlanRequest& request, std::vector<RankPlan>& ranks) {
  const Mesh& mesh = request.mesh;
  if (request.exchange) {
    return for_each_dealt_chunk(
        request, [&](const Chunk& chunk) { ranks[chunk.reader].bytes_read += chunk.bytes_read(); });
  }
  for (int seat = 0; seat < mesh.seats(); ++seat) {
    int64_t bytes = 0;
    for_each_own_chunk(request, seat, [&](const Chunk& chunk) { bytes += chunk.bytes_read(); });
    for (int replica = 0; replica < mesh.dp; ++replica) {
      ranks[mesh.rank(replica, seat)].bytes_read += bytes;
    }
  }
}

std::vector<RankPlan> plan_ranks(const Checkpoint& checkpoint, const Placement& placement,
                                 const Options& options) {
  const Mesh& mesh = placement.mesh;
  std::vector<RankPlan> ranks;
  ranks.reserve(mesh.size());
  for (int rank = 0; rank < mesh.size(); ++rank) {
    const int seat = mesh.seat_of(rank);
    ranks.push_back(
        {rank, 0, rank == seat ? placement.bytes_placed(rank) : ranks[seat].bytes_placed});
  }
  for (const Pass& pass : passes_of(placement)) {
    add_reads({.mesh = mesh,
               .demands = pass.demands(checkpoint, placement),
               .files = std::vector<FileTraits>(checkpoint.files.size()),
               .budget = StagingBudget::divide(options.staging, mesh.dp, true),
               .exchange = options.exchange != Exchange::never && pass.home != Home::disk()},
              ranks);
  }
  return ranks;
}

std::vector<DevicePlan> plan_devices(const Placement& placement, const MapRequest& request) {
  std::map<Home, DevicePlan> by_home;
  for (const auto& [home, bytes] : placement.usage) by_home[home].bytes = bytes;
  for (const auto& [home, bytes] : request.budgets.value_or(Budgets())) {
    by_home[home].budget = bytes;
  }
  std::vector<DevicePlan> devices;
  devices.reserve(by_home.size());
  for (const auto& [home, device] : by_home) {
    devices.push_back({home.device(), device.bytes, device.budget});
  }
  return devices;
}

}  // namespace

Forecast make_forecast(const std::string& path, const Options& options) {
  validate(options);
  LocalStorage storage;
  MapRequest request = read_map_request(storage, options);
  const Mesh mesh = choose_mesh(options, std::nullopt, request);

  Forecast forecast;
  auto& [checkpoint, placement, plan] = forecast;
  checkpoint = open_or_imagine(storage, resolve_checkpoint_path(path), options, plan.warnings);
  placement = place(checkpoint, mesh, options, request);
  plan.device_map = placement.device_map;
  plan.devices = plan_devices(placement, request);
  plan.ranks = plan_ranks(checkpoint, placement, options);
  std::ranges::copy(placement.warnings, std::back_inserter(plan.warnings));
  if (request.fills_budgets() && !request.budgets) {
    plan.warnings.emplace_back(
        "without --max-memory the plan assumes room for all, while a load goes by what is free");
  }
  return forecast;
}

}  // namespace tpload
