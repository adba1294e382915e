#include "save/file_plan.h"

#include <unordered_map>

#include "save/model_config.h"

namespace tpload {

std::vector<PlannedFile> plan_parts(const Placement& placement, int rank, int64_t limit) {
  std::vector<PlannedFile> parts{{"", rank}};
  int64_t part_bytes = 0;
  for (std::size_t i = 0; i < placement.tensors.size(); ++i) {
    if (!placement.holds(rank, i)) continue;
    const int64_t bytes = checked_bytes(placement.shape(rank, i), placement.tensors[i].dtype);
    if (part_bytes > 0 && bytes > limit - part_bytes) {
      parts.push_back({"", rank});
      part_bytes = 0;
    }
    parts.back().tensors.push_back(i);
    part_bytes += bytes;
  }
  return parts;
}

std::vector<PlannedFile> plan_saved_files(const Placement& placement, int rank) {
  std::vector<PlannedFile> parts = plan_parts(placement, rank, 5 * kGiB);
  for (int part = 0; part < std::ssize(parts); ++part)
    parts[part].name = rank_file_name(rank, part);
  return parts;
}

Manifest plan_manifest(const Checkpoint& checkpoint, const Placement& placement) {
  const Mesh& mesh = placement.mesh;
  Manifest manifest{mesh.tp,
                    mesh.pp,
                    mesh.dp,
                    checkpoint.layout,
                    config_file_name(checkpoint.config),
                    placement.model_dtype};
  std::unordered_map<const Slicing*, std::size_t> box_set_of;
  for (std::size_t i = 0; i < checkpoint.tensors.size(); ++i) {
    const PlacedTensor& placed = placement.tensors[i];
    const auto [set, fresh] = box_set_of.emplace(placed.slicing.get(), manifest.box_sets.size());
    manifest.tensors.push_back({checkpoint.tensors[i].name, placed.dtype,
                                checkpoint.tensors[i].shape, placed.stages, set->second});
    if (!fresh) continue;
    auto& boxes = manifest.box_sets.emplace_back();
    for (const Share& share : placed.slicing->shares) {
      boxes.push_back({share.box});
      for (const auto& [tp_index, at] : share.holders)
        boxes.back().holders.push_back({tp_index, at});
    }
  }
  return manifest;
}

int64_t bytes_to_save(const Placement& placement) {
  int64_t total = 0;
  for (int seat = 0; seat < placement.mesh.seats(); ++seat) total += placement.bytes_placed(seat);
  return total * placement.mesh.dp;
}

}  // namespace tpload
