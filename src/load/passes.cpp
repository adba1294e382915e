#include "load/passes.h"

namespace tpload {

std::vector<Demand> Pass::demands(const Checkpoint& checkpoint, const Placement& placement) const {
  std::vector<Demand> all;
  all.reserve(slots.size());
  for (const auto& [tensor, stages] : slots) {
    all.push_back(
        {checkpoint.tensors[tensor].pieces, placement.tensors[tensor].slicing.get(), stages});
  }
  return all;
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
