#include "operations/plan/forecast.h"

#include <numeric>

#include "core/address.h"
#include "core/errors.h"
#include "core/lists.h"
#include "formats/checkpoint_path.h"
#include "operations/plan/config_only.h"
#include "pipeline/option_table.h"
#include "pipeline/settings.h"

namespace tpload {
namespace {

Checkpoint open_or_imagine(Storage& storage, const std::string& path, const OpenSettings& settings,
                           std::vector<std::string>& warnings) {
  if (const auto config = config_without_weights(storage, path)) {
    Checkpoint checkpoint = imagine_checkpoint(storage, *config, settings);
    warnings.push_back(cat("planned from ", printable(*config), " alone, for weights stored in ",
                           checkpoint.dtype.value_or(DType::float32), " (", checkpoint.dtype_source,
                           ")"));
    return checkpoint;
  }
  Checkpoint checkpoint = open_checkpoint(storage, path, settings);
  std::ranges::move(warnings_of(checkpoint), std::back_inserter(warnings));
  return checkpoint;
}

/// The ranks that can see the files; empty if all can.
std::vector<int> ranks_with_files(const Nodes& nodes, const Mesh& mesh) {
  const int64_t per_node = nodes.ranks_on_each(mesh);
  const int64_t count = ceil_div(mesh.size(), per_node);
  if (nodes.with_files > count) {
    throw refusal("--nodes-with-files ", *nodes.with_files, ": the job has only ",
                  counted(count, "node"), "; lower it, or check --ranks-per-node");
  }
  if (nodes.with_files.value_or(count) == count) return {};
  std::vector<int> ranks(*nodes.with_files * per_node);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

void require_readable(const Traffic& traffic, std::size_t readers) {
  for (std::size_t rank = readers; readers > 0 && rank < traffic.read_by_rank.size(); ++rank) {
    if (traffic.read_by_rank[rank] == 0) continue;
    throw refusal("rank ", rank, " must read for itself, under --exchange never or for modules on ",
                  "disk, but its node lacks the files; copy them to every node");
  }
}

/// The requests are those of a load on GPUs that finds the files cold, unless --io says otherwise.
std::vector<Traffic> follow_passes(const Forecast& forecast, const MoveSettings& settings,
                                   const Nodes& nodes) {
  const Mesh& mesh = forecast.placement.mesh;
  const bool remote = is_address(forecast.checkpoint.folder);
  const FileTraits traits{.readers = ranks_with_files(nodes, mesh),
                          .cached = settings.io == Io::cached && !remote,
                          .remote = remote};
  // Ranks share no page cache of a remote file.
  const Io io = remote ? Io::direct : settings.io;
  const std::vector files(forecast.checkpoint.files.size(), traits);
  std::vector<Traffic> passes;
  for (const Pass& pass : passes_of(forecast.placement)) {
    const PlanRequest request =
        pass.request(blank_request(settings, mesh, files, !pass.home.is_stage()),
                     forecast.checkpoint, forecast.placement);
    passes.push_back(follow_traffic(request, nodes.ranks_on_each(mesh), io));
    require_readable(passes.back(), traits.readers.size());
  }
  return passes;
}

std::vector<RankPlan> plan_ranks(const Placement& placement, const std::vector<Traffic>& passes) {
  const std::vector<int64_t> placed = placement.bytes_by_seat();
  std::vector<RankPlan> ranks;
  ranks.reserve(placement.mesh.size());
  for (int rank = 0; rank < placement.mesh.size(); ++rank) {
    int64_t read = 0;
    for (const Traffic& pass : passes) read += pass.read_by_rank[rank];
    ranks.push_back({rank, read, placed[placement.mesh.seat_of(rank)]});
  }
  return ranks;
}

std::vector<DevicePlan> plan_devices(const Placement& placement, const MapRequest& request) {
  std::map<Home, DevicePlan> by_home;
  for (const auto& [home, bytes] : placement.usage) by_home[home].bytes = bytes;
  for (const auto& [home, bytes] : request.budgets.value_or(Budgets())) {
    by_home[home].budget = bytes;
  }
  return transformed(by_home, [](const auto& entry) {
    return DevicePlan{entry.first.device(), entry.second.bytes, entry.second.budget};
  });
}

}  // namespace

Forecast make_forecast(const std::string& path, const Options& options, const Nodes& nodes) {
  validate(options);
  LocalStorage storage;
  PlaceRequest request = place_request(storage, options);

  Forecast forecast;
  auto& [checkpoint, placement, passes, plan] = forecast;
  checkpoint = open_or_imagine(storage, storage.pin(resolve_checkpoint_path(path)),
                               open_settings(options), plan.warnings);
  placement = place(checkpoint, request, std::nullopt);
  plan.device_map = placement.device_map;
  plan.devices = plan_devices(placement, request.map);
  passes = follow_passes(forecast, move_settings(options), nodes);
  plan.ranks = plan_ranks(placement, passes);
  std::ranges::copy(placement.warnings, std::back_inserter(plan.warnings));
  if (request.map.fills_budgets() && !request.map.budgets) {
    plan.warnings.emplace_back(
        "without --max-memory the plan assumes room for all, while a load goes by what is free");
  }
  return forecast;
}

LoadPlan plan(const std::filesystem::path& checkpoint, const Options& options) {
  try {
    return make_forecast(checkpoint, options).plan;
  } catch (...) {
    throw current_error();
  }
}

}  // namespace tpload
