#include "pipeline/move/passes.h"

namespace tpload {

PlanRequest blank_request(const MoveSettings& settings, const Mesh& mesh,
                          std::vector<FileTraits> files, bool on_host) {
  // Otherwise ranks would each read their narrow parts of cached files, whatever the option says.
  for (FileTraits& file : files) file.cached &= settings.exchange == Exchange::automatic;
  PlanRequest request{
      .mesh = mesh,
      .exchange = settings.exchange != Exchange::never,
      .stage_everything = !on_host || std::ranges::any_of(files, &FileTraits::in_memory),
      .relays = should_relay(mesh, files)};
  request.budget = StagingBudget::divide(settings.staging, request.team().dp, on_host, files);
  request.files = std::move(files);
  return request;
}

PlanRequest Pass::request(PlanRequest blank, const Checkpoint& checkpoint,
                          const Placement& placement) const {
  // Ranks exchange through host memory or their own GPUs; any other GPU is filled alone.
  blank.exchange &= home != Home::disk() && home.stage == 0;
  blank.demands.reserve(slots.size());
  for (const auto& [tensor, stages] : slots) {
    const PlacedTensor& placed = placement.tensors[tensor];
    blank.demands.push_back(
        {checkpoint.tensors[placed.stored].pieces, placed.slicing.get(), stages, placed.dtype});
  }
  return blank;
}

std::vector<Pass> passes_of(const Placement& placement) {
  std::map<Home, std::vector<Pass::Slot>> by_home;
  for (std::size_t tensor = 0; tensor < placement.tensors.size(); ++tensor) {
    const PlacedTensor& placed = placement.tensors[tensor];
    for (std::size_t i = 0; i < placed.stages.size(); ++i) {
      const Home home = placed.homes[i];
      auto& slots = by_home[placement.mesh.pp > 1 ? Home{home.tier} : home];
      if (slots.empty() || slots.back().tensor != tensor) slots.push_back({tensor});
      slots.back().stages.push_back(placed.stages[i]);
    }
  }
  std::vector<Pass> passes;
  passes.reserve(by_home.size());
  for (auto& [home, slots] : by_home) passes.push_back({home, std::move(slots)});
  return passes;
}

}  // namespace tpload
