#include "pipeline/move/passes.h"

namespace tpload {

PlanRequest blank_request(const MoveSettings& settings, const Mesh& mesh,
                          std::vector<FileTraits> files, bool on_host) {
  // Otherwise ranks would each read their narrow parts of cached files, whatever the option says.
  for (FileTraits& file : files) file.cached &= settings.exchange == Exchange::automatic;
  const bool remote = std::ranges::any_of(files, &FileTraits::remote);
  const bool in_memory = std::ranges::any_of(files, &FileTraits::in_memory);
  return {.mesh = mesh,
          .files = std::move(files),
          .budget = StagingBudget::divide(settings.staging, mesh.dp, on_host, remote || in_memory),
          .exchange = settings.exchange != Exchange::never,
          .stage_everything = !on_host || in_memory};
}

PlanRequest Pass::request(PlanRequest blank, const Checkpoint& checkpoint,
                          const Placement& placement) const {
  // Ranks exchange through host memory or their own GPUs; any other GPU is filled alone.
  blank.exchange &= home != Home::disk() && home.stage == 0;
  blank.demands.reserve(slots.size());
  for (const auto& [tensor, stages] : slots) {
    const PlacedTensor& placed = placement.tensors[tensor];
    blank.demands.push_back(
        {checkpoint.tensors[placed.stored].pieces, placed.slicing.get(), stages});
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
